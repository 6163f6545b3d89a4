//! Connect RPC as the SDKs speak it: proto3 JSON, uncompressed.
//!
//! A unary call is a bare message each way. A stream's status is always 200, and its last frame holds the error
//! if there was one.

use std::future::pending;
use std::time::Duration;

use aenv_guest_protocol::connect::{self, HEADER_BYTES, Header, STREAM_TYPE};
use bytes::{Buf, Bytes, BytesMut};
use futures_util::stream::{self, StreamExt};
use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::Instant;

use super::{Request, Response, broken_body, header};
use crate::error::{Code, Error, Result};

const MAX_MESSAGE_BYTES: usize = 32 << 20;
const DEFAULT_KEEPALIVE_SECONDS: u32 = 90;

pub fn is_streaming(request: &Request) -> bool {
    header(request, "content-type").is_some_and(|kind| kind.starts_with("application/connect+"))
}

fn require_plain_json(request: &Request) -> Result<()> {
    if header(request, "content-type").is_some_and(|kind| kind.contains("proto") || kind.contains("grpc")) {
        return Err(Code::Unimplemented.because("only Connect's JSON encoding is supported"));
    }
    let mut encodings =
        ["content-encoding", "connect-content-encoding"].into_iter().filter_map(|name| header(request, name));
    match encodings.find(|encoding| !encoding.eq_ignore_ascii_case("identity")) {
        Some(encoding) => {
            Err(Code::Unimplemented.because(format_args!("{encoding} messages are not supported")))
        }
        None => Ok(()),
    }
}

fn parse<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    serde_json::from_slice(if message.is_empty() { b"{}" } else { message })
        .map_err(|error| Code::InvalidArgument.because(format_args!("malformed message: {error}")))
}

/// The one message of a unary or server-streaming call.
pub async fn message<T: DeserializeOwned>(request: &mut Request) -> Result<T> {
    if is_streaming(request) {
        return Messages::of(request)?.next().await?.ok_or_else(|| broken_body("it holds no message"));
    }
    require_plain_json(request)?;
    parse(
        &Limited::new(request.body_mut(), MAX_MESSAGE_BYTES).collect().await.map_err(broken_body)?.to_bytes(),
    )
}

/// The messages that a client streams.
pub struct Messages<'a> {
    body: &'a mut Incoming,
    buffer: BytesMut,
}

impl<'a> Messages<'a> {
    pub fn of(request: &'a mut Request) -> Result<Self> {
        require_plain_json(request)?;
        Ok(Self { body: request.body_mut(), buffer: BytesMut::new() })
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.fill(HEADER_BYTES).await?;
        let Some(Header { is_end, length }) = Header::parse(&self.buffer) else {
            return if self.buffer.is_empty() {
                Ok(None)
            } else {
                Err(broken_body("it ends within a frame"))
            };
        };
        self.buffer.advance(HEADER_BYTES);
        if length > MAX_MESSAGE_BYTES {
            return Err(broken_body(format_args!("a message may have at most {MAX_MESSAGE_BYTES} bytes")));
        }
        if !self.fill(length).await? {
            return Err(broken_body("it ends within a frame"));
        }
        let message = self.buffer.split_to(length);
        if is_end { Ok(None) } else { parse(&message).map(Some) }
    }

    async fn fill(&mut self, length: usize) -> Result<bool> {
        while self.buffer.len() < length {
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            self.buffer.extend_from_slice(&frame.map_err(broken_body)?.into_data().unwrap_or_default());
        }
        Ok(true)
    }
}

pub fn reply(message: &impl serde::Serialize) -> Response {
    super::json(StatusCode::OK, message)
}

/// The answer to a client's stream.
pub fn empty_streamed_reply() -> Response {
    super::whole(STREAM_TYPE, [frame(&json!({})), end_frame(None)].concat().into())
}

pub fn failure(error: Error, is_streaming: bool) -> Response {
    if is_streaming {
        super::whole(STREAM_TYPE, end_frame(Some(error)))
    } else {
        super::json(error.code.status(), &error)
    }
}

pub fn frame(message: &serde_json::Value) -> Bytes {
    frame_of_text(&[&message.to_string()])
}

/// A frame whose JSON is these pieces in a row.
pub fn frame_of_text(pieces: &[&str]) -> Bytes {
    connect::frame(pieces).into()
}

fn end_frame(error: Option<Error>) -> Bytes {
    connect::end_frame(&error.map_or(json!({}), |error| json!({ "error": error })).to_string()).into()
}

/// The times that a call's headers ask for.
#[derive(Clone, Copy)]
pub struct Timing {
    pub deadline: Option<Instant>,
    keepalive: Duration,
}

impl Timing {
    pub fn of(request: &Request) -> Result<Self> {
        let positive = |name| match header(request, name).map(|value| value.trim().parse::<u64>()) {
            Some(Err(_)) => Err(Code::InvalidArgument.because(format_args!("{name} must be a whole number"))),
            value => Ok(value.and_then(Result::ok).filter(|number| *number > 0)),
        };
        let timeout = positive("connect-timeout-ms")?.map(Duration::from_millis);
        let keepalive = positive("keepalive-ping-interval")?.and_then(|seconds| seconds.try_into().ok());
        Ok(Self {
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            keepalive: Duration::from_secs(keepalive.unwrap_or(DEFAULT_KEEPALIVE_SECONDS).into()),
        })
    }
}

pub async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => pending().await,
    }
}

/// What a server stream sends. It is dropped when the client goes away.
pub trait Source: 'static {
    const KEEPALIVE: &'static str;

    /// The next frame, or none at the end. It must be safe to cancel.
    async fn next(&mut self) -> Result<Option<Bytes>>;
}

/// A server stream of `first` and then `source`, with keepalives while it is idle, up to the deadline.
pub fn stream<S: Source>(first: Bytes, source: S, timing: Timing) -> Response {
    let rest = stream::unfold(Some(source), move |source| async move {
        let mut source = source?;
        let next = tokio::select! {
            biased;
            () = until(timing.deadline) => Err(Code::DeadlineExceeded.because("the deadline was exceeded")),
            next = source.next() => next,
            () = tokio::time::sleep(timing.keepalive) => Ok(Some(frame_of_text(&[S::KEEPALIVE]))),
        };
        Some(match next {
            Ok(Some(frame)) => (frame, Some(source)),
            ended => (end_frame(ended.err()), None),
        })
    });
    super::streamed(STREAM_TYPE, stream::iter([first]).chain(rest).map(Ok))
}
