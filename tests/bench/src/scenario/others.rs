//! The scenarios that take more than a VMM.

use std::path::Path;

use anyhow::Result;

/// What is asked of a real server.
#[derive(Clone, Copy)]
pub enum ApiRow {
    Create,
    Creates,
    Checkpoint,
    LateCheckpoint,
    Rewind,
    Pause,
    Resume,
    Snapshot,
    Thousands,
    Overcommit,
    Egress(EgressRow),
}

/// What goes through the egress gateway.
#[derive(Clone, Copy)]
pub enum EgressRow {
    Cached { scheme: &'static str },
    Rule { is_kept_alive: bool },
    Streams,
}

/// What Linux guests of a real server cost once they have worked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DensityRow {
    Diverged,
    Wake,
    SharedFiles,
}

#[derive(Clone, Copy)]
pub enum ImageRow {
    ConversionTime,
    ConversionMemory,
    Lookup,
    CatalogChange,
    FetchedShare,
    CacheShare,
}

impl ImageRow {
    pub fn unit(self) -> &'static str {
        match self {
            Self::ConversionTime | Self::Lookup | Self::CatalogChange => "ms",
            Self::ConversionMemory => "MiB",
            Self::FetchedShare | Self::CacheShare => "%",
        }
    }
}

#[derive(Clone, Copy)]
pub enum ClusterRow {
    Placements,
    Routing,
    Listing,
    Memory,
    IdleLoad,
    PlainWrites,
    StoredWrites,
    StoredCycles,
    RepositoryReads,
}

impl ClusterRow {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Placements | Self::StoredCycles => "a second",
            Self::Routing | Self::Listing => "ms",
            Self::Memory => "MiB",
            Self::IdleLoad => "% CPU",
            Self::PlainWrites | Self::StoredWrites => "writes",
            Self::RepositoryReads => "copies",
        }
    }
}

/// Does the work once, and checks what came of it.
pub type Work = Box<dyn Fn() -> Result<()>>;

#[derive(Clone, Copy)]
pub struct Growth {
    /// Makes the input of a size, in a directory.
    pub prepare: fn(&Path, usize) -> Result<Work>,
    pub usual: usize,
}
