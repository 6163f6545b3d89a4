//! The iroh endpoint. Each stream carries one request, in JSON, and then the bytes that it asks for.

use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_cache::{CHUNK, Remote};
use aenv_common::lock;
use iroh::endpoint::{Connection, Incoming, RecvStream, SendStream, presets};
use iroh::{Endpoint, EndpointAddr, PublicKey, RelayMode, SecretKey};
use sha2::{Digest, Sha256};
use tokio::runtime::Runtime;
use tokio::time::timeout;

use crate::{Roster, Source};

/// The part of a layer that has one primary, and the most that one request asks for.
pub const STRIPE: u64 = 16 * CHUNK;
const PROTOCOL: &[u8] = b"aenv/layers/1";
const MAX_REQUEST_BYTES: usize = 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The primary may have to read from the repository first.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a peer that has failed is left out.
const SHUNNED_FOR: Duration = Duration::from_secs(30);

pub struct Peer {
    pub key: [u8; 32],
    pub address: SocketAddr,
    connection: tokio::sync::Mutex<Option<Connection>>,
    failed_at: Mutex<Option<Instant>>,
}

type List = Arc<Mutex<Vec<Arc<Peer>>>>;

pub struct Exchange {
    pub peers: List,
    endpoint: Endpoint,
    listen: SocketAddr,
    /// Absent only while this is dropped.
    runtime: Option<Runtime>,
}

impl Peer {
    pub fn new(key: [u8; 32], address: SocketAddr) -> Peer {
        Peer { key, address, connection: Default::default(), failed_at: Mutex::default() }
    }

    fn is_shunned(&self) -> bool {
        lock(&self.failed_at).is_some_and(|time| time.elapsed() < SHUNNED_FOR)
    }

    pub fn shun(&self, error: &io::Error) {
        if !self.is_shunned() {
            eprintln!("aenv-storage: doing without the peer at {} for now: {error}", self.address);
        }
        *lock(&self.failed_at) = Some(Instant::now());
    }

    async fn connection(&self, endpoint: &Endpoint) -> io::Result<Connection> {
        let mut slot = self.connection.lock().await;
        if let Some(open) = slot.as_ref().filter(|connection| connection.close_reason().is_none()) {
            return Ok(open.clone());
        }
        let address = EndpointAddr::new(PublicKey::from_bytes(&self.key).map_err(io::Error::other)?);
        let connection = endpoint.connect(address.with_ip_addr(self.address), PROTOCOL).await;
        Ok(slot.insert(connection.map_err(io::Error::other)?).clone())
    }
}

impl Exchange {
    pub fn open(roster: &Roster, source: Source) -> io::Result<Exchange> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().thread_name("peers").enable_all().build()?;
        let builder = Endpoint::builder(presets::Minimal)
            .secret_key(SecretKey::from_bytes(&roster.secret))
            .alpns(vec![PROTOCOL.into()])
            .relay_mode(RelayMode::Disabled)
            .clear_address_lookup()
            .clear_ip_transports()
            .bind_addr(roster.listen);
        let endpoint =
            runtime.block_on(builder.map_err(io::Error::other)?.bind()).map_err(io::Error::other)?;
        let (listener, peers) = (endpoint.clone(), List::default());
        let allowed = peers.clone();
        runtime.spawn(async move {
            while let Some(incoming) = listener.accept().await {
                tokio::spawn(serve(incoming, allowed.clone(), source.clone()));
            }
        });
        Ok(Exchange { peers, endpoint, listen: roster.listen, runtime: Some(runtime) })
    }

    pub fn is_for(&self, roster: &Roster) -> bool {
        (self.listen, self.endpoint.secret_key().to_bytes()) == (roster.listen, roster.secret)
    }

    /// The peer to ask for a stripe, unless that is this node.
    pub fn primary(&self, layer: &Remote, stripe: u64) -> Option<Arc<Peer>> {
        let rank = |key: &[u8; 32]| -> [u8; 32] {
            Sha256::digest([key, layer.digest.as_bytes(), &stripe.to_le_bytes()].concat()).into()
        };
        let peers = lock(&self.peers);
        let best = peers.iter().filter(|peer| !peer.is_shunned()).max_by_key(|peer| rank(&peer.key))?;
        (rank(&best.key) > rank(self.endpoint.id().as_bytes())).then(|| best.clone())
    }

    /// Blocks.
    pub fn fetch(&self, peer: &Peer, layer: &Remote, range: Range<u64>) -> io::Result<Vec<u8>> {
        let fetch = async {
            let connection = timeout(CONNECT_TIMEOUT, peer.connection(&self.endpoint)).await??;
            let (mut send, mut receive) = connection.open_bi().await?;
            send.write_all(&serde_json::to_vec(&(layer, &range))?).await?;
            send.finish()?;
            let mut bytes = vec![0; (range.end - range.start) as usize];
            receive.read_exact(&mut bytes).await.map(|()| bytes).map_err(io::Error::other)
        };
        let runtime = self.runtime.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        runtime.block_on(async { timeout(FETCH_TIMEOUT, fetch).await? })
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        // The last user may be one of the runtime's own threads, which cannot wait for the others.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

async fn serve(incoming: Incoming, peers: List, source: Source) -> Option<()> {
    let connection = incoming.await.ok()?;
    let is_listed = || lock(&peers).iter().any(|peer| peer.key == *connection.remote_id().as_bytes());
    while is_listed() {
        let streams = connection.accept_bi().await.ok().filter(|_| is_listed())?;
        tokio::spawn(answer(streams, source.clone()));
    }
    None
}

/// A stream that ends early tells the peer to look elsewhere.
async fn answer((mut send, mut receive): (SendStream, RecvStream), source: Source) -> Option<()> {
    let request = receive.read_to_end(MAX_REQUEST_BYTES).await.ok()?;
    let (layer, range): (Remote, Range<u64>) = serde_json::from_slice(&request).ok()?;
    if layer.origin.is_some() || range.end.checked_sub(range.start)? > STRIPE {
        return None;
    }
    let bytes = tokio::task::spawn_blocking(move || source(&layer, range)).await.ok()?.ok()?;
    send.write_all(&bytes).await.ok()?;
    send.finish().ok()
}
