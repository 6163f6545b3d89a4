//! Conditional writes, which keep a late node from undoing another's work.
//!
//! Some servers refuse them, and some ignore the condition and report success. So each is tried out first.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering;

use aenv_common::random_hex;
use aenv_repo::Backend;

use crate::S3;
use crate::client::WRONG_ADDRESSING;

fn unsupported(how: &str) -> io::Error {
    let advice = "if no other node uses this repository, add conditional-writes=false to its URL";
    io::Error::new(ErrorKind::Unsupported, format!("the server {how}; {advice}"))
}

impl S3 {
    pub(crate) fn prove_conditions(&self) -> io::Result<()> {
        if !self.has_conditions || self.are_conditions_proven.load(Ordering::Relaxed) {
            return Ok(());
        }
        let key = format!("probes/{}", random_hex::<8>());
        match self.put(&key, b"first") {
            Err(error) if error.kind() == WRONG_ADDRESSING => self.put(&key, b"first"),
            written => written,
        }?;
        let outcome = self.try_conditions(&key);
        let _ = self.delete(&key);
        match outcome {
            Ok(true) => self.are_conditions_proven.store(true, Ordering::Relaxed),
            Ok(false) => return Err(unsupported("ignores If-None-Match or If-Match in a write")),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                return Err(unsupported(&format!("refuses them ({error})")));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Whether both kinds of condition keep a write from an object that is there.
    fn try_conditions(&self, key: &str) -> io::Result<bool> {
        let first = self.get(key)?.tag;
        if self.put_if(key, b"second", None)? {
            return Ok(false);
        }
        // If its answer is lost, the SDK's next attempt is refused. So only the object tells.
        self.put_if(key, b"third", Some(&first))?;
        if self.get(key)?.bytes != b"third" {
            return Err(io::Error::new(ErrorKind::Unsupported, "it takes no write with a matching If-Match"));
        }
        Ok(!self.put_if(key, b"fourth", Some(&first))?)
    }

    /// As good as a conditional write, while only one writer has the key.
    pub(crate) fn compare_and_put(&self, key: &str, bytes: &[u8], tag: Option<&str>) -> io::Result<bool> {
        let current = match self.get(key) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found?.tag),
        };
        if current.as_deref() == tag { self.put(key, bytes).map(|()| true) } else { Ok(false) }
    }
}
