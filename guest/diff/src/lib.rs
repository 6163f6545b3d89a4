//! The files in which two disks differ. This runs in a guest that trusts neither disk's owner.
//!
//! [`candidates`] reads both ext4 file systems raw, and turns the blocks that may differ into the paths that may.
//! [`compare`] then looks at those paths through the kernel's mounts, and [`write_patch`] makes a patch of the result.
//! No time stamp is believed anywhere.

mod candidates;
mod compare;
mod ext4;
mod names;
mod patch;
mod tree;

use std::io;
use std::path::PathBuf;

pub use self::candidates::{Candidates, Depth, candidates};
pub use self::compare::{Change, MAX_CHANGES, compare};
pub use self::patch::{check_patch, write_patch};
pub use self::tree::{Entry, Kind, Tree};

/// Why two trees could not be compared.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Neither tree has the path that was asked for.
    #[error("path '{}' is in neither snapshot; a diff follows no links", .0.display())]
    Missing(PathBuf),
    /// The path that was asked for is a link in both.
    #[error("path '{}' is a link, and a diff follows none", .0.display())]
    Link(PathBuf),
    /// There are over [`MAX_CHANGES`].
    #[error("a diff has at most {MAX_CHANGES} changes; name a directory with `path`")]
    TooMany,
    /// A file is too large for a patch.
    #[error("a patch takes files of up to {} MiB, and '{}' is larger", patch::MAX_FILE_BYTES >> 20, .0.display())]
    TooLarge(PathBuf),
    /// A file system is damaged there, or the path is too long.
    #[error("cannot read '{}': {source}", path.display())]
    Unreadable {
        /// Where.
        path: PathBuf,
        /// What the kernel said.
        source: io::Error,
    },
}
