//! Why an operation on a node or a sandbox failed.

use std::io;
use std::path::PathBuf;

use crate::lifecycle::Cause;
use crate::machine;

/// The result of an operation on a node or a sandbox.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. Clients see the messages, and match on "was not found" and
/// "maximum number of concurrent".
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No such sandbox is alive.
    #[error("sandbox {id} was not found{}", cause.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default())]
    NoSandbox {
        /// The ID that was asked for.
        id: String,
        /// How it ended, while the node remembers.
        cause: Option<Cause>,
    },
    /// The operation needs a running sandbox.
    #[error("sandbox {0} is paused")]
    Paused(String),
    /// The request is wrong in itself.
    #[error("{0}")]
    Invalid(String),
    /// The request does not fit the present state.
    #[error("{0}")]
    Conflict(String),
    /// The node has no room.
    #[error("the node has reached its maximum number of concurrent sandboxes: {0}")]
    Full(String),
    /// The node's disk is down to its reserve.
    #[error("the node's disk is nearly full: {} MiB are left, of which {} MiB are kept for pausing sandboxes", left >> 20, reserve >> 20)]
    DiskFull {
        /// Bytes.
        left: u64,
        /// Bytes.
        reserve: u64,
    },
    /// Too much of the same is under way; later it may work.
    #[error("{0}")]
    Busy(String),
    /// The node starts nothing any more.
    #[error("the node is draining or shutting down")]
    Draining,
    /// The operation gave way to a kill, which then failed.
    #[error("it was cut short by a kill that then failed; try again")]
    CutShort,
    /// This host cannot run a guest that was booted on `needs`.
    #[error("this node cannot run it: {why}")]
    Unfit {
        /// The processor that the guest knows.
        needs: aenv_machine::Cpu,
        /// What this host lacks.
        why: String,
    },
    /// The catalog failed, or lacks what was asked for.
    #[error(transparent)]
    Catalog(#[from] aenv_catalog::Error),
    /// The cluster could not be consulted, or another node has the volume.
    #[error(transparent)]
    Cluster(aenv_cluster::Error),
    /// The guest daemon stayed silent.
    #[error("the guest did not answer within {0} s")]
    Unresponsive(u64),
    /// The guest died, or its daemon refused.
    #[error("the guest failed: {0}")]
    Guest(String),
    /// A snapshot's file system is damaged.
    #[error("the snapshot's file system cannot be read: {0}")]
    UnreadableDisk(String),
    /// The operator's extension refused or could not be reached.
    #[error("the extension's {hook} hook failed: {reason}")]
    Hook {
        /// Which hook.
        hook: &'static str,
        /// What went wrong.
        reason: String,
    },
    /// An input file or the disk's reserve cannot be read or written.
    #[error("{}: {source}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What went wrong.
        source: io::Error,
    },
    /// The VMM failed.
    #[error(transparent)]
    Machine(#[from] machine::Error),
    /// A guest's network could not be set up or changed.
    #[error(transparent)]
    Network(#[from] aenv_network::Error),
    /// An image could not be read, or a file system made.
    #[error(transparent)]
    Image(#[from] aenv_image::Error),
    /// The layer store failed.
    #[error(transparent)]
    Store(#[from] aenv_store::Error),
}

impl From<aenv_types::Invalid> for Error {
    fn from(aenv_types::Invalid(problem): aenv_types::Invalid) -> Error {
        Error::Invalid(problem)
    }
}

impl From<aenv_cluster::Error> for Error {
    fn from(error: aenv_cluster::Error) -> Error {
        use aenv_cluster::Error as Cluster;
        match error {
            Cluster::NoSandbox(id) => Error::NoSandbox { id, cause: None },
            Cluster::SandboxElsewhere(id) => Error::gone(&id, Cause::Moved),
            Cluster::SandboxLost(id) => Error::gone(&id, Cause::Lost),
            Cluster::Catalog(error) => Error::Catalog(error),
            other => Error::Cluster(other),
        }
    }
}

impl Error {
    /// Whether it says that another node of the cluster owns the sandbox or the volume.
    pub fn is_moved(&self) -> bool {
        matches!(
            self,
            Error::NoSandbox { cause: Some(Cause::Moved), .. }
                | Error::Cluster(aenv_cluster::Error::VolumeElsewhere(_))
        )
    }

    pub(crate) fn gone(id: &str, cause: Cause) -> Error {
        Error::NoSandbox { id: id.to_owned(), cause: Some(cause) }
    }

    /// Names the file of an I/O error.
    pub(crate) fn file(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Error {
        move |source| Error::File { path: path.into(), source }
    }
}
