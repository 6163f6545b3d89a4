//! A paused sandbox's *recovery snapshot*: the snapshot with its ID, which keeps its state once it is resumed.
//!
//! Of the two, the one with the later revision counts. The other goes only when that one is as safe as it was,
//! on the disk and in the repository, so there is no moment without either.

use aenv_common::describe;
use aenv_store::Snapshot;
use serde::Serialize;

use super::{Durability, Inner, Table};
use crate::error::Result;
use crate::queue::Key;
use crate::record_file::{Head, RecordKind, Replication};

impl Table {
    /// Gives a record that is about to be removed its recovery snapshot, on the disk.
    pub(crate) async fn put_recovery(
        &self,
        id: &str,
        record: &impl Serialize,
        snapshot: Snapshot,
    ) -> Result<()> {
        let Some(recovery) = &self.0.recovery else { return Ok(()) };
        let was_stored = self.0.sent(id).is_some() || recovery.0.is_replicated(id);
        let replication = if was_stored { Replication::Stored } else { Replication::LocalOnly };
        recovery.put_as(id, record, snapshot, replication).await?;
        if recovery.is_unsynced(id) { recovery.sync(id).await } else { Ok(()) }
    }

    /// The task that must be over before this ID's may begin, if it has one.
    pub(crate) fn prerequisite(&self, id: &str) -> Option<Key> {
        self.0.prerequisite(id)
    }
}

impl Inner {
    /// A record leaves the repository only once its recovery snapshot is there.
    pub(super) fn prerequisite(&self, id: &str) -> Option<Key> {
        let is_leaving = self.head(id).is_none() && self.sent(id).is_some();
        let recovery = self.recovery.as_ref().filter(|recovery| is_leaving && recovery.contains(id))?;
        Some(recovery.0.key(id)).filter(|key| self.backing.queue.contains(key))
    }

    /// Removes the recovery snapshot of an earlier pause, now that `head` has become this safe.
    pub(super) fn retire_recovery(&self, id: &str, head: &Head, reached: Durability) {
        let Some(Table(recovery)) = self.recovery.as_ref().filter(|table| table.contains(id)) else { return };
        let retired = recovery.locked(id, || {
            let is_replaced =
                recovery.head(id).is_some_and(|own| own.version.revision < head.version.revision)
                    && (reached == Durability::Stored || !recovery.is_replicated(id));
            if is_replaced { recovery.remove(id) } else { Ok(()) }
        });
        if let Err(error) = retired {
            tracing::warn!("an earlier state of {id} stays: {}", describe(&error));
        }
    }

    /// Whether the repository knows that its paused sandbox of this revision has been resumed.
    pub(super) fn was_resumed(&self, id: &str, revision: u64) -> Result<bool> {
        let Some(repository) = self.backing.store.repository()?.filter(|_| self.recovery.is_some()) else {
            return Ok(false);
        };
        Ok(repository
            .manifest(RecordKind::Snapshot.folder(), id)?
            .is_some_and(|later| later.revision > revision))
    }
}
