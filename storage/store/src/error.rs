//! The store's errors. Each message is complete, and names the file or snapshot at fault.

use std::io;
use std::path::{Path, PathBuf};

/// An operation of the store failed. Other layers and snapshots are unaffected.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file system failed.
    #[error("cannot {action} {path}: {cause}")]
    Io {
        /// What was tried.
        action: &'static str,
        /// On what.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A layer is damaged, or could not be read or written.
    #[error("layer {path}: {cause}")]
    Layer {
        /// Its file.
        path: PathBuf,
        /// What is wrong with it.
        cause: aenv_overlaybd::Error,
    },
    /// A layer is not known to have reached the disk, so its contents cannot be trusted.
    #[error("layer {0} is lost: the host went down, or the disk failed, before it was synced")]
    Lost(PathBuf),
    /// Someone could still change a layer that was to be sealed.
    #[error("layer {0} cannot be sealed: it is still open for writing")]
    StillWritable(PathBuf),
    /// Memory was to be served through ublk, and cannot be.
    #[error(transparent)]
    Ublk(#[from] aenv_ublk::Error),
    /// The repository failed.
    #[error(transparent)]
    Repository(#[from] aenv_repo::Error),
    /// Something needs a repository, and the store was opened without.
    #[error("this store has no repository")]
    NoRepository,
    /// The store depends on another repository than the one that it was given.
    #[error(
        "{0} is not the repository in which this node has stored layers: mount that one, or copy all of it there"
    )]
    OtherRepository(String),
    /// A node was asked to drop its own holds.
    #[error("{0} is this node, which still needs what it holds")]
    OwnHolds(String),
    /// An earlier process's layer cannot be reclaimed.
    #[error("layer {0} is no longer in the store")]
    Gone(crate::LayerId),
    /// Another process has the directory.
    #[error("{0} is in use by another node")]
    InUse(PathBuf),
}

/// Adds the action and the path to an I/O error.
pub(crate) fn failed<E: Into<io::Error>>(action: &'static str, path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Io { action, path: path.to_owned(), cause: cause.into() }
}

/// Adds the path to a layer's error.
pub(crate) fn in_layer<E: Into<aenv_overlaybd::Error>>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Layer { path: path.to_owned(), cause: cause.into() }
}
