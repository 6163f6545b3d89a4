//! What can go wrong in a VMM, in words for the person who asked for the sandbox.

use std::io;

/// A failure of the VMM. A guest's own misbehaviour is never one: it stops only the device concerned.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot {action}: {source}")]
    Os { action: &'static str, source: io::Error },
    #[error(transparent)]
    Shape(#[from] aenv_vmm_protocol::ShapeError),
    #[error(transparent)]
    Frame(#[from] aenv_vmm_protocol::FrameError),
    #[error(transparent)]
    Seccomp(#[from] aenv_seccomp::Error),
    #[error("bad request: {0}")]
    BadRequest(&'static str),
    #[error("cannot boot: {0}")]
    Boot(String),
    #[error("layer {position} of a disk is unusable: {source}")]
    Layer { position: usize, source: aenv_overlaybd::Error },
    #[error("layer {position} of the memory to put back is unusable: {source}")]
    MemoryLayer { position: usize, source: aenv_overlaybd::Error },
    #[error("the saved machine state is corrupt: {0}")]
    CorruptState(String),
    #[error(
        "the saved machine state has format version {found}, and this aenv knows up to {known}: upgrade aenv"
    )]
    NewerState { found: u32, known: u32 },
    #[error("this host cannot run the snapshot: {0}")]
    IncompatibleHost(String),
    #[error("this host's KVM is unusable: {0}")]
    UnusableKvm(&'static str),
    #[error("{path}: {reason}")]
    Config { path: String, reason: String },
    #[error("the guest crashed: {0}")]
    GuestFault(String),
}

/// Says what was being done when a system call failed.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::Os { action, source: source.into() })
    }
}
