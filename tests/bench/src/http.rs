//! HTTP/1.1 on a stream that is already connected.

use anyhow::{Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

pub struct Client(SendRequest<Full<Bytes>>);

impl Client {
    pub async fn over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<Self> {
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    /// The body of a successful answer.
    pub async fn call(&mut self, method: &str, path: &str, content_type: &str, body: Bytes) -> Result<Bytes> {
        let request = hyper::Request::builder().method(method).uri(path).header(HOST, "localhost");
        self.send(request.header(CONTENT_TYPE, content_type).body(Full::new(body))?).await
    }

    /// The same, for any request.
    pub async fn send(&mut self, request: hyper::Request<Full<Bytes>>) -> Result<Bytes> {
        Ok(self.exchange(request).await?.into_body())
    }

    /// The same, with the answer's head.
    pub async fn exchange(&mut self, request: hyper::Request<Full<Bytes>>) -> Result<hyper::Response<Bytes>> {
        let (method, path) = (request.method().clone(), request.uri().clone());
        self.0.ready().await?;
        let (head, body) = self.0.send_request(request).await?.into_parts();
        let (status, body) = (head.status, body.collect().await?.to_bytes());
        ensure!(status.is_success(), "{method} {path}: {status}: {}", String::from_utf8_lossy(&body));
        Ok(hyper::Response::from_parts(head, body))
    }
}
