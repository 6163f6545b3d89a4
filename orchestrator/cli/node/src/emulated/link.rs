//! Many byte streams between this machine and the emulated node, over one connection.
//!
//! Each is an HTTP/2 stream, for its flow control: a client that stops reading holds up only itself.
//! Both ends are ours, so HTTP/2's defences against floods are off.

use std::future::poll_fn;
use std::io;
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::{Bytes, BytesMut};
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const CHUNK_BYTES: u32 = 64 << 10;

/// What a stream leads to inside the node.
#[derive(Clone, Copy, Debug)]
pub(super) enum Service {
    /// A port on its loopback.
    Tcp(u16),
    /// One command: see [`super::shell`].
    Shell,
    /// No stream: this is our time, in nanoseconds since the Unix epoch.
    Clock(u64),
}

impl Service {
    fn uri(self) -> String {
        match self {
            Self::Tcp(port) => format!("http://node/tcp/{port}"),
            Self::Shell => "http://node/shell/".to_owned(),
            Self::Clock(now) => format!("http://node/clock/{now}"),
        }
    }

    pub fn from_path(path: &str) -> Option<Self> {
        match path.rsplit_once('/')? {
            ("/tcp", port) => port.parse().ok().map(Self::Tcp),
            ("/shell", "") => Some(Self::Shell),
            ("/clock", now) => now.parse().ok().map(Self::Clock),
            _ => None,
        }
    }
}

/// The builders of both ends have these methods, but no trait in common.
macro_rules! configured {
    ($builder:expr) => {
        $builder
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(CHUNK_BYTES)
            .max_pending_accept_reset_streams(usize::MAX)
            .max_local_error_reset_streams(None)
            .data_frame_budget(usize::MAX / 2)
    };
}

/// The node's end.
pub(super) async fn accept<T>(port: T) -> io::Result<h2::server::Connection<T, Bytes>>
where
    T: AsyncRead + AsyncWrite + Unpin,
{
    configured!(h2::server::Builder::new()).handshake(port).await.map_err(io::Error::other)
}

/// This machine's end.
#[derive(Clone)]
pub(super) struct Tunnel(SendRequest<Bytes>);

impl Tunnel {
    /// The link, and the future that moves its bytes; dropping that closes `port`.
    pub async fn over<T>(port: T) -> io::Result<(Self, impl Future<Output = ()>)>
    where
        T: AsyncRead + AsyncWrite + Unpin,
    {
        let handshake = configured!(h2::client::Builder::new()).handshake(port);
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        Ok((Self(sender), async {
            if let Err(error) = connection.await {
                eprintln!("the link to the emulated node broke: {error}");
            }
        }))
    }

    async fn open(&self, service: Service) -> io::Result<(ResponseFuture, SendStream<Bytes>)> {
        let request = http::Request::post(service.uri()).body(()).map_err(io::Error::other)?;
        let mut sender = self.0.clone().ready().await.map_err(io::Error::other)?;
        sender.send_request(request, false).map_err(io::Error::other)
    }

    pub async fn set_clock(&self) -> io::Result<()> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let (answer, _stream) = self.open(Service::Clock(now.as_nanos() as u64)).await?;
        answer.await.map(drop).map_err(io::Error::other)
    }

    /// Joins `client` to `service` until both are done. If there is no such service, `client` is closed.
    pub async fn forward(self, service: Service, client: impl AsyncRead + AsyncWrite) {
        if let Ok((answer, outgoing)) = self.open(service).await {
            relay(client, outgoing, async { answer.await.ok().map(http::Response::into_body) }).await;
        }
    }
}

/// Copies both ways, passing on the end of each direction by itself.
pub(super) async fn relay(
    local: impl AsyncRead + AsyncWrite,
    outgoing: SendStream<Bytes>,
    incoming: impl Future<Output = Option<RecvStream>>,
) {
    let (reader, mut writer) = tokio::io::split(local);
    let receiving = async {
        if let Some(incoming) = incoming.await {
            receive(incoming, &mut writer).await;
        }
        // It fails only if the peer has gone already.
        let _ = writer.shutdown().await;
    };
    tokio::join!(send(reader, outgoing), receiving);
}

async fn send(mut reader: impl AsyncRead + Unpin, mut outgoing: SendStream<Bytes>) -> Option<()> {
    let mut buffer = BytesMut::new();
    loop {
        if buffer.capacity() < 4096 {
            buffer.reserve(CHUNK_BYTES as usize);
        }
        tokio::select! {
            read = reader.read_buf(&mut buffer) => if read.unwrap_or(0) == 0 {
                return outgoing.send_data(Bytes::new(), true).ok();
            },
            _ = poll_fn(|context| outgoing.poll_reset(context)) => return None,
        }
        while !buffer.is_empty() {
            outgoing.reserve_capacity(buffer.len());
            while outgoing.capacity() == 0 {
                poll_fn(|context| outgoing.poll_capacity(context)).await?.ok()?;
            }
            let length = outgoing.capacity().min(buffer.len());
            outgoing.send_data(buffer.split_to(length).freeze(), false).ok()?;
        }
    }
}

async fn receive(mut incoming: RecvStream, mut writer: impl AsyncWrite + Unpin) -> Option<()> {
    loop {
        let chunk = incoming.data().await?.ok()?;
        writer.write_all(&chunk).await.ok()?;
        incoming.flow_control().release_capacity(chunk.len()).ok()?;
    }
}
