//! What gateways and nodes say to each other, beside the API itself.
//!
//! A fleet is upgraded one by one, so fields are never removed or renamed, and a new one has a default.

use std::net::IpAddr;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use serde::{Deserialize, Serialize};

use crate::{Cpu, Tag};

/// The header of a [`Relay`]. A node believes it only on a gateway's connection.
pub const RELAY: &str = "x-aenv-relay";
/// The header of a [`Hint`]. A node lets no guest send it.
pub const HINT: &str = "x-aenv-hint";

/// What a gateway tells a node about a request.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Relay {
    /// Who sent it. Without one it is the gateway's own, and may use the routes under `/cluster`.
    pub client: Option<IpAddr>,
    /// Whether it came over TLS.
    pub is_tls: bool,
    /// Whether it had a live API key, which the gateway has removed.
    pub is_admitted: bool,
    /// The domain under which clients reach sandboxes.
    pub domain: Option<String>,
    /// Whether its sandbox is released, so that a node which lacks it should look for it.
    #[serde(rename = "is_on_offer")]
    pub is_released: bool,
    /// How many children of a fork other nodes have room for.
    pub spill: usize,
}

/// What a node tells a gateway about an answer. After all but the last, nothing has happened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hint {
    /// The node has no room, or starts nothing any more.
    Full,
    /// The node cannot run a guest that needs this.
    Unfit(Cpu),
    /// Another node owns it.
    Moved,
    /// These children of a fork found no room, and wait to be moved.
    Parked(Vec<String>),
}

/// The answer to `GET /cluster/status`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// Whether the node takes nothing new.
    pub is_draining: bool,
    /// Its guests that run or are starting.
    pub guests: u64,
    /// How many more it would admit.
    pub room: u64,
    /// Its host's memory.
    pub memory_bytes: u64,
    /// What is left of that.
    pub available_bytes: u64,
    /// Its host's processors.
    pub processors: u64,
    /// How busy they are.
    pub cpu_percent: u64,
    /// What it offers guests.
    pub cpu: Cpu,
    /// The [`hash`] of each template, snapshot or image that it has started from lately.
    pub cached: Vec<u64>,
    /// The key of a create's `metadata` whose value it takes for an image's name.
    pub image_metadata_key: Option<String>,
}

/// The body of `POST /cluster/{sandboxes,volumes}/{id}/hand-over`.
#[derive(Debug, Serialize, Deserialize)]
pub struct HandOver {
    /// The new owner.
    pub node: Tag,
    /// What it offers guests.
    pub cpu: Cpu,
}

/// A hash that every release on every host agrees on: FNV-1a, mixed as in SplitMix64.
pub fn hash(text: &str) -> u64 {
    let step =
        |hash: u64, byte: u8| (hash ^ u64::from(byte.to_ascii_lowercase())).wrapping_mul(0x100_0000_01B3);
    mix(text.trim().bytes().fold(0xCBF2_9CE4_8422_2325, step))
}

/// Spreads every bit of a number over all the others.
pub fn mix(bits: u64) -> u64 {
    let bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ bits >> 31
}

/// Makes connections that notice when the other end has been cut off.
pub fn connector() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(Duration::from_secs(3)));
    connector.set_keepalive(Some(Duration::from_secs(10)));
    connector.set_keepalive_interval(Some(Duration::from_secs(5)));
    connector.set_keepalive_retries(Some(4));
    connector
}
