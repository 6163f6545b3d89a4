//! The one shape of every error that a client sees: `{"code": <status>, "message": ...}`.

use aenv_build::ImageError;
use aenv_sandbox::{Error, describe};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

pub(crate) type ApiResult<T> = Result<T, ApiError>;

/// Why a request failed.
#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Error)]
pub(crate) struct ApiError {
    /// The HTTP status.
    pub code: u16,
    pub message: String,
    /// Set where a client can do something about this particular failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> ApiError {
        ApiError { code: status.as_u16(), message: message.into(), error_code: None }
    }

    pub fn invalid(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unsupported(option: &str) -> ApiError {
        ApiError::invalid(format!("this node does not support {option}"))
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> ApiError {
        let status = match error {
            Error::NoSandbox { .. } | Error::NoSnapshot(_) | Error::NoVolume(_) => StatusCode::NOT_FOUND,
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Paused(_) | Error::Conflict(_) => StatusCode::CONFLICT,
            Error::Image(ImageError::Invalid(_)) => StatusCode::BAD_REQUEST,
            Error::Image(ImageError::NotFound(_)) => StatusCode::NOT_FOUND,
            Error::Image(ImageError::Denied(_)) => StatusCode::FORBIDDEN,
            Error::Image(ImageError::Unavailable(_)) => StatusCode::BAD_GATEWAY,
            Error::Full(_) => StatusCode::TOO_MANY_REQUESTS,
            Error::Draining | Error::Unresponsive(_) | Error::NotStored(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        ApiError::new(status, describe(&error))
    }
}

impl From<aenv_build::Error> for ApiError {
    fn from(aenv_build::Error(error): aenv_build::Error) -> ApiError {
        error.into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status(), axum::Json(self)).into_response()
    }
}
