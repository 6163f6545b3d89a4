//! The process inside the emulated node that answers the supervisor. When it ends, the node powers off.

use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use rustix::time::{ClockId, Timespec};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::link::{self, Service};
use super::serial::SerialPort;
use super::shell;
use crate::error::{Context, Result};

/// Serves the supervisor's streams until it hangs up.
pub async fn serve() -> Result<()> {
    let port = SerialPort::open().await.context("open the serial port")?;
    serve_on(port).await
}

async fn serve_on(port: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    let mut connection = link::accept(port).await.context("greet the supervisor")?;
    while let Some(Ok((request, respond))) = connection.accept().await {
        tokio::spawn(answer(request, respond));
    }
    Ok(())
}

/// A stream that is dropped unanswered is reset, which closes its client.
async fn answer(request: http::Request<RecvStream>, mut respond: SendResponse<Bytes>) -> Option<()> {
    let service = Service::from_path(request.uri().path())?;
    let incoming = async { Some(request.into_body()) };
    let mut accept = |is_complete| respond.send_response(http::Response::new(()), is_complete).ok();
    match service {
        Service::Tcp(port) => {
            let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.ok()?;
            server.set_nodelay(true).ok()?;
            link::relay(server, accept(false)?, incoming).await;
        }
        Service::Shell => {
            let (near, far) = tokio::io::duplex(128 << 10);
            tokio::join!(link::relay(near, accept(false)?, incoming), shell::serve(far));
        }
        Service::Clock(nanoseconds) => {
            catch_up(Duration::from_nanos(nanoseconds));
            accept(true)?;
        }
    }
    Some(())
}

/// The message may have been under way for long, so an earlier time than ours means nothing.
fn catch_up(host_time: Duration) {
    if UNIX_EPOCH + host_time > SystemTime::now()
        && let Ok(time) = Timespec::try_from(host_time)
        && let Err(error) = rustix::time::clock_settime(ClockId::Realtime, time)
    {
        eprintln!("cannot set the clock: {error}");
    }
}
