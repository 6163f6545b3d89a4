//! The requests and responses of envd's HTTP port.

pub mod auth;
pub mod connect;

use std::io;

use bytes::Bytes;
use futures_util::stream::{LocalBoxStream, Stream, StreamExt, TryStreamExt};
use http_body_util::{Either, Full, StreamBody};
use hyper::StatusCode;
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde::Serialize;

use crate::error::{Code, Error};

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Body>;
type Body = Either<Full<Bytes>, StreamBody<LocalBoxStream<'static, io::Result<Frame<Bytes>>>>>;

pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn of(request: &Request) -> Self {
        Self(
            form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
        )
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}

pub fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

pub fn broken_body(error: impl std::fmt::Display) -> Error {
    Code::InvalidArgument.because(format_args!("cannot read the request's body: {error}"))
}

pub fn json(status: StatusCode, value: &impl Serialize) -> Response {
    let mut response = whole("application/json", serde_json::to_vec(value).unwrap_or_default().into());
    *response.status_mut() = status;
    response
}

pub fn no_content() -> Response {
    let mut response = hyper::Response::new(Either::Left(Full::default()));
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}

pub fn whole(content_type: &'static str, bytes: Bytes) -> Response {
    typed(content_type, Either::Left(Full::new(bytes)))
}

/// An error among the chunks breaks the connection, so that the client cannot take a part for the whole.
pub fn streamed(
    content_type: &'static str,
    chunks: impl Stream<Item = io::Result<Bytes>> + 'static,
) -> Response {
    typed(content_type, Either::Right(StreamBody::new(chunks.map_ok(Frame::data).boxed_local())))
}

fn typed(content_type: &'static str, body: Body) -> Response {
    let mut response = hyper::Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
