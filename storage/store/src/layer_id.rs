//! The names of layers.

use std::fmt;

use aenv_common::random_bytes;
use serde::{Deserialize, Serialize};

/// A layer's random name, written as 32 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct LayerId(u128);

impl LayerId {
    pub(crate) fn random() -> Self {
        Self(u128::from_le_bytes(random_bytes()))
    }

    pub(crate) fn of_digest(hex: &str) -> Self {
        Self(hex.get(..32).and_then(|half| u128::from_str_radix(half, 16).ok()).unwrap_or_default())
    }

    /// As a layer's checksums hold it.
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(u128::from_le_bytes(bytes))
    }

    pub(crate) fn to_bytes(self) -> [u8; 16] {
        self.0.to_le_bytes()
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        u128::from_str_radix(text, 16).ok().map(Self).filter(|id| id.to_string() == text)
    }
}

impl fmt::Display for LayerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl fmt::Debug for LayerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<LayerId> for String {
    fn from(id: LayerId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for LayerId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("a layer's ID is 32 hexadecimal digits")
    }
}
