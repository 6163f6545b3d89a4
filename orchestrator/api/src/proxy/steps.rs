//! Recognizing the requests that are steps of a sandbox, so that it takes a checkpoint after each.
//!
//! The checkpoint is asked for before the caller hears that the step has ended. So whatever the caller sends next
//! waits for it.

use std::sync::{Arc, Mutex};

use aenv_common::lock;
use aenv_guest_protocol::connect;
use aenv_sandbox::{GuestClient, Sandbox};
use axum::body::Body;
use axum::http::Method;
use http_body_util::BodyExt;
use serde_json::Value;

use super::{DAEMON_PORT, Route};

/// More than the longest command that Linux takes, with its variables.
const MAX_REQUEST_BYTES: usize = 4 << 20;
/// The most characters of a command that a checkpoint keeps.
const MAX_COMMAND_CHARS: usize = 4096;

/// A request after which its sandbox takes a checkpoint.
pub(super) struct Step {
    sandbox: Sandbox,
    /// What it does to a file. Without one it is a command.
    verb: Option<&'static str>,
    /// The path in the URL, for a request whose body is a file.
    path: Option<String>,
    /// A copy of any other body.
    message: Arc<Mutex<Vec<u8>>>,
}

impl Step {
    /// Also gives back the body, to be sent on.
    pub fn of(sandbox: &Sandbox, route: &Route, method: &Method, body: Body) -> (Option<Step>, Body) {
        let verb = match route.uri.path() {
            _ if route.port != DAEMON_PORT || method != Method::POST => return (None, body),
            _ if !sandbox.record().checkpoints.after_command => return (None, body),
            "/process.Process/Start" => None,
            "/files" | "/archive" => Some("write"),
            "/filesystem.Filesystem/MakeDir" => Some("make directory"),
            "/filesystem.Filesystem/Move" => Some("move"),
            "/filesystem.Filesystem/Remove" => Some("remove"),
            _ => return (None, body),
        };
        let mut step = Step { sandbox: sandbox.clone(), verb, path: None, message: Arc::default() };
        if !route.is_rpc() {
            let mut query = form_urlencoded::parse(route.uri.query().unwrap_or_default().as_bytes());
            step.path = query.find(|(name, _)| name == "path").map(|(_, path)| path.into_owned());
            return (Some(step), body);
        }
        let copy = step.message.clone();
        let body = body.map_frame(move |frame| {
            let mut copy = lock(&copy);
            if let Some(bytes) = frame.data_ref().filter(|_| copy.len() < MAX_REQUEST_BYTES) {
                copy.extend_from_slice(bytes);
            }
            frame
        });
        (Some(step), Body::new(body))
    }

    /// Whether it ends with its stream's last event. Any other step has ended when it is answered.
    pub fn is_command(&self) -> bool {
        self.verb.is_none()
    }

    pub fn end(self, guest: &GuestClient, exit_code: Option<i32>) {
        if let Some(text) = describe(self.verb, self.path.as_deref(), &lock(&self.message)) {
            self.sandbox.checkpoint_after(guest, text.chars().take(MAX_COMMAND_CHARS).collect(), exit_code);
        }
    }
}

/// What was done, as its caller would say it. A terminal is no step.
fn describe(verb: Option<&str>, path: Option<&str>, request: &[u8]) -> Option<String> {
    let json = if verb.is_some() { request } else { connect::split(request).unwrap_or_default().0 };
    let message: Value = serde_json::from_slice(json).unwrap_or_default();
    if let Some(verb) = verb {
        let named = ["path", "source", "destination"].into_iter().filter_map(|field| message[field].as_str());
        return Some(Vec::from_iter([verb].into_iter().chain(path).chain(named)).join(" "));
    }
    let arguments = message["process"]["args"].as_array().into_iter().flatten();
    let words =
        Vec::from_iter([&message["process"]["cmd"]].into_iter().chain(arguments).filter_map(Value::as_str));
    message["pty"].is_null().then(|| match words[..] {
        // As the SDKs wrap it.
        ["/bin/bash", "-l", "-c", script] => script.to_owned(),
        _ => words.join(" "),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_described_as_their_callers_wrote_them() {
        let command = |json| describe(None, None, &connect::frame(&[json]));
        let wrapped = r#"{"process":{"cmd":"/bin/bash","args":["-l","-c","make test"]}}"#;
        assert_eq!(command(wrapped).unwrap(), "make test");
        assert_eq!(command(r#"{"process":{"cmd":"ls","args":["-a"]},"pty":null}"#).unwrap(), "ls -a");
        assert_eq!(command(r#"{"process":{"cmd":"sh"},"pty":{}}"#), None);
        assert_eq!(command("[").unwrap(), "");
        assert_eq!(describe(Some("write"), Some("a b"), b"").unwrap(), "write a b");
        assert_eq!(describe(Some("move"), None, br#"{"source":"a","destination":"b"}"#).unwrap(), "move a b");
    }
}
