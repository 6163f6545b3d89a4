//! Listeners and connections: HTTP/1.1, and under TLS also HTTP/2.
//!
//! A connection's first byte tells whether it is TLS, so a client that forgot `https` gets an answer
//! that says so. A gateway is told from a client by the name that it asks for.

mod counted;
mod leftover;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::{ClusterSecret, Tag};
use axum::body::Body;
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::rustls::ServerConfig;

use self::counted::Counted;
use self::leftover::Draining;
use crate::error::ApiError;
use crate::tls::Tls;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
/// Longer than any SDK keeps an idle connection, so that the client is always the one to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(620);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const LEFTOVER_TIMEOUT: Duration = Duration::from_secs(5);
/// Of one listener.
const MAX_CONNECTIONS: u64 = 100_000;
/// A request's line and headers.
const MAX_HEAD_BYTES: u32 = 64 << 10;
/// Each running command is a stream.
const MAX_STREAMS: u32 = 10_000;
/// What one stalled upload can hold, and all of a connection's uploads together.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 64 << 20;
const TLS_HANDSHAKE_RECORD: u8 = 0x16;

#[derive(Clone, Copy)]
struct Limits {
    connections: usize,
    idle: Duration,
    handshake: Duration,
    leftover: Duration,
}

/// Who is at the other end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    /// Its address.
    pub address: IpAddr,
    /// Whether it speaks TLS.
    pub is_tls: bool,
    /// Whether it has shown that it knows the cluster's secret.
    pub is_gateway: bool,
}

/// What a listener serves.
pub trait Front: Clone + Send + Sync + 'static {
    /// Answers a request.
    fn handle(self, request: Request<Body>, client: Client) -> impl Future<Output = Response> + Send;

    /// The answer to `/health`, which needs no TLS.
    fn health(&self) -> Response;
}

/// How gateways get into a node.
#[derive(Clone)]
pub struct GatewayTls {
    name: String,
    config: Arc<ServerConfig>,
}

impl GatewayTls {
    /// The gateway TLS of the node with this tag.
    pub fn new(secret: &ClusterSecret, node: Tag) -> GatewayTls {
        GatewayTls { name: ClusterSecret::server_name(node), config: secret.server() }
    }
}

/// Listens with room for a burst of connections.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Accepted connections inherit both.
    socket.set_keepalive(true)?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Serves `api` on `listener`, for ever.
pub async fn serve(
    listener: TcpListener,
    api: impl Front,
    tls: Option<Tls>,
    gateway_tls: Option<GatewayTls>,
) {
    // A connection to a guest takes two descriptors, and half of them must stay for the sandboxes.
    let affordable = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
    let connections = MAX_CONNECTIONS.min(affordable) as usize;
    let limits =
        Limits { connections, idle: IDLE_TIMEOUT, handshake: HANDSHAKE_TIMEOUT, leftover: LEFTOVER_TIMEOUT };
    serve_within(limits, listener, api, tls, gateway_tls).await
}

async fn serve_within(
    limits: Limits,
    listener: TcpListener,
    api: impl Front,
    tls: Option<Tls>,
    gateway_tls: Option<GatewayTls>,
) {
    let places = Arc::new(Semaphore::new(limits.connections));
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let Ok(_place) = places.clone().try_acquire_owned() else {
                    tracing::debug!("refusing {peer}: there are {} connections", limits.connections);
                    let _ = turn_away(stream, limits.connections);
                    continue;
                };
                let connection = connection(
                    limits,
                    Counted { stream, _place },
                    peer.ip(),
                    api.clone(),
                    tls.clone(),
                    gateway_tls.clone(),
                );
                tokio::spawn(async move {
                    if let Err(error) = connection.await {
                        tracing::debug!("the connection from {peer} ended: {error}");
                    }
                });
            }
            Err(error) => {
                // Usually a lack of descriptors, which only time repairs.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// Answers without waiting for the request, so that a refusal holds no descriptor. A client that speaks
/// TLS sees its handshake fail.
fn turn_away(stream: TcpStream, limit: usize) -> io::Result<()> {
    let why = format!("the server has its limit of {limit} connections");
    let body = serde_json::to_string(&ApiError::new(StatusCode::SERVICE_UNAVAILABLE, why))?;
    let head = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-type: application/json";
    let mut stream = stream.into_std()?;
    stream.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
    // Closing with a request unread would reset the connection.
    stream.read(&mut [0; 8 << 10]).map(drop)
}

async fn connection(
    limits: Limits,
    stream: Counted,
    address: IpAddr,
    api: impl Front,
    tls: Option<Tls>,
    gateway_tls: Option<GatewayTls>,
) -> io::Result<()> {
    let mut first = [0];
    if tls.is_some() || gateway_tls.is_some() {
        timeout(limits.idle, stream.stream.peek(&mut first)).await??;
    }
    if first != [TLS_HANDSHAKE_RECORD] {
        let client = Client { address, is_tls: false, is_gateway: false };
        return speak_http(limits, stream, false, client, tls.is_none_or(|tls| tls.allow_plaintext), api)
            .await;
    }
    let handshake = async {
        let start = LazyConfigAcceptor::new(Default::default(), stream).await?;
        let gateway_tls =
            gateway_tls.filter(|gateway_tls| start.client_hello().server_name() == Some(&gateway_tls.name));
        let is_gateway = gateway_tls.is_some();
        let config = gateway_tls.map(|gateway_tls| gateway_tls.config).or(tls.map(|tls| tls.config()));
        let config = config.ok_or_else(|| io::Error::other("it speaks TLS, and there is no certificate"))?;
        io::Result::Ok((start.into_stream(config).await?, is_gateway))
    };
    let (stream, is_gateway) = timeout(limits.handshake, handshake).await??;
    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    speak_http(limits, stream, is_http2, Client { address, is_tls: true, is_gateway }, true, api).await
}

async fn speak_http(
    limits: Limits,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    is_http2: bool,
    client: Client,
    is_welcome: bool,
    api: impl Front,
) -> io::Result<()> {
    let asked = &Notify::new();
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        asked.notify_one();
        let api = api.clone();
        async move {
            let may_close = !is_http2 && leftover::may_be_long(request.body());
            let request = request.map(|body| {
                if is_http2 { Body::new(body) } else { Body::new(Draining::new(body, limits.leftover)) }
            });
            let mut response = match request.uri().path() {
                _ if is_welcome => api.handle(request, client).await,
                "/health" => api.health(),
                "/livez" => StatusCode::NO_CONTENT.into_response(),
                _ => ApiError::new(StatusCode::BAD_REQUEST, "this node needs TLS: use https://")
                    .into_response(),
            };
            if may_close {
                leftover::close_if_refused(&mut response);
            }
            Ok::<_, Infallible>(response)
        }
    });
    let served = if is_http2 {
        let serving = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(limits.idle)
            .keep_alive_timeout(limits.idle)
            .max_header_list_size(MAX_HEAD_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .serve_connection(TokioIo::new(stream), service);
        tokio::select! {
            served = serving => served,
            // Pings begin only after the preface, which a client need never send.
            Err(silent) = timeout(limits.idle, asked.notified()) => return Err(silent.into()),
        }
    } else {
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(limits.idle)
            .max_header_size(MAX_HEAD_BYTES as usize)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
            .await
    };
    served.map_err(io::Error::other)
}
