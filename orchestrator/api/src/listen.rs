//! Listeners and connections: HTTP/1.1, and under TLS also HTTP/2.
//!
//! A connection's first byte tells whether it is TLS, so a client that forgot `https` gets an answer
//! that says so.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, StatusCode};
use axum::response::IntoResponse;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;

use crate::Api;
use crate::error::ApiError;
use crate::tls::Tls;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
/// Longer than any SDK keeps an idle connection, so that the client is always the one to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(620);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Each running command is a stream.
const MAX_STREAMS: u32 = 10_000;
/// What one stalled upload can hold, and all of a connection's uploads together.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 64 << 20;
const TLS_HANDSHAKE_RECORD: u8 = 0x16;

/// Who is at the other end of a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Client {
    pub address: IpAddr,
    pub is_tls: bool,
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
pub async fn serve(listener: TcpListener, api: Api, tls: Option<Tls>) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let connection = connection(stream, peer.ip(), api.clone(), tls.clone());
                tokio::spawn(async move {
                    if let Err(error) = connection.await {
                        tracing::debug!("the connection from {peer} ended: {error}");
                    }
                });
            }
            Err(error) => {
                // Usually a lack of descriptors, which only time mends.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn connection(stream: TcpStream, address: IpAddr, api: Api, tls: Option<Tls>) -> io::Result<()> {
    let plain = Client { address, is_tls: false };
    let Some(tls) = tls else { return speak_http(stream, false, plain, true, api).await };
    let mut first = [0];
    timeout(IDLE_TIMEOUT, stream.peek(&mut first)).await??;
    if first != [TLS_HANDSHAKE_RECORD] {
        return speak_http(stream, false, plain, tls.allow_plaintext, api).await;
    }
    let stream = timeout(HANDSHAKE_TIMEOUT, tls.acceptor().accept(stream)).await??;
    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    speak_http(stream, is_http2, Client { address, is_tls: true }, true, api).await
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    is_http2: bool,
    client: Client,
    is_welcome: bool,
    api: Api,
) -> io::Result<()> {
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let api = api.clone();
        async move {
            Ok::<_, Infallible>(match request.uri().path() {
                _ if is_welcome => api.handle(request.map(Body::new), client).await,
                "/health" => crate::routes::health_of(&api.context).into_response(),
                _ => ApiError::new(StatusCode::BAD_REQUEST, "this node needs TLS: use https://")
                    .into_response(),
            })
        }
    });
    let served = if is_http2 {
        http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(IDLE_TIMEOUT)
            .keep_alive_timeout(IDLE_TIMEOUT)
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .serve_connection(TokioIo::new(stream), service)
            .await
    } else {
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
            .await
    };
    served.map_err(io::Error::other)
}
