//! Requests and answers, in the Engine API's conventions.

use std::fmt::Display;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Error, Result};
use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::client::{Body, Refusal, streamed_body, whole_body};

const MAX_JSON_BYTES: usize = 16 << 20;

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Body>;

fn refused(status: StatusCode, message: impl Display) -> Error {
    Refusal { status, code: String::new(), message: message.to_string() }.into()
}

pub fn invalid(message: impl Display) -> Error {
    refused(StatusCode::BAD_REQUEST, message)
}

pub fn conflict(message: impl Display) -> Error {
    refused(StatusCode::CONFLICT, message)
}

/// Clients match on these words.
pub fn no_such(noun: &str, name: &str) -> Error {
    refused(StatusCode::NOT_FOUND, format!("No such {noun}: {name}"))
}

pub fn unsupported(what: impl Display) -> Error {
    refused(StatusCode::NOT_IMPLEMENTED, format!("aenv docker does not support {what}"))
}

pub fn refusal(error: &Error) -> Response {
    let status =
        error.downcast_ref::<Refusal>().map(|refusal| refusal.status).filter(|status| status.as_u16() >= 400);
    with_status(
        status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
        json(&json!({ "message": format!("{error:#}") })),
    )
}

pub fn typed(content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn with_status(status: StatusCode, mut response: Response) -> Response {
    *response.status_mut() = status;
    response
}

pub fn json(value: &Value) -> Response {
    typed("application/json", whole_body(format!("{value}\n")))
}

pub fn created(value: &Value) -> Response {
    with_status(StatusCode::CREATED, json(value))
}

pub fn empty(status: StatusCode) -> Response {
    with_status(status, Response::new(whole_body("")))
}

/// Answers at once, and sends each line of JSON that `work` gives, then its error if it fails. A client that leaves
/// stops the work.
pub fn json_lines<F>(work: impl FnOnce(Lines) -> F) -> Response
where
    F: Future<Output = Result<()>> + 'static,
{
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let (lines, work) = (Lines(sender.clone()), work(Lines(sender)));
    tokio::task::spawn_local(async move {
        tokio::select! {
            () = lines.0.closed() => {}
            outcome = work => if let Err(error) = outcome {
                let message = format!("{error:#}");
                lines.send(json!({ "error": message, "errorDetail": { "message": message } }));
            }
        }
    });
    typed("application/json", streamed_body(stream::poll_fn(move |context| receiver.poll_recv(context))))
}

pub struct Lines(mpsc::UnboundedSender<std::io::Result<Bytes>>);

impl Lines {
    pub fn send(&self, line: Value) {
        // Its client may have left.
        let _ = self.0.send(Ok(format!("{line}\r\n").into()));
    }
}

/// An empty body reads as an empty object.
pub async fn read_json<T: DeserializeOwned>(request: &mut Request) -> Result<T> {
    let body = Limited::new(request.body_mut(), MAX_JSON_BYTES).collect().await;
    let body = body.map_err(|error| invalid(format!("cannot read the request: {error}")))?.to_bytes();
    let text = if matches!(body.trim_ascii(), b"" | b"null") { b"{}" } else { &body[..] };
    serde_json::from_slice(text).map_err(|error| invalid(format!("the request is malformed: {error}")))
}

/// Clients send every field, with its zero value if nobody chose another.
pub fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_set) => !is_set,
        Value::Number(number) => matches!(number.as_i64(), Some(0 | -1)),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_unset),
    }
}

pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn of(request: &Request) -> Query {
        Query(
            form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
        )
    }

    pub fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.0
            .iter()
            .filter(move |(key, value)| key == name && !value.is_empty())
            .map(|(_, value)| value.as_str())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    pub fn require(&self, name: &str) -> Result<&str> {
        self.get(name).ok_or_else(|| invalid(format!("the parameter {name} is missing")))
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name)
            .is_some_and(|value| !["0", "no", "false", "none"].contains(&&*value.to_ascii_lowercase()))
    }

    pub fn parse<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text| serde_json::from_str(text).map_err(|error| invalid(format!("{name}: {error}")));
        self.get(name).map_or(Ok(None), parse)
    }

    /// Refuses these parameters unless they have their zero values.
    pub fn refuse(&self, names: &[&str]) -> Result<()> {
        let is_set = |text: &str| serde_json::from_str(text).map_or(true, |value| !is_unset(&value));
        let found = names.iter().find(|name| self.flag(name) && self.get(name).is_some_and(is_set));
        found.map_or(Ok(()), |name| Err(unsupported(format!("the parameter {name}"))))
    }

    pub fn check_platform(&self) -> Result<()> {
        match self.get("platform").map(str::to_ascii_lowercase).as_deref() {
            None | Some("linux" | "amd64" | "linux/amd64" | "linux/x86_64") => Ok(()),
            Some(other) => Err(unsupported(format!("the platform {other}"))),
        }
    }

    /// Each filter's name and values, which come as a list or as a set.
    pub fn filters(&self) -> Result<Vec<(String, Vec<String>)>> {
        let values = |values: Value| match values {
            Value::Object(set) => Ok(set.into_iter().map(|(value, _)| value).collect()),
            list => serde_json::from_value(list).map_err(|error| invalid(format!("filters: {error}"))),
        };
        let filters = self.parse::<serde_json::Map<_, _>>("filters")?.into_iter().flatten();
        filters.map(|(name, all)| Ok((name, values(all)?))).collect()
    }
}

/// 64 hexadecimal digits.
pub fn new_id() -> String {
    aenv_common::random_hex::<32>()
}

pub fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// Go's zero time stands for never.
pub fn date(time: Option<SystemTime>) -> String {
    time.map_or("0001-01-01T00:00:00Z".into(), |time| humantime::format_rfc3339_nanos(time).to_string())
}

/// The one item whose ID begins so.
pub fn by_prefix<'a, T>(
    items: &'a std::collections::BTreeMap<String, T>,
    prefix: &str,
) -> Result<Option<&'a T>> {
    let mut found =
        items.range(prefix.to_owned()..).take_while(|(id, _)| !prefix.is_empty() && id.starts_with(prefix));
    match (found.next(), found.next()) {
        (_, Some(_)) => Err(invalid(format!("several IDs start with {prefix}"))),
        (one, None) => Ok(one.map(|(_, item)| item)),
    }
}
