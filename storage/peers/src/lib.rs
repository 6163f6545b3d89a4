//! Exchange of stored layers among a cluster's nodes, over iroh.
//!
//! Each stripe of a layer has one *primary* among the peers, which they all work out alike. The others ask it,
//! and it reads through its own cache, so the repository sends each stripe about once. A node only ever
//! asks one that ranks above itself, so there are no cycles even while their lists differ.
//!
//! Peers only save time. All that one sends is checked against the repository's hashes, and whatever fails
//! is read from the repository. No relay and no discovery service is configured, and only listed keys may
//! connect.

mod exchange;
mod origin;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use aenv_cache::{Origins, Remote};
use aenv_common::lock;
use serde::{Deserialize, Serialize};

use self::exchange::{Exchange, Peer};

/// Reads a range of a layer for a peer. It blocks.
pub type Source = Arc<dyn Fn(&Remote, Range<u64>) -> io::Result<Vec<u8>> + Send + Sync>;

/// Who a node is among its peers, and who they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    /// Its private Ed25519 key.
    pub secret: [u8; 32],
    /// Its UDP socket.
    pub listen: SocketAddr,
    /// The others' public keys and addresses.
    pub peers: Vec<([u8; 32], SocketAddr)>,
}

/// A node's side of the exchange. Until it has a roster, everything comes from the repository.
#[derive(Clone, Default)]
pub struct Peers(Arc<Mutex<Option<Arc<Exchange>>>>);

impl Peers {
    /// Joins the exchange, takes a new list of peers, or with `None` leaves it. Blocks.
    pub fn update(&self, roster: Option<Roster>, source: &Source) -> io::Result<()> {
        let current =
            lock(&self.0).take_if(|exchange| roster.as_ref().is_none_or(|roster| !exchange.is_for(roster)));
        drop(current);
        let Some(roster) = roster else { return Ok(()) };
        let exchange =
            self.exchange().map_or_else(|| Exchange::open(&roster, source.clone()).map(Arc::new), Ok)?;
        let mut peers = lock(&exchange.peers);
        let mut known: HashMap<_, _> = peers.drain(..).map(|peer| ((peer.key, peer.address), peer)).collect();
        let peer = |(key, address)| {
            known.remove(&(key, address)).unwrap_or_else(|| Arc::new(Peer::new(key, address)))
        };
        peers.extend(roster.peers.into_iter().map(peer));
        drop(peers);
        *lock(&self.0) = Some(exchange);
        Ok(())
    }

    fn exchange(&self) -> Option<Arc<Exchange>> {
        lock(&self.0).clone()
    }

    /// The same origins, but peers are asked first for the repository's layers. A registry's have no hash
    /// for each chunk, so a peer's word for them could not be checked.
    pub fn before(&self, origins: Origins) -> Origins {
        let peers = self.clone();
        Arc::new(move |layer| {
            let repository = origins(layer)?;
            if layer.origin.is_some() {
                return Ok(repository);
            }
            Ok(Arc::new(origin::Shared { peers: peers.clone(), layer: layer.clone(), repository }))
        })
    }

    /// The public key that goes with a [`Roster::secret`].
    pub fn public_key(secret: &[u8; 32]) -> [u8; 32] {
        *iroh::SecretKey::from_bytes(secret).public().as_bytes()
    }
}
