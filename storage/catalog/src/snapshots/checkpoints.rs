//! Listing, promoting and pruning checkpoints.
//!
//! A promotion writes a snapshot's record under the checkpoint's ID, and then removes the checkpoint's. Wherever
//! both exist, the snapshot counts.

use std::sync::Arc;

use aenv_common::lock;
use aenv_types::{Name, now};

use super::Snapshots;
use super::index::Index;
use crate::error::Result;
use crate::lineage::Lineage;
use crate::snapshot_record::{Entry, Kind, SnapshotRecord};

impl Snapshots {
    /// A sandbox's checkpoints by their steps, with those that have been promoted.
    pub fn checkpoints_of(&self, sandbox_id: &str) -> Vec<Arc<Entry>> {
        lock(&self.index).retention.steps(sandbox_id).cloned().collect()
    }

    /// The highest step among them, or 0.
    pub fn last_step_of(&self, sandbox_id: &str) -> u64 {
        let last = lock(&self.index).retention.steps(sandbox_id).next_back().cloned();
        last.and_then(|entry| Some(entry.record.step.as_ref()?.number)).unwrap_or(0)
    }

    /// Says how many of its checkpoints a living sandbox keeps, and which entries it descends from.
    pub fn keep_checkpoints(&self, sandbox_id: &str, keep: usize, parents: &[&str]) {
        let Index { retention, by_id, .. } = &mut *lock(&self.index);
        retention.set_sandbox(sandbox_id, Some(keep), parents, by_id);
    }

    /// Says that a sandbox has ended.
    pub fn release_checkpoints(&self, sandbox_id: &str) {
        let Index { retention, by_id, .. } = &mut *lock(&self.index);
        retention.set_sandbox(sandbox_id, None, &[], by_id);
    }

    /// Removes the checkpoints that are no longer kept.
    pub async fn prune_checkpoints(&self) -> Result<()> {
        self.remove([]).await
    }

    /// Lets checkpoints be pruned from now on. Every living sandbox must have said what it keeps.
    pub async fn begin_pruning(&self) -> Result<()> {
        for id in self.checkpoints.ids().into_iter().filter(|id| self.table.contains(id)) {
            // Until the snapshot is on the disk, this may be all that there is of it.
            self.table.sync(&id).await?;
            self.checkpoints.remove(&id).await?;
        }
        lock(&self.index).retention.is_pruning = true;
        self.prune_checkpoints().await
    }

    /// Makes a checkpoint a snapshot with the same ID. As for [`Self::add`], a name must then supersede its namesakes.
    pub async fn promote(&self, entry: &Entry, name: Option<Name>) -> Result<Arc<Entry>> {
        let sandbox_id = entry.record.kind.sandbox_id().cloned().unwrap_or_default();
        // A name means the newest entry that has it.
        let record = SnapshotRecord {
            kind: Kind::Snapshot { sandbox_id },
            name,
            created_at: now(),
            ..entry.record.clone()
        };
        let promoted = self.add(record, self.snapshot(entry).await?).await?;
        self.checkpoints.remove(&entry.record.id).await?;
        Ok(promoted)
    }

    pub(super) async fn remove_checkpoint(&self, id: &str) -> Result<()> {
        lock(&self.index).remove_checkpoint(id);
        lock(&self.mapped).retain(|(other, _)| other != id);
        self.checkpoints.remove(id).await
    }

    /// The nearest ancestor that exists.
    pub fn parent(&self, lineage: &Lineage) -> Option<Arc<Entry>> {
        lineage.checkpoint.iter().chain(&lineage.ancestors).find_map(|id| self.get(id))
    }

    /// Whether `lineage` descends from the entry with this ID.
    pub fn descends_from(&self, lineage: &Lineage, id: &str) -> bool {
        let mut line =
            std::iter::successors(self.parent(lineage), |entry| self.parent(&entry.record.lineage));
        line.any(|entry| entry.record.id == id)
    }
}
