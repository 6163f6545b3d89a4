//! All that a node has stored: templates, snapshots and checkpoints with their names and parents, paused
//! sandboxes and volumes. The catalog keeps them on the disk, and replicates them to the repository. Secrets and
//! recordings have no layers, and are in the repository alone: see [`EgressRecords`].
//!
//! These rules hold throughout:
//!
//! - One thing is one record, in one file that is replaced by a rename. The record pins its layers.
//! - A change is done once its file is written. It reaches the disk when it is synced, and the repository
//!   through one queue, which the files rebuild after a crash.
//! - Work that may wait for the repository has threads of its own, so it delays no local work.
//! - Indexes are held in memory. Only a start and a listing look at every record.

mod catalog;
mod coordinator;
mod egress;
mod error;
mod lineage;
mod migration;
mod paused;
mod queue;
mod record_dir;
mod record_file;
mod replicator;
mod snapshot_record;
mod snapshots;
mod table;
#[cfg(test)]
mod tests;
mod volume;
mod volumes;
mod workers;

pub use catalog::Catalog;
pub use coordinator::{Coordinator, Grant};
pub use egress::{
    EgressRecords, Keyring, Recording, Recordings, SecretRecord, SecretRef, Secrets, StoredExchange,
};
pub use error::{Error, Result};
pub use lineage::{Descent, Lineage};
pub use paused::Paused;
pub use record_dir::RecordDir;
pub use record_file::RecordKind;
pub use snapshot_record::{BASE, Entry, Kind, SnapshotRecord, StepRecord};
pub use snapshots::Snapshots;
pub use table::{Durability, Table};
pub use volume::{Attachment, Volume, VolumeMode, VolumeRecord, VolumeUser};
pub use volumes::{VolumeNames, Volumes};
