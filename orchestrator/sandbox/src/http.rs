//! One HTTP/1.1 exchange over a stream that is already open.
//!
//! Nothing is pooled: a vsock stream is cheap, and a fresh one can never belong to a guest that has
//! since been replaced.

use std::error::Error;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

pub(crate) type BoxError = Box<dyn Error + Send + Sync>;

/// The longest answer that is read into memory.
const MAX_ANSWER_BYTES: usize = 1 << 20;

/// Sends a request. The stream closes when the response is dropped.
pub(crate) async fn exchange<B>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<B>,
) -> hyper::Result<Response<Incoming>>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await
}

/// The body of a short, successful response.
pub(crate) async fn read_success(response: Response<Incoming>) -> Result<Bytes, BoxError> {
    let status = response.status();
    let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await?.to_bytes();
    if !status.is_success() {
        let excerpt = String::from_utf8_lossy(&body[..body.len().min(500)]);
        return Err(format!("it answered {status}: {}", excerpt.trim()).into());
    }
    Ok(body)
}
