//! What a node says to its storage process: on each connection, one JSON request and its reply.
//!
//! Requests may be repeated, since the process may die before it answers.

use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A device's random name. The kernel keeps it with the device; its numbers are reused, and shared with
/// every other user of ublk on the host.
pub type Token = u64;

/// What a device shows. Each file, or the stub beside it, must stay for as long as the device does.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// The bare LSMT of one layer, whatever its wrapping.
    Layer(PathBuf),
    /// The disk that these layers make, lowest first.
    Stack(Vec<PathBuf>),
}

/// A device to be served.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    /// What it shows.
    pub content: Content,
    /// How many zero bytes come before and after the content. udev looks for volumes to assemble near
    /// both ends of every new device, and must not find what a guest put there.
    pub margin: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Attach(Token, Spec),
    Detach(Token),
    CachedMebibytes,
    /// Exit, and leave the devices to a successor. That may be of any later release.
    Yield,
    /// Begin to fetch these ranges of a layer's bare LSMT.
    Prefetch(PathBuf, Vec<Range<u64>>),
}

/// The number of the device, if there is one now, or the amount that was asked for.
pub type Reply = Result<Option<u32>, String>;
