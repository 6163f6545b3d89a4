//! The digests that name blobs.

use std::io::{self, Read, Write};

use ring::digest::{Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, invalid};

/// An algorithm that we know and its hexadecimal value, so it is safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let (algorithm, value) = text.split_once(':').unwrap_or_default();
        let is_hex = value.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        match (algorithm, value.len()) {
            ("sha256", 64) | ("sha512", 128) if is_hex => Ok(Self(text)),
            _ => Err(invalid(format!("{text:.140?} is not a SHA-256 or SHA-512 digest"))),
        }
    }
}

impl std::fmt::Display for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Digest {
    pub fn of(mut contents: impl Read) -> Result<Self> {
        let mut hasher = Hasher::default();
        io::copy(&mut contents, &mut hasher)?;
        Ok(Self(format!("sha256:{}", hasher.hex())))
    }

    /// Reads `contents`, and fails at their end unless they have this digest.
    pub fn verify<R: Read>(&self, contents: R) -> Verified<R> {
        let algorithm = if self.0.starts_with("sha512") { &SHA512 } else { &SHA256 };
        Verified { contents, hasher: Hasher(Context::new(algorithm)), expected: self.clone() }
    }
}

/// The SHA-256 of all that is written to it.
#[derive(Clone)]
pub struct Hasher(Context);

impl Default for Hasher {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Hasher {
    /// Adds one of several values, so that no other values give the same bytes.
    pub fn add(&mut self, value: impl AsRef<[u8]>) -> &mut Self {
        self.0.update(&value.as_ref().len().to_le_bytes());
        self.0.update(value.as_ref());
        self
    }

    /// The hash so far.
    pub fn hex(&self) -> String {
        self.0.clone().finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Verified<R> {
    contents: R,
    hasher: Hasher,
    expected: Digest,
}

impl<R: Read> Read for Verified<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.contents.read(buffer)?;
        self.hasher.0.update(&buffer[..len]);
        if len == 0 && !buffer.is_empty() && !self.expected.0.ends_with(&self.hasher.hex()) {
            return Err(invalid(format!("what was read does not have the digest {}", self.expected)).into());
        }
        Ok(len)
    }
}
