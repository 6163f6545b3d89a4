//! This node's layers.
//!
//! A layer is *pending* while it is written ([`PendingLayer`]) and *sealed* once it is shown to be
//! immutable and valid ([`Layer`]). A [`Snapshot`] names stacks of sealed layers. A layer's file lives
//! as long as a handle or a record's [`Pins`] name it.
//!
//! Every call blocks, and sealing does not wait for the disk: a sealed layer survives the
//! death of any process at once, and a power cut once it is synced. A layer that a power cut caught in
//! between is reported lost, never served. Nor is a page that fails its checksum.
//!
//! A layer is *stored* once the repository has it too. Its file may then be evicted, and it is read on demand.

mod background;
mod compact;
mod error;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod layer;
mod lease;
mod manifest;
mod memory;
mod pending;
mod pins;
mod recover;
mod store;
mod store_dir;
mod upper_chain;
mod upstream;

pub use aenv_cache::{CacheConfig, Remote};
pub use error::Error;
pub use layer::{Layer, LayerId, Stack};
pub use manifest::{LayerNote, Scope, Snapshot, WorkingSet};
pub use memory::{Mapping, MemoryBacking, MemoryMap};
pub use pending::PendingLayer;
pub use pins::Pins;
pub use store::{Store, StoreConfig};
pub use upper_chain::UpperChain;
pub use upstream::RemoteConfig;

/// The result of the store's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;
