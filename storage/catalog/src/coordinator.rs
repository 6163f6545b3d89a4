//! What the catalog needs from a cluster, in which a paused sandbox or a volume has one owner at a time.
//!
//! Each change of owner begins a new *epoch*. A record carries its epoch into the repository, which refuses
//! an earlier one. So a former owner cannot overwrite its successor.

use crate::error::Result;
use crate::record_file::RecordKind;

/// The cluster, as the catalog sees it. The methods block, and are never called on a runtime's threads.
pub trait Coordinator: Send + Sync {
    /// Lets other nodes take this node's record once it is stored. Gives the epoch to store it under.
    fn release(&self, kind: RecordKind, id: &str) -> Result<u64>;

    /// Undoes that for a paused sandbox of `epoch`. Fails with [`crate::Error::NotOwner`] if it is too late.
    fn acquire(&self, id: &str, epoch: u64) -> Result<()>;

    /// Whether the record's owner, whoever that is now, would start from a stored copy of `epoch`.
    fn is_needed(&self, kind: RecordKind, id: &str, epoch: u64) -> Result<bool>;

    /// Tells the other nodes that a snapshot's ID or name has changed in the repository.
    fn announce(&self, id_or_name: &str) -> Result<()>;
}

/// A node's right to a record that another node has stored.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    /// The epoch in which this node owns it.
    pub epoch: u64,
    /// The earliest epoch whose stored copy holds the record's present state.
    pub since: u64,
}
