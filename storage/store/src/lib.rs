//! This node's layers and snapshots.
//!
//! A layer is *pending* while it is written ([`PendingLayer`]) and *sealed* once it is shown to be
//! immutable and valid ([`Layer`]). A [`Snapshot`] names stacks of sealed layers. A layer's file lives
//! as long as a handle or a saved snapshot names it.
//!
//! Every call blocks, and saving does not wait for the disk: what has been saved survives the
//! death of any process at once, and a power cut once it is synced. A layer that a power cut caught in
//! between is reported lost, never served. Nor is a page that fails its checksum.
//!
//! A layer is *stored* once the repository has it too. Its file may then be evicted, and it is read on demand.

mod background;
mod compact;
mod error;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod home;
mod layer;
mod lease;
mod link;
mod manifest;
mod memory;
mod pending;
mod recover;
mod store;
mod upper_chain;

pub use aenv_cache::{CacheConfig, Remote};
pub use error::Error;
pub use layer::{Layer, LayerId, Stack};
pub use link::RemoteConfig;
pub use manifest::{LayerNote, Snapshot, WorkingSet};
pub use memory::{Mapping, MemoryBacking, MemoryMap};
pub use pending::PendingLayer;
pub use store::{Store, StoreConfig};
pub use upper_chain::UpperChain;

/// The result of the store's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;
