//! The way to a connection's host. No connection to a server is shared between two of a guest's, let alone two guests.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper::{Request, Response, StatusCode, Uri};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_socks::tcp::Socks5Stream;

use crate::body::{Body, BoxError};
use crate::broker::{Broker, unexpected};
use crate::failure::Failure;
use crate::headers::MAX_HEAD_BYTES;
use crate::protocol::{Answer, Call, Route, Tunnel};
use crate::tls::{self, Connectors};

/// What one HTTP/2 connection may hold for a reader that is slow.
pub const WINDOW_BYTES: u32 = 1 << 20;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Below what most servers allow, so that a request seldom meets a connection that is being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}
pub type Stream = Box<dyn Io>;

/// A connection that reaches the host, and whether requests on it must go in TLS.
pub async fn dial(broker: &Broker, connectors: &Connectors) -> Result<(Stream, bool), Failure> {
    let (Answer::Dialled(route), Some(socket)) = broker.call(Call::Dial, None).await? else {
        return Err(unexpected());
    };
    let Route { tunnel, is_tls } = *route;
    let socket = TcpStream::from_std(socket.into()).map_err(|_| unexpected())?;
    let Some(tunnel) = tunnel else { return Ok((Box::new(socket), is_tls)) };
    let stream = within_time("the egress proxy failed", enter(socket, tunnel, connectors)).await?;
    Ok((stream, is_tls))
}

/// The same, in TLS with no protocol named, if the route has TLS.
pub async fn dial_verified(broker: &Broker, connectors: &Connectors, host: &str) -> Result<Stream, Failure> {
    match dial(broker, connectors).await? {
        (stream, true) => Ok(Box::new(verify(stream, host, &connectors.bare).await?)),
        (stream, false) => Ok(stream),
    }
}

async fn verify(stream: Stream, host: &str, connector: &TlsConnector) -> Result<TlsStream<Stream>, Failure> {
    within_time(
        &format!("cannot make a verified TLS connection to {host}"),
        secure(stream, host.into(), connector),
    )
    .await
}

async fn enter(socket: TcpStream, tunnel: Tunnel, connectors: &Connectors) -> Result<Stream, BoxError> {
    let stream: Stream = match tunnel.tls {
        None => Box::new(socket),
        Some((name, None)) => Box::new(secure(socket, name, &connectors.bare).await?),
        Some((name, Some(roots))) => {
            Box::new(secure(socket, name, &tls::connector(tls::parse_roots(&roots)?, &[])?).await?)
        }
    };
    let target = (tunnel.target.0.as_str(), tunnel.target.1);
    let entered = match &tunnel.account {
        Some((user, password)) => {
            Socks5Stream::connect_with_password_and_socket(stream, target, user, password).await?
        }
        None => Socks5Stream::connect_with_socket(stream, target).await?,
    };
    Ok(entered.into_inner())
}

async fn secure<S: Io>(stream: S, name: String, connector: &TlsConnector) -> Result<TlsStream<S>, BoxError> {
    Ok(connector.connect(name.try_into()?, stream).await?)
}

async fn within_time<T>(what: &str, work: impl Future<Output = Result<T, BoxError>>) -> Result<T, Failure> {
    let seconds = HANDSHAKE_TIMEOUT.as_secs();
    let late = |_| Failure::new(StatusCode::GATEWAY_TIMEOUT, format!("{what}: no answer within {seconds} s"));
    timeout(HANDSHAKE_TIMEOUT, work).await.map_err(late)?.map_err(|error| Failure::of(what, &*error))
}

/// Sends requests to one host, on as many connections as that takes. It follows no redirect.
#[derive(Clone)]
pub struct Client(hyper_util::client::legacy::Client<Connector, Body>);

impl Client {
    pub fn new(host: &str, offers_http2: bool, broker: &Broker, connectors: &Arc<Connectors>) -> Client {
        let connector = Connector {
            host: host.into(),
            offers_http2,
            broker: broker.clone(),
            connectors: connectors.clone(),
        };
        let mut builder = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT).pool_max_idle_per_host(8);
        builder.http1_preserve_header_case(true).http1_max_buf_size(MAX_HEAD_BYTES);
        builder.http2_initial_stream_window_size(WINDOW_BYTES / 2);
        builder.http2_initial_connection_window_size(2 * WINDOW_BYTES);
        Client(builder.http2_max_header_list_size(MAX_HEAD_BYTES as u32).build(connector))
    }

    /// Gives up if no answer has begun within `limit` after `sent`.
    pub async fn send(
        &self,
        request: Request<Body>,
        sent: impl Future,
        limit: Duration,
    ) -> Result<Response<Incoming>, Failure> {
        let host = request.uri().host().unwrap_or_default().to_owned();
        let late = async {
            sent.await;
            tokio::time::sleep(limit).await;
            Failure::new(
                StatusCode::GATEWAY_TIMEOUT,
                format!("{host} did not answer within {} s", limit.as_secs()),
            )
        };
        tokio::select! {
            response = self.0.request(request) => {
                response.map_err(|error| Failure::of(&format!("{host} gave no valid answer"), &error))
            }
            failure = late => Err(failure),
        }
    }
}

#[derive(Clone)]
struct Connector {
    host: Arc<str>,
    offers_http2: bool,
    broker: Broker,
    connectors: Arc<Connectors>,
}

impl Connector {
    async fn connect(self) -> Result<Upstream, Failure> {
        let (stream, is_tls) = dial(&self.broker, &self.connectors).await?;
        if !is_tls {
            return Ok(Upstream { stream: TokioIo::new(stream), is_http2: false });
        }
        let connector = if self.offers_http2 { &self.connectors.any_http } else { &self.connectors.http1 };
        let stream = verify(stream, &self.host, connector).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(tls::HTTP2);
        Ok(Upstream { stream: TokioIo::new(Box::new(stream)), is_http2 })
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = Upstream;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Upstream, Failure>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    /// No request has a say in where its connection leads.
    fn call(&mut self, _: Uri) -> Self::Future {
        Box::pin(self.clone().connect())
    }
}

struct Upstream {
    stream: TokioIo<Stream>,
    is_http2: bool,
}

impl Connection for Upstream {
    fn connected(&self) -> Connected {
        if self.is_http2 { Connected::new().negotiated_h2() } else { Connected::new() }
    }
}

impl Read for Upstream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, into: ReadBufCursor) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, into)
    }
}

impl Write for Upstream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
