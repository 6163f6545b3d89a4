//! A record's *heir*: the entry with its ID in another archive, which keeps its state once it is removed.
//!
//! Of the two, the one with the later revision counts. The other goes only when that one is as safe as it was,
//! on the disk and in the repository, so there is no moment without either.

use aenv_common::describe;
use aenv_store::Snapshot;
use serde::Serialize;

use super::{Archive, Durability, Filing, Head, Inner, PAUSED, SNAPSHOTS};
use crate::error::Result;

impl Archive {
    pub fn leave_to(&self, heir: Archive) {
        let _ = self.0.heir.set(heir);
    }

    /// Gives a record that is about to be removed its heir, on the disk.
    pub async fn add_heir(
        &self,
        id: &str,
        record: impl Serialize + Send + 'static,
        snapshot: Snapshot,
    ) -> Result<()> {
        let Some(heir) = self.0.heir.get() else { return Ok(()) };
        let was_stored = self.0.receipts.contains(id) || heir.0.is_for_repository(id);
        heir.add_as(id, record, snapshot, if was_stored { Filing::Stored } else { Filing::LocalOnly })
            .await?;
        if heir.is_unsynced(id) { heir.sync(id).await } else { Ok(()) }
    }
}

impl Inner {
    /// The archive that must have stored this ID before the record is withdrawn.
    pub(super) fn awaited_heir(&self, id: &str) -> Option<Archive> {
        self.heir.get().filter(|_| self.head(id).is_none() && self.receipts.contains(id)).cloned()
    }

    /// Removes the heir of an earlier record, now that `head` has become this safe.
    pub(super) fn retire_heir(&self, id: &str, head: &Head, reached: Durability) {
        let Some(Archive(heir)) = self.heir.get().filter(|heir| heir.contains(id)) else { return };
        let retired = heir.in_turn(id, || {
            let is_replaced = heir.head(id).is_some_and(|own| own.revision < head.revision)
                && (reached == Durability::Stored || !heir.is_for_repository(id));
            if is_replaced { heir.remove(id) } else { Ok(()) }
        });
        if let Err(error) = retired {
            tracing::warn!("an earlier state of {id} stays: {}", describe(&error));
        }
    }

    /// Whether the repository knows that its record of this revision has been resumed.
    pub(super) fn has_stored_heir(&self, id: &str, revision: u64) -> Result<bool> {
        let Some(repository) = self.store.repository()?.filter(|_| self.kind == PAUSED) else {
            return Ok(false);
        };
        Ok(repository.manifest(SNAPSHOTS, id)?.is_some_and(|heir| heir.revision > revision))
    }
}
