//! Why an image could not be read, converted or pushed.

use std::io;

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image could not be read, converted or pushed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The image, or what was asked of it, is wrong.
    #[error("{0}")]
    Invalid(String),
    /// There is no such image.
    #[error("{0}")]
    NotFound(String),
    /// The registry, or this node's settings, refuse access.
    #[error("{0}")]
    Denied(String),
    /// The registry failed, or could not be reached.
    #[error("{0}")]
    Unavailable(String),
    /// A file of the node could not be read or written.
    #[error(transparent)]
    Io(io::Error),
    /// A layer could not be read or written.
    #[error(transparent)]
    Layer(#[from] aenv_overlaybd::Error),
}

impl Error {
    /// Says where in an image a fault lies.
    pub(crate) fn within(self, place: impl std::fmt::Display) -> Error {
        match self {
            Error::Invalid(problem) => Error::Invalid(format!("{place}: {problem}")),
            other => other,
        }
    }
}

pub(crate) fn invalid(problem: impl Into<String>) -> Error {
    Error::Invalid(problem.into())
}

/// Our errors pass through readers as I/O errors, and come back out here.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        match error.downcast() {
            Ok(ours) => ours,
            Err(error) if error.raw_os_error().is_some() => Error::Io(error),
            Err(from_a_decoder) => invalid(from_a_decoder.to_string()),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        let kind = match error {
            Error::NotFound(_) => io::ErrorKind::NotFound,
            Error::Denied(_) => io::ErrorKind::PermissionDenied,
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, error)
    }
}
