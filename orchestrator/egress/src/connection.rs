//! One connection of a guest's: finding out what it is, and then relaying it or serving it.
//!
//! Only a connection that ends in good order is closed in good order. Any other is reset, so that a guest never takes
//! a part for the whole.

mod guest;

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hyper::StatusCode;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use self::guest::Guest;
use crate::body::BoxError;
use crate::broker::{Broker, unexpected};
use crate::exchange::{MAX_STREAMS, Session, Shared};
use crate::headers::MAX_HEAD_BYTES;
use crate::line::Line;
use crate::protocol::{Answer, Call, Protocol, Service};
use crate::sniff::{Opening, read_opening};
use crate::tls;
use crate::upstream::{self, Io, Stream, WINDOW_BYTES};

const OPENING_TIMEOUT: Duration = Duration::from_secs(30);
/// After so much silence, the server may be the one that speaks first.
const SILENCE: Duration = Duration::from_millis(50);
/// After so much more, what the guest has sent may be all that it will send unanswered.
const PARTIAL_SILENCE: Duration = Duration::from_secs(1);
const RELAY_BUFFER_BYTES: usize = 32 << 10;

pub async fn run(guest: OwnedFd, line: OwnedFd, port: u16, shared: Arc<Shared>) -> Result<(), BoxError> {
    let (guest, broker) = (Guest::new(guest)?, Broker::new(Line::new(line)?));
    tokio::select! {
        biased;
        () = broker.closed() => Ok(()),
        ended = carry(guest, port, &broker, shared) => ended,
    }
}

async fn carry(mut guest: Guest, port: u16, broker: &Broker, shared: Arc<Shared>) -> Result<(), BoxError> {
    let (mut sent, mut greeting, mut early) = (Vec::new(), Vec::new(), None);
    let opening = if matches!(port, 80 | 443) {
        timeout(OPENING_TIMEOUT, read_opening(&mut guest, &mut sent)).await??
    } else if let Ok(opening) = timeout(SILENCE, read_opening(&mut guest, &mut sent)).await {
        opening?
    } else {
        match upstream::dial(broker, &shared.connectors).await {
            Ok((server, _)) => {
                first_to_speak(&mut guest, &mut sent, early.insert(server), &mut greeting).await?
            }
            // Only a name can get this connection anywhere.
            Err(failure) if failure.status == StatusCode::FORBIDDEN => {
                timeout(OPENING_TIMEOUT, read_opening(&mut guest, &mut sent)).await??
            }
            Err(failure) => return Err(failure.into()),
        }
    };
    guest.unread(sent);
    let host = opening.name.map(|name| name.as_str().to_owned());
    match broker.call(Call::Open { host, protocol: opening.protocol }, None).await?.0 {
        Answer::Relay { is_as_dialled } => {
            let mut server = match early.filter(|_| is_as_dialled) {
                Some(server) => server,
                None => upstream::dial(broker, &shared.connectors).await?.0,
            };
            relay(guest, &greeting, &mut server).await
        }
        Answer::Serve(service) => {
            drop(early);
            serve(guest, *service, port, broker, shared).await
        }
        _ => Err(unexpected().into()),
    }
}

async fn relay(mut guest: impl Io, greeting: &[u8], server: &mut Stream) -> Result<(), BoxError> {
    guest.write_all(greeting).await?;
    guest.flush().await?;
    let size = RELAY_BUFFER_BYTES;
    Ok(tokio::io::copy_bidirectional_with_sizes(&mut guest, server, size, size).await.map(drop)?)
}

/// Waits for the guest's opening, or for the server's greeting, as in SSH and SMTP.
async fn first_to_speak(
    guest: &mut impl Io,
    sent: &mut Vec<u8>,
    server: &mut Stream,
    greeting: &mut Vec<u8>,
) -> Result<Opening, BoxError> {
    loop {
        let before = sent.len();
        tokio::select! {
            biased;
            opening = read_opening(guest, sent) => return Ok(opening?),
            read = server.read_buf(greeting) => return Ok(read.map(|_| Opening::UNKNOWN)?),
            () = sleep(PARTIAL_SILENCE) => {}
        }
        if before > 0 && sent.len() == before {
            return Ok(Opening::UNKNOWN);
        }
    }
}

async fn serve(
    guest: Guest,
    mut service: Service,
    port: u16,
    broker: &Broker,
    shared: Arc<Shared>,
) -> Result<(), BoxError> {
    let Some(identity) = service.identity.take() else {
        return speak_http(Box::new(guest), Session::new(service, port, false, false, broker, shared)?).await;
    };
    let stream = timeout(OPENING_TIMEOUT, tls::acceptor(&identity)?.accept(guest)).await?;
    let has_objected = |error: &std::io::Error| error.kind() == std::io::ErrorKind::InvalidData;
    let stream =
        stream.inspect_err(|error| broker.tell(Call::Distrusted { is_certain: has_objected(error) }))?;
    let (protocol, mut stream) =
        (stream.get_ref().1.alpn_protocol().map(Vec::from), Box::new(stream) as Stream);
    // Without ALPN, only the bytes inside tell HTTPS from a database's or a mail server's TLS.
    if protocol.is_none() && port != 443 {
        let (mut sent, mut greeting, mut server) = (Vec::new(), Vec::new(), None);
        let dial = || upstream::dial_verified(broker, &shared.connectors, &service.host);
        let opening = match timeout(PARTIAL_SILENCE, read_opening(&mut stream, &mut sent)).await {
            Ok(opening) => opening?,
            Err(_) if let Ok(early) = dial().await => {
                first_to_speak(&mut stream, &mut sent, server.insert(early), &mut greeting).await?
            }
            Err(_) => timeout(OPENING_TIMEOUT, read_opening(&mut stream, &mut sent)).await??,
        };
        let (reader, writer) = tokio::io::split(stream);
        stream = Box::new(tokio::io::join(std::io::Cursor::new(sent).chain(reader), writer));
        if opening.protocol != Protocol::Http {
            let mut server = match server {
                Some(server) => server,
                None => dial().await?,
            };
            return relay(stream, &greeting, &mut server).await;
        }
    }
    let session = Session::new(service, port, true, protocol.as_deref() == Some(tls::HTTP2), broker, shared)?;
    let (began, ended) = (tokio::time::Instant::now(), speak_http(stream, session.clone()).await);
    // Node looks at a certificate only after the handshake, and then just hangs up.
    if !session.is_used.load(Ordering::Relaxed) && began.elapsed() < PARTIAL_SILENCE {
        broker.tell(Call::Distrusted { is_certain: false });
    }
    ended
}

async fn speak_http(stream: Stream, session: Arc<Session>) -> Result<(), BoxError> {
    let (stream, is_http2) = (TokioIo::new(stream), session.is_http2);
    let service = service_fn(move |request| {
        let session = session.clone();
        async move { Ok::<_, Infallible>(session.answer(request).await) }
    });
    if is_http2 {
        let mut server = http2::Builder::new(TokioExecutor::new());
        server.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD_BYTES as u32);
        server.initial_connection_window_size(WINDOW_BYTES).auto_date_header(false);
        return Ok(server.serve_connection(stream, service).await?);
    }
    let mut server = http1::Builder::new();
    server.max_buf_size(MAX_HEAD_BYTES).preserve_header_case(true).auto_date_header(false);
    Ok(server.serve_connection(stream, service).with_upgrades().await?)
}
