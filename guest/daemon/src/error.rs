//! A failed request, in the terms of Connect RPC, from which the plain HTTP routes derive theirs.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

use hyper::StatusCode;
use serde::Serialize;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidArgument,
    FailedPrecondition,
    Unauthenticated,
    PermissionDenied,
    NotFound,
    AlreadyExists,
    /// Clients send the request again, so this is only for what had no effect.
    ResourceExhausted,
    DeadlineExceeded,
    DataLoss,
    Unimplemented,
    Internal,
    /// Connect has no code for it, and its nearest would read as a rate limit.
    #[serde(rename = "internal")]
    DiskFull,
}

impl Code {
    pub fn because(self, message: impl Display) -> Error {
        Error { code: self, message: message.to_string() }
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::InvalidArgument | Self::FailedPrecondition => StatusCode::BAD_REQUEST,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::PermissionDenied => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::AlreadyExists => StatusCode::CONFLICT,
            Self::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Self::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Self::Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Self::DataLoss | Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            Self::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::AlreadyExists => Code::AlreadyExists,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Code::PermissionDenied,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Code::DiskFull,
            ErrorKind::InvalidInput
            | ErrorKind::InvalidFilename
            | ErrorKind::IsADirectory
            | ErrorKind::NotADirectory
            | ErrorKind::DirectoryNotEmpty => Code::InvalidArgument,
            _ if error.raw_os_error() == Some(rustix::io::Errno::LOOP.raw_os_error()) => {
                Code::InvalidArgument
            }
            _ => Code::Internal,
        };
        code.because(error)
    }
}

/// Names the path that an I/O error is about.
pub trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> AtPath<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| match Error::from(error.into()) {
            Error { code: Code::NotFound, .. } => {
                Code::NotFound.because(format_args!("path '{}' does not exist", path.display()))
            }
            Error { code, message } => code.because(format_args!("path '{}': {message}", path.display())),
        })
    }
}
