//! Paused sandboxes: snapshots that their sandboxes own.
//!
//! When one is resumed, its state stays as a *recovery snapshot* with the sandbox's own ID, in case the sandbox is
//! lost. That is hidden for as long as the sandbox lives. It goes when a later pause is as safe as it is, or when the
//! sandbox is ended on purpose.

use std::ops::Deref;
use std::sync::Arc;

use aenv_store::Snapshot;

use crate::error::Result;
use crate::snapshot_record::{Entry, Kind, SnapshotRecord};
use crate::snapshots::Snapshots;
use crate::table::Table;

/// The table of paused sandboxes. Their records are the caller's own type.
pub struct Paused {
    pub(crate) table: Table,
    pub(crate) snapshots: Arc<Snapshots>,
}

impl Deref for Paused {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.table
    }
}

impl Paused {
    /// Makes sure that no other node has a paused sandbox, or can get it until [`Self::allow_release`].
    pub async fn acquire(&self, id: &str) -> Result<()> {
        self.table.acquire(id).await
    }

    /// Says that a sandbox stays paused.
    pub fn allow_release(&self, id: &str) {
        self.table.allow_release(id);
    }

    /// Keeps the state of a sandbox that is about to run. Call it before its record is removed, and let it
    /// run to its end.
    pub async fn keep_for_recovery(&self, record: &SnapshotRecord, snapshot: Snapshot) -> Result<()> {
        self.table.put_recovery(&record.id, record, snapshot).await
    }

    /// Keeps a sandbox's recovery snapshot out of sight, since the sandbox lives.
    pub fn hide_recovery(&self, id: &str) {
        self.snapshots.set_hidden(id, true);
    }

    /// The sandbox has ended. If it `is_lost`, its recovery snapshot is shown from now on; if not, that is removed.
    pub async fn end_recovery(&self, id: &str, is_lost: bool) -> Result<()> {
        let table = self.snapshots.table();
        if !is_lost && table.contains(id) {
            table.remove(id).await?;
        }
        self.snapshots.set_hidden(id, false);
        if table.contains(id) { self.snapshots.find_by_id(id).await.map(drop) } else { Ok(()) }
    }

    /// The snapshot that is left of the sandbox with this ID, if that was lost after a resume.
    pub async fn recovery_snapshot(&self, id: &str) -> Option<Arc<Entry>> {
        let entry = self.snapshots.find_by_id(id).await.ok()??;
        matches!(&entry.record.kind, Kind::Snapshot { sandbox_id } if sandbox_id == id).then_some(entry)
    }
}
