//! The lifecycle of a node's sandboxes, and the snapshots that they start from.
//!
//! A [`Node`] creates sandboxes and finds them. One task owns each sandbox: it takes operations from
//! the [`Sandbox`] handles one at a time, asks the pure [`Lifecycle`] what each one means, and carries
//! that out. Three rules hold throughout:
//!
//! - A failed operation leaves the sandbox as it was.
//! - Any future of this crate may be dropped. An operation on a sandbox then still runs to its end,
//!   and a sandbox that its caller never learned of is destroyed.
//! - Whatever a guest sends is bounded in size and time.

mod admission;
mod adoption;
mod archive;
mod catalog;
mod cluster;
mod command;
mod control;
mod disk_reserve;
mod drive;
mod driver;
mod egress;
mod error;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod hooks;
mod host_memory;
mod http;
mod idle;
mod images;
mod journal;
mod launcher;
mod lifecycle;
mod limits;
mod lineage;
mod link;
mod metrics;
mod name;
mod node;
mod node_repository;
mod pruning;
mod record;
mod record_dir;
mod recovery;
mod registry;
mod sandbox;
mod secret;
mod startup;
mod statistics;
mod templates;
mod timings;
mod turns;
mod volume;
mod warm_sizes;
mod workshop;

#[cfg(test)]
mod fake_machine;
#[cfg(test)]
mod tests;

// The tests of this crate put a machine that fails on demand in the real one's place.
#[cfg(not(test))]
use aenv_machine as machine;
#[cfg(test)]
use fake_machine as machine;

pub use archive::Durability;
pub use catalog::{Catalog, Entry, Kind, SnapshotRecord};
pub use cluster::Membership;
pub use command::Output;
pub use drive::{Drive, VolumeRef};
pub use egress::Egress;
pub use error::{Error, Result};
pub use hooks::{ExtensionParams, Hooks};
pub use host_memory::HostMemory;
pub use journal::{Journal, Level, LogEntry};
pub use lifecycle::{Cause, Kept, Lifecycle, OnTimeout, Seconds, State};
pub use limits::{MAX_MOUNTS, check_variables};
pub use lineage::Descent;
pub use link::{Ending, Link, LinkError};
pub use metrics::Sample;
pub use name::Name;
pub use node::{Config, Counts, NewSandbox, Node};
pub use record::{GuestSetup, Ingress, Record, Size, SizeRequest, Time, now};
pub use record_dir::RecordDir;
pub use sandbox::{Connect, Outcome, Rewind, Sandbox};
pub use secret::{ID_LEN, Secret, new_id};
pub use startup::Startup;
pub use statistics::{StageHistograms, Statistics};
pub use timings::Timings;
pub use volume::{Serving, Volume, VolumeMode, VolumeRecord, Volumes};
pub use workshop::{NewTemplate, Workbench};

/// Runs file I/O off the runtime's threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work).await).await
}

/// Runs `work` to its end, even if the returned future is dropped.
pub async fn to_the_end<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    joined(tokio::spawn(work).await).await
}

async fn joined<T>(result: Result<T, tokio::task::JoinError>) -> T {
    match result.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // Only a runtime that is shutting down cancels the task, and it drops this one next.
        Err(Err(_)) => std::future::pending().await,
    }
}
