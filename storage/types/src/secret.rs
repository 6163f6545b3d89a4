//! IDs and tokens, from the kernel's random generator.

use std::fmt;

use aenv_common::{random_bytes, random_hex};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

/// The length of a sandbox's or a snapshot's ID.
pub const ID_LEN: usize = 20;

/// A new ID with 100 random bits, fit to be part of a host name.
pub fn new_id() -> String {
    const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
    random_bytes::<ID_LEN>().iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

/// A token. It stays out of logs, and is compared in constant time.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    /// A new token of 40 hex digits.
    pub fn generate() -> Secret {
        Secret(random_hex::<20>())
    }

    /// Whether `offered` is this token.
    pub fn matches(&self, offered: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(offered).into()
    }

    /// The token, for the client or guest that it belongs to.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// A text that only the holder of a key can read. It begins with its format's version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Sealed(pub String);
