//! Why the gateway answers a request itself. The guest reads the message, so it never holds a secret.

use std::error::Error;

use aenv_common::describe;
use hyper::StatusCode;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Failure {
        Failure { status, message: message.into() }
    }

    pub fn bad_gateway(message: impl Into<String>) -> Failure {
        Failure::new(StatusCode::BAD_GATEWAY, message)
    }

    /// The failure among the causes of `error`, or else a new one that says what was being done.
    pub fn of(doing: &str, error: &(dyn Error + 'static)) -> Failure {
        let mut causes = std::iter::successors(Some(error), |&error| error.source());
        let known = causes.find_map(|cause| cause.downcast_ref::<Failure>()).cloned();
        known.unwrap_or_else(|| Failure::bad_gateway(format!("{doing}: {}", describe(error))))
    }
}
