//! The way into one run of a sandbox's guest: HTTP to its daemon, or to any of its TCP ports.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_common::describe;
use aenv_guest_protocol::{ENVD_PORT, TUNNEL_OPEN, TUNNEL_PORT};
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::{Body, Incoming};
use hyper::header::{HOST, HeaderValue};
use hyper::{Request, Response};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::http::{self, BoxError};
use crate::idle::Visit;
use crate::lifecycle::Cause;
use crate::machine::Dialer;
use aenv_types::Secret;

/// How long a broken stream waits to hear that its VMM has died.
const ENDING_GRACE: Duration = Duration::from_secs(3);

/// Why a run of a guest ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The sandbox was paused.
    Paused,
    /// The sandbox runs on, from a snapshot.
    Rewound,
    /// The sandbox is gone.
    Gone(Cause),
}

/// Why a request got no response.
#[derive(Debug, thiserror::Error)]
pub enum GuestClientError {
    /// Nothing listens on the port.
    #[error("the port is not open")]
    PortClosed,
    /// The guest daemon did not connect to the port in time.
    #[error("the guest did not answer")]
    Unresponsive,
    /// The stream broke.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The answer was cut short, or was not HTTP.
    #[error(transparent)]
    Http(#[from] hyper::Error),
}

/// The way into a guest, until it is paused, rewound or gone.
#[derive(Clone)]
pub struct GuestClient {
    pub(crate) dialer: Dialer,
    /// Its VMM's.
    pub(crate) pid: u32,
    pub(crate) ending: watch::Receiver<Option<Ending>>,
    pub(crate) time_limit: Duration,
    /// Keeps the sandbox from counting as idle.
    pub(crate) _visit: Option<Arc<Visit>>,
}

impl GuestClient {
    pub(crate) async fn connect(&self, port: u16) -> Result<UnixStream, GuestClientError> {
        if u32::from(port) == ENVD_PORT {
            return Ok(self.dialer.connect(ENVD_PORT).await?);
        }
        let mut tunnel = self.dialer.connect(TUNNEL_PORT).await?;
        tunnel.write_u16(port).await?;
        if tunnel.read_u8().await? == TUNNEL_OPEN { Ok(tunnel) } else { Err(GuestClientError::PortClosed) }
    }

    /// Sends an HTTP/1.1 request to a port. Both bodies stream, and the response may be an upgrade.
    pub async fn send<B>(
        &self,
        port: u16,
        request: Request<B>,
    ) -> Result<Response<Incoming>, GuestClientError>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        self.send_within(port, request, |stream| std::future::ready(Ok(stream))).await
    }

    /// The same, inside what `wrap` makes of the connection, such as TLS.
    pub async fn send_within<B, S, F>(
        &self,
        port: u16,
        request: Request<B>,
        wrap: impl FnOnce(UnixStream) -> F,
    ) -> Result<Response<Incoming>, GuestClientError>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        F: Future<Output = io::Result<S>>,
    {
        let open = async { Ok::<_, GuestClientError>(wrap(self.connect(port).await?).await?) };
        let stream = timeout(self.time_limit, open).await.map_err(|_| GuestClientError::Unresponsive)??;
        Ok(http::exchange(stream, request).await?)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ending.borrow().is_some()
    }

    /// After a stream broke: whether that was because this run of the guest ended.
    pub async fn ending(mut self) -> Option<Ending> {
        timeout(ENDING_GRACE, self.ending.wait_for(Option::is_some)).await.ok()?.ok()?.clone()
    }

    /// Asks the guest daemon something with a short answer.
    pub(crate) async fn ask_daemon(
        &self,
        mut request: Request<Full<Bytes>>,
        token: Option<&Secret>,
    ) -> Result<Bytes> {
        let ask = async {
            request.headers_mut().insert(HOST, HeaderValue::from_static("localhost"));
            if let Some(token) = token {
                request.headers_mut().insert("x-access-token", token.expose().parse()?);
            }
            http::read_success(self.send(ENVD_PORT as u16, request).await?).await
        };
        let answer = timeout(self.time_limit, ask)
            .await
            .map_err(|_| Error::Unresponsive(self.time_limit.as_secs()))?;
        answer.map_err(|error| Error::Guest(describe(&*error)))
    }

    pub(crate) async fn get(&self, path: &'static str, token: Option<&Secret>) -> Result<Bytes> {
        let mut request = Request::default();
        *request.uri_mut() = hyper::Uri::from_static(path);
        self.ask_daemon(request, token).await
    }
}
