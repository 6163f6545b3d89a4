//! Why an operation on a machine failed.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::Exit;

/// Why an operation on a machine failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot {action}: {source}")]
    Io { action: &'static str, source: io::Error },
    #[error("cannot open {what} {}: {source}", path.display())]
    Open { what: &'static str, path: PathBuf, source: io::Error },
    #[error(transparent)]
    Store(#[from] aenv_store::Error),
    #[error(transparent)]
    Jail(#[from] aenv_jailer::Error),
    #[error(transparent)]
    Shape(#[from] aenv_vmm_protocol::ShapeError),
    /// The VMM's own words.
    #[error("{0}")]
    Refused(String),
    #[error("the VMM misbehaved: {0}")]
    Misbehaved(&'static str),
    #[error("{0}")]
    Exited(Exit),
    #[error("the snapshot holds disks alone, and no memory to restore")]
    NoMemory,
    #[error("{}: a newer release started this guest, and wrote its journal in version {version}", path.display())]
    NewerJournal { path: PathBuf, version: u32 },
    #[error("cannot take over the guest of VMM {pid} now, so all guests are left running: {cause}")]
    NotAdopted { pid: u32, cause: Box<Error> },
    /// Shared by all who waited for the same copy.
    #[error("the guest's memory could not be captured: {0}")]
    Copy(Arc<Error>),
}

/// Says what was being done when a system call failed.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::Io { action, source: source.into() })
    }
}
