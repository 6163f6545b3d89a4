//! The one shape of every error that a client sees: `{"code": <status>, "message": ...}`.

use aenv_build::ImageError;
use aenv_catalog::Error as CatalogError;
use aenv_cluster::Error as ClusterError;
use aenv_cluster::wire::{HINT, Hint};
use aenv_common::describe;
use aenv_sandbox::Error;
use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

/// The result of a handler.
pub type ApiResult<T> = Result<T, ApiError>;

/// Why a request failed.
#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Error)]
pub struct ApiError {
    /// The HTTP status.
    pub code: u16,
    /// The cause, in words.
    pub message: String,
    /// Set where a client can do something about this particular failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_code: Option<&'static str>,
    /// What a gateway can do about it.
    #[serde(skip)]
    pub hint: Option<Box<Hint>>,
    /// The sandbox that was not found.
    #[serde(skip)]
    pub missing_sandbox: Option<String>,
}

/// Marks the response to a request whose sandbox was not found.
#[derive(Clone)]
pub(crate) struct MissingSandbox {
    pub id: String,
    pub message: String,
}

impl ApiError {
    /// An error with this status.
    pub fn new(status: StatusCode, message: impl Into<String>) -> ApiError {
        let (code, message) = (status.as_u16(), message.into());
        ApiError { code, message, error_code: None, hint: None, missing_sandbox: None }
    }

    /// The request is wrong in itself.
    pub fn invalid(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn unsupported(option: &str) -> ApiError {
        ApiError::invalid(format!("this node does not support {option}"))
    }

    /// Its status.
    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> ApiError {
        let status = match error {
            _ if error.is_moved() => StatusCode::MISDIRECTED_REQUEST,
            Error::Catalog(ref error) => status_of(error),
            Error::NoSandbox { .. } | Error::Cluster(ClusterError::VolumeLost(_)) => StatusCode::NOT_FOUND,
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Paused(_)
            | Error::Conflict(_)
            | Error::Unfit { .. }
            | Error::Cluster(ClusterError::Contended(_)) => StatusCode::CONFLICT,
            Error::UnreadableDisk(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Error::Image(ImageError::Invalid(_)) => StatusCode::BAD_REQUEST,
            Error::Image(ImageError::NotFound(_)) => StatusCode::NOT_FOUND,
            Error::Image(ImageError::Denied(_)) => StatusCode::FORBIDDEN,
            Error::Image(ImageError::Unavailable(_)) => StatusCode::BAD_GATEWAY,
            Error::Full(_) | Error::Busy(_) => StatusCode::TOO_MANY_REQUESTS,
            Error::Draining
            | Error::DiskFull { .. }
            | Error::CutShort
            | Error::Unresponsive(_)
            | Error::Cluster(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let missing_sandbox = match &error {
            Error::NoSandbox { id, .. } if status == StatusCode::NOT_FOUND => Some(id.clone()),
            _ => None,
        };
        let hint = hint_of(&error).map(Box::new);
        ApiError { hint, missing_sandbox, ..ApiError::new(status, describe(&error)) }
    }
}

fn status_of(error: &CatalogError) -> StatusCode {
    use CatalogError as E;
    match error {
        E::NoSnapshot(_) | E::NameLost { .. } | E::NoVolume(_) | E::NoSecret(_) | E::NoRecording(_) => {
            StatusCode::NOT_FOUND
        }
        E::Invalid(_) | E::Store(aenv_store::Error::Repository(aenv_repo::Error::BadName(_))) => {
            StatusCode::BAD_REQUEST
        }
        E::NameReserved(_)
        | E::BaseTemplate
        | E::SecretExists(_)
        | E::Unsealable
        | E::VolumeExists(_)
        | E::VolumeMounted { .. }
        | E::VolumeBusy(_) => StatusCode::CONFLICT,
        E::NotOwner(_) | E::NotStored(_) | E::Coordinator(_) => StatusCode::SERVICE_UNAVAILABLE,
        E::File { .. } | E::Store(_) => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

pub(crate) fn hint_of(error: &Error) -> Option<Hint> {
    match error {
        Error::Full(_) | Error::DiskFull { .. } | Error::Draining => Some(Hint::Full),
        Error::Unfit { needs, .. } => Some(Hint::Unfit(needs.clone())),
        _ => error.is_moved().then_some(Hint::Moved),
    }
}

pub(crate) fn hint_header(hint: Option<&Hint>) -> AppendHeaders<Option<(&'static str, String)>> {
    AppendHeaders(hint.and_then(|hint| Some((HINT, serde_json::to_string(hint).ok()?))))
}

impl From<aenv_cluster::Error> for ApiError {
    fn from(error: aenv_cluster::Error) -> ApiError {
        Error::from(error).into()
    }
}

impl From<CatalogError> for ApiError {
    fn from(error: CatalogError) -> ApiError {
        Error::from(error).into()
    }
}

impl From<aenv_types::Invalid> for ApiError {
    fn from(error: aenv_types::Invalid) -> ApiError {
        Error::from(error).into()
    }
}

impl From<aenv_build::Error> for ApiError {
    fn from(aenv_build::Error(error): aenv_build::Error) -> ApiError {
        error.into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(mut self) -> Response {
        let missing = self.missing_sandbox.take();
        let missing = missing.map(|id| axum::Extension(MissingSandbox { id, message: self.message.clone() }));
        (self.status(), hint_header(self.hint.as_deref()), missing, axum::Json(self)).into_response()
    }
}
