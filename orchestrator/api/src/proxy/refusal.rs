//! The proxy's own answers. The SDKs tell them apart by status and wording, so both are fixed; above all
//! a missing sandbox is 502, since 404 would read as a missing file.

use aenv_cluster::wire::Hint;
use aenv_common::describe;
use aenv_sandbox::{Cause, Ending, Error};
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::error::{hint_header, hint_of};

const NOT_FOUND: &str = "The sandbox was not found";
const PAUSED: &str = "it is paused";
const REWOUND: &str = "The sandbox was rewound while the request was in flight";

/// Why a request did not reach its guest, or was not answered.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Refusal {
    /// With how it ended, if that is known.
    Gone(Option<Cause>),
    Paused,
    Rewound,
    PortClosed,
    Unauthenticated(&'static str),
    TrafficToken {
        is_missing: bool,
    },
    /// Too many signed URLs that name no sandbox.
    Busy,
    NotResumed(Error),
    Broken(String),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Refusal {
        match error {
            Error::NoSandbox { cause, .. } => Refusal::Gone(cause),
            Error::Paused(_) => Refusal::Paused,
            error => Refusal::NotResumed(error),
        }
    }
}

impl From<Ending> for Refusal {
    fn from(ending: Ending) -> Refusal {
        match ending {
            Ending::Paused => Refusal::Paused,
            Ending::Rewound => Refusal::Rewound,
            Ending::Gone(cause) => Refusal::Gone(Some(cause)),
        }
    }
}

/// The error with which an RPC stream ends when its guest has stopped sending.
pub(super) fn stream_error(ending: Option<Ending>) -> String {
    let gone =
        |why: &str| format!("{NOT_FOUND}, as when a sandbox was killed or reached its end of life: {why}");
    match ending {
        Some(Ending::Gone(cause)) => gone(&cause.to_string()),
        Some(Ending::Paused) => gone(PAUSED),
        Some(Ending::Rewound) => REWOUND.into(),
        None => "The connection to the sandbox ended before the stream completed".into(),
    }
}

impl Refusal {
    /// The answer to a request for this sandbox and port.
    pub fn respond(self, sandbox_id: Option<String>, port: u16, is_rpc: bool) -> Response {
        let hint = match &self {
            Refusal::Gone(Some(Cause::Moved)) => Some(Hint::Moved),
            Refusal::NotResumed(error) => hint_of(error),
            _ => None,
        };
        let mut body = json!({ "sandboxId": sandbox_id });
        let (status, message) = match self {
            Refusal::Gone(cause) => {
                // Anyone who knows the ID gets this answer, so a dead guest's console stays with the API.
                let reason = |cause| match cause {
                    Cause::Crashed(_) => "it died; the API's description of the sandbox says why".to_owned(),
                    cause => cause.to_string(),
                };
                body["reason"] = cause.map(reason).into();
                (StatusCode::BAD_GATEWAY, NOT_FOUND.into())
            }
            Refusal::Paused => {
                body["reason"] = PAUSED.into();
                (StatusCode::BAD_GATEWAY, NOT_FOUND.into())
            }
            Refusal::Rewound => (StatusCode::BAD_GATEWAY, REWOUND.into()),
            Refusal::PortClosed => {
                body["port"] = port.into();
                (StatusCode::BAD_GATEWAY, "The sandbox is running but port is not open".into())
            }
            Refusal::Unauthenticated(message) => {
                let code = if is_rpc { json!("unauthenticated") } else { json!(401) };
                return (StatusCode::UNAUTHORIZED, Json(json!({ "code": code, "message": message })))
                    .into_response();
            }
            Refusal::TrafficToken { is_missing } => {
                let fault = if is_missing { "missing" } else { "invalid" };
                (
                    StatusCode::FORBIDDEN,
                    format!(
                        "The sandbox's ports are private, and the header e2b-traffic-access-token is {fault}"
                    ),
                )
            }
            Refusal::Busy => {
                (StatusCode::TOO_MANY_REQUESTS, "Too many signed URLs at once; try again in a second".into())
            }
            Refusal::NotResumed(error @ (Error::Full(_) | Error::Busy(_))) => {
                (StatusCode::TOO_MANY_REQUESTS, describe(&error))
            }
            Refusal::NotResumed(_) => {
                (StatusCode::BAD_GATEWAY, "The sandbox could not be resumed; its log says why".into())
            }
            Refusal::Broken(why) => {
                (StatusCode::BAD_GATEWAY, format!("The sandbox gave no valid answer on port {port}: {why}"))
            }
        };
        body["code"] = status.as_u16().into();
        body["message"] = message.into();
        (status, hint_header(hint.as_ref()), Json(body)).into_response()
    }
}
