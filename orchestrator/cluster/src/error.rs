//! Why the cluster could not be consulted or joined, or what it said against a request.

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation in a cluster failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// etcd gave no answer, or refused. A change may have been made all the same.
    #[error("etcd is unavailable: {0}")]
    Etcd(String),
    /// etcd lacks this node's ownership records, so its silence about one means nothing.
    #[error("the node has not joined its cluster yet")]
    NotEnrolled,
    /// A setting is wrong, or something in etcd cannot be read.
    #[error("{0}")]
    Invalid(String),
    /// No node has the sandbox with this ID.
    #[error("sandbox {0} was not found")]
    NoSandbox(String),
    /// Another node owns the sandbox.
    #[error("sandbox {0} is on another node")]
    SandboxElsewhere(String),
    /// The sandbox's node is gone, and had not stored it.
    #[error("sandbox {0} is lost")]
    SandboxLost(String),
    /// The sandbox's owner changed during a transfer.
    #[error("sandbox {0} changed hands meanwhile; try again")]
    Contended(String),
    /// Another node owns the volume.
    #[error("volume '{0}' is on another node")]
    VolumeElsewhere(String),
    /// The volume's node is gone, and had not stored it.
    #[error("volume '{0}' is lost: its node is gone, and had not stored it")]
    VolumeLost(String),
    /// The node's catalog failed.
    #[error(transparent)]
    Catalog(#[from] aenv_catalog::Error),
}
