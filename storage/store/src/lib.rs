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
mod config;
mod difference;
mod error;
#[cfg(test)]
mod fuzz;
mod layer;
mod layer_id;
mod manifest;
mod memory;
mod pins;
mod recover;
mod store;
mod upper_chain;
mod upstream;

pub use aenv_cache::{CacheConfig, Remote};
pub use config::{MemoryBacking, StoreConfig};
pub use difference::differing_ranges;
pub use error::Error;
pub use layer::{Layer, LayerNote, PendingLayer, Stack, WeakLayer, stack_size};
pub use layer_id::LayerId;
pub use manifest::{Scope, Snapshot, WorkingSet};
pub use memory::{Mapping, MemoryMap, MemoryPatch};
pub use pins::Pins;
pub use store::Store;
pub use upper_chain::UpperChain;
pub use upstream::RemoteConfig;

/// The result of the store's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;
