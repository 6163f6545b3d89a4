//! HTTP to one node. Any answer but a success becomes a [`Refusal`].

use std::io;
use std::time::{Duration, Instant};

use aenv_common::backoff;
use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::http::request::Builder;
use hyper::{Method, Response, StatusCode};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::AsyncRead;
use tokio_util::io::StreamReader;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const ROOM_TIMEOUT: Duration = Duration::from_secs(600);
/// A guest decides how long some answers are.
const MAX_ANSWER_BYTES: usize = 256 << 20;
const MAX_QUOTED_CHARACTERS: usize = 300;

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

pub fn whole_body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn streamed_body(chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
}

pub type Reader = Box<dyn AsyncRead + Send + Unpin>;

pub fn reader(body: Incoming) -> Reader {
    Box::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)))
}

/// The node or a sandbox said no.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub status: StatusCode,
    /// Connect's name for the error; empty on other routes.
    pub code: String,
    pub message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, body: &Value) -> Self {
        let text = |field: &str| body[field].as_str().map(str::to_owned);
        let message = [text("message"), text("reason")].into_iter().flatten().collect::<Vec<_>>().join(": ");
        Self { status, code: text("code").unwrap_or_default(), message }
    }

    pub fn has_status(error: &anyhow::Error, status: StatusCode) -> bool {
        error.downcast_ref::<Self>().is_some_and(|refusal| refusal.status == status)
    }

    pub fn is_not_found(error: &anyhow::Error) -> bool {
        Self::has_status(error, StatusCode::NOT_FOUND)
    }

    /// For the removal of what may be gone already.
    pub fn unless_not_found(outcome: Result<()>) -> Result<()> {
        outcome.or_else(|error| if Self::is_not_found(&error) { Ok(()) } else { Err(error) })
    }
}

/// Repeats a request that a full node refuses, for up to [`ROOM_TIMEOUT`].
pub async fn when_there_is_room<T>(request: impl AsyncFn() -> Result<T>) -> Result<T> {
    let (began, mut pauses) = (Instant::now(), backoff(Duration::from_millis(250), Duration::from_secs(10)));
    loop {
        match request().await {
            Err(error)
                if Refusal::has_status(&error, StatusCode::TOO_MANY_REQUESTS)
                    && began.elapsed() < ROOM_TIMEOUT =>
            {
                tokio::time::sleep(pauses.next().unwrap_or_default()).await;
            }
            outcome => return outcome,
        }
    }
}

#[derive(Clone)]
enum Transport {
    Plain(Client<HttpConnector, Body>),
    Tls(Client<HttpsConnector<HttpConnector>, Body>),
}

#[derive(Clone)]
pub struct Http {
    url: String,
    transport: Transport,
}

impl Http {
    pub fn new(url: &str) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.enforce_http(false);
        let client = Client::builder(TokioExecutor::new());
        // Reading the system's certificates takes longer than most commands do.
        let transport = if url.starts_with("https:") {
            #[expect(deprecated, reason = "the provider with post-quantum algorithms is a large C build")]
            let provider = rustls::crypto::ring::default_provider();
            let tls = HttpsConnectorBuilder::new()
                .with_provider_and_native_roots(provider)
                .context("cannot read the CA certificates")?;
            Transport::Tls(client.build(tls.https_only().enable_http1().wrap_connector(tcp)))
        } else {
            Transport::Plain(client.build(tcp))
        };
        Ok(Self { url: url.to_owned(), transport })
    }

    pub fn request(&self, method: Method, path: &str, query: &[(&str, &str)]) -> Builder {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let separator = if query.is_empty() { "" } else { "?" };
        Builder::new().method(method).uri(format!("{}{path}{separator}{query}", self.url))
    }

    pub async fn send(&self, request: Builder, body: Body) -> Result<Response<Incoming>> {
        let request = request.body(body)?;
        let answer = match &self.transport {
            Transport::Plain(client) => client.request(request).await,
            Transport::Tls(client) => client.request(request).await,
        };
        let response = answer.map_err(|error| {
            let hint = if error.is_connect() {
                "; start it with `aenv up`, or name another with `aenv auth`"
            } else {
                ""
            };
            anyhow!(
                "no answer from the node at {} ({}){hint}",
                self.url,
                anyhow::Error::from(error).root_cause()
            )
        })?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = read_all(response).await.unwrap_or_default();
        let mut refusal = Refusal::new(status, &serde_json::from_slice(&body).unwrap_or_default());
        if refusal.message.is_empty() {
            let quoted: String = String::from_utf8_lossy(&body).chars().take(MAX_QUOTED_CHARACTERS).collect();
            refusal.message = format!("{} answered {status} {quoted}", self.url);
        }
        Err(refusal.into())
    }

    pub async fn send_json(&self, request: Builder, body: &Value) -> Result<Response<Incoming>> {
        self.send(request.header("content-type", "application/json"), whole_body(body.to_string())).await
    }
}

async fn read_all(response: Response<Incoming>) -> Result<Bytes> {
    let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await;
    Ok(body.map_err(|error| anyhow!("the answer broke off: {error}"))?.to_bytes())
}

/// An empty answer reads as `null`.
pub async fn read_json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    let body = read_all(response).await?;
    serde_json::from_slice(if body.is_empty() { b"null" } else { &body })
        .context("the answer is not an aenv node's")
}

/// `text` as one segment of a path.
pub fn segment(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}
