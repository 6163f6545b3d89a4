//! How a store is set up.

use std::path::PathBuf;

/// Where a store keeps its files, and how it serves guest memory.
#[derive(Clone, Debug)]
pub struct StoreConfig {
    /// The store's own directory; created if missing.
    pub dir: PathBuf,
    /// What guest memory is mapped from.
    pub memory_backing: MemoryBacking,
    /// The `aenv-storage` program, which is run only where ublk is used.
    pub storage_binary: PathBuf,
}

/// What guest memory is mapped from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryBacking {
    /// ublk where the host has it, else files.
    #[default]
    Auto,
    /// Read-only ublk devices, which the storage process serves.
    Ublk,
    /// The layers' own files.
    Files,
}

impl std::str::FromStr for MemoryBacking {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "ublk" => Ok(Self::Ublk),
            "files" => Ok(Self::Files),
            _ => Err(format!("{text:?} is not one of auto, ublk and files")),
        }
    }
}
