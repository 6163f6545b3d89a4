//! Keeping a request's credentials out of a recording, where the server has sent them back. Each becomes as many `*`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use hyper::HeaderMap;
use memchr::memmem;
use sha2::{Digest, Sha256};

use crate::protocol::Grant;

/// Shorter ones would match by chance, and so damage packages.
const MIN_SECRET_BYTES: usize = 8;
/// The same for a header's value, which is often a stand-in made of ordinary words.
const MIN_VALUE_BYTES: usize = 16;
const CREDENTIAL_WORDS: [&str; 6] = ["auth", "cookie", "key", "password", "secret", "token"];
/// Each costs a pass over the answer, and a guest chooses how many it sends.
const MAX_TOKENS: usize = 64;
const WINDOW_BYTES: u64 = 1 << 20;

pub struct Masks(Vec<Vec<u8>>);

impl Masks {
    pub fn of(headers: &HeaderMap, grant: &Grant) -> Masks {
        let sent = headers.iter().map(|(name, value)| (name.to_string(), value.as_bytes()));
        let set = grant.headers.iter().map(|set| (set.name.to_ascii_lowercase(), set.value.as_bytes()));
        let credentials =
            set.chain(sent).filter(|(name, _)| CREDENTIAL_WORDS.iter().any(|word| name.contains(word)));
        // Without a scheme such as `Bearer`.
        let tokens = credentials.flat_map(|(_, value)| value.split(|&byte| byte == b' '));
        let secrets =
            grant.secrets.iter().map(String::as_bytes).filter(|secret| secret.len() >= MIN_SECRET_BYTES);
        let tokens = tokens.filter(|token| token.len() >= MIN_VALUE_BYTES).take(MAX_TOKENS);
        Masks(BTreeSet::from_iter(tokens.chain(secrets)).into_iter().map(Vec::from).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Says whether it changed anything.
    fn apply(&self, bytes: &mut [u8]) -> bool {
        if self.0.is_empty() {
            return false;
        }
        // Two may overlap, so all are looked for in the bytes as they were.
        let original = bytes.to_vec();
        for mask in &self.0 {
            memmem::find_iter(&original, mask).for_each(|at| bytes[at..at + mask.len()].fill(b'*'));
        }
        original != bytes
    }

    pub fn text(&self, text: &str) -> String {
        let mut bytes = Vec::from(text);
        self.apply(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Masks a file in place, and gives its SHA-256. Blocks.
    pub fn file(&self, file: &File, len: u64) -> io::Result<String> {
        self.file_in_windows(file, len, WINDOW_BYTES)
    }

    fn file_in_windows(&self, file: &File, len: u64, window: u64) -> io::Result<String> {
        let (overlap, mut hasher) = (self.0.iter().map(Vec::len).max().unwrap_or(0) as u64, Sha256::new());
        for offset in (0..len).step_by(window as usize) {
            let mut bytes = vec![0; (len - offset).min(window + overlap) as usize];
            file.read_exact_at(&mut bytes, offset)?;
            if self.apply(&mut bytes) {
                file.write_all_at(&bytes, offset)?;
            }
            hasher.update(&bytes[..bytes.len().min(window as usize)]);
        }
        Ok(format!("{:x}", hasher.finalize()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_secret_is_masked_wherever_it_lies(parts in prop::collection::vec("[a-z]{0,30}", 1..6), window in 1..40u64) {
            let (text, file) = (parts.join("S3CRET-1"), tempfile::NamedTempFile::new().unwrap());
            std::fs::write(&file, &text).unwrap();
            let digest = Masks(vec!["S3CRET-1".into()]).file_in_windows(file.as_file(), text.len() as u64, window);
            prop_assert_eq!(std::fs::read_to_string(&file).unwrap(), parts.join("********"));
            prop_assert_eq!(digest.unwrap(), aenv_common::sha256(parts.join("********")));
        }
    }
}
