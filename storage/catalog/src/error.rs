//! Why an operation of the catalog failed.

use std::io;
use std::path::PathBuf;

/// The result of the catalog's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation of the catalog failed. Clients see the messages, and match on "does not exist".
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No snapshot or template goes by this reference.
    #[error("template or snapshot '{0}' does not exist")]
    NoSnapshot(String),
    /// The entry that had this name last is gone, and a name never goes back to an older one.
    #[error(
        "template or snapshot '{name}' does not exist: the last to have that name was deleted, or lost with its host; an older one has the ID {older}"
    )]
    NameLost {
        /// The name.
        name: String,
        /// The newest entry that is left of those that once had it.
        older: String,
    },
    /// A name would hide `base`, or an entry's ID.
    #[error("'{0}' is taken by the node's own template or by an ID")]
    NameReserved(String),
    /// The template `base` was to be deleted.
    #[error("the node's own template cannot be deleted")]
    BaseTemplate,
    /// No volume has this name or ID.
    #[error("volume '{0}' does not exist")]
    NoVolume(String),
    /// A volume has this name.
    #[error("volume '{0}' exists already")]
    VolumeExists(String),
    /// A sandbox has the volume.
    #[error("volume '{name}' is mounted by sandbox {sandbox}")]
    VolumeMounted {
        /// The volume's name.
        name: String,
        /// The sandbox's ID.
        sandbox: String,
    },
    /// An upload has the volume.
    #[error("volume '{0}' is being written to through its content API")]
    VolumeBusy(String),
    /// No secret has this name or ID.
    #[error("secret '{0:.200}' does not exist")]
    NoSecret(String),
    /// A secret has this name.
    #[error("secret '{0}' exists already")]
    SecretExists(String),
    /// No recording has this name.
    #[error("recording '{0:.200}' does not exist")]
    NoRecording(String),
    /// None of the node's keys opens a sealed text.
    #[error(
        "it was encrypted with a key that this node does not have; give the node that key, or set the value again"
    )]
    Unsealable,
    /// Another node of the cluster owns the record with this ID.
    #[error("{0} is on another node")]
    NotOwner(String),
    /// A record is whole on this node, and has not reached the repository.
    #[error("it was saved, but is not stored: {0}")]
    NotStored(String),
    /// The cluster could not be consulted.
    #[error(transparent)]
    Coordinator(Box<dyn std::error::Error + Send + Sync>),
    /// The request is wrong in itself.
    #[error(transparent)]
    Invalid(#[from] aenv_types::Invalid),
    /// A record cannot be read or written.
    #[error("{}: {source}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What went wrong.
        source: io::Error,
    },
    /// The layer store or the repository failed.
    #[error(transparent)]
    Store(#[from] aenv_store::Error),
}

impl From<aenv_repo::Error> for Error {
    fn from(error: aenv_repo::Error) -> Error {
        Error::Store(error.into())
    }
}

impl Error {
    /// Names the file of an I/O error.
    pub fn file<E: Into<io::Error>>(path: impl Into<PathBuf>) -> impl FnOnce(E) -> Error {
        move |source| Error::File { path: path.into(), source: source.into() }
    }
}
