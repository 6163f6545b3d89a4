//! Carries connections to TCP ports in the guest, also those bound to its loopback: the host's, and those of
//! clients that upgrade a request for `/tcp`.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::rc::Rc;

use aenv_guest_protocol::{TUNNEL_OPEN, TUNNEL_REFUSED, network};
use hyper::StatusCode;
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use crate::Daemon;
use crate::error::{Code, Result};
use crate::http::{self, Query, Request, Response};

const BUFFER_BYTES: usize = 32 << 10;

async fn dial(daemon: &Daemon, port: u16) -> Option<TcpStream> {
    let has_network = daemon.machine.as_ref().is_some_and(|machine| machine.has_network);
    let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
    for address in loopback.into_iter().chain(has_network.then_some(network::GUEST.into())) {
        if let Ok(service) = TcpStream::connect((address, port)).await {
            return Some(service);
        }
    }
    None
}

async fn relay(mut client: impl AsyncRead + AsyncWrite + Unpin, mut service: TcpStream) -> io::Result<()> {
    service.set_nodelay(true)?;
    tokio::io::copy_bidirectional_with_sizes(&mut client, &mut service, BUFFER_BYTES, BUFFER_BYTES)
        .await
        .map(drop)
}

pub async fn serve(daemon: Rc<Daemon>, mut host: UnixStream) -> io::Result<()> {
    let port = host.read_u16().await?;
    daemon.note_activity();
    let Some(service) = dial(&daemon, port).await else { return host.write_u8(TUNNEL_REFUSED).await };
    host.write_u8(TUNNEL_OPEN).await?;
    relay(host, service).await
}

pub async fn upgrade(daemon: &Daemon, request: &mut Request, query: &Query) -> Result<Response> {
    let port = query
        .get("port")
        .and_then(|port| port.parse().ok())
        .filter(|_| http::header(request, "upgrade") == Some("tcp"));
    let port =
        port.ok_or_else(|| Code::InvalidArgument.because("/tcp needs a port, and the header Upgrade: tcp"))?;
    let closed = || Code::NotFound.because(format_args!("nothing listens on port {port}"));
    let (service, client) = (dial(daemon, port).await.ok_or_else(closed)?, hyper::upgrade::on(request));
    tokio::task::spawn_local(async move {
        relay(TokioIo::new(client.await.map_err(io::Error::other)?), service).await
    });
    let mut response = http::no_content();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    let headers = [(CONNECTION, "upgrade"), (UPGRADE, "tcp")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    Ok(response)
}
