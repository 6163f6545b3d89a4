//! Removing entries, and keeping their descendants in the tree.
//!
//! A record names a bounded number of ancestors. One that would be left without any that exists is first given
//! the nearest that do. What descends from a removed entry keeps the layers that it uses.

use std::sync::Arc;

use aenv_common::lock;

use super::Snapshots;
use crate::error::Result;
use crate::lineage::{ANCESTORS_KEPT, Lineage};
use crate::snapshot_record::{Entry, Kind};

impl Snapshots {
    /// The ancestors that `lineage` must be given before `doomed` is removed, if it needs others.
    pub fn ancestors_without(&self, lineage: &Lineage, doomed: &str) -> Option<Vec<String>> {
        let index = lock(&self.index);
        let start = index.by_id.get(doomed).filter(|_| index.depends_on(lineage, doomed));
        let line =
            std::iter::successors(start, |entry| index.lasting_ancestors(&entry.record.lineage).next());
        let line = Vec::from_iter(line.take(ANCESTORS_KEPT).map(|entry| entry.record.id.clone()));
        (line.len() > 1).then_some(line)
    }

    /// Removes entries, their cached sizes, and the checkpoints that are no longer kept.
    pub async fn remove(&self, entries: impl IntoIterator<Item = Arc<Entry>>) -> Result<()> {
        let mut doomed = Vec::from_iter(entries);
        doomed.reverse();
        loop {
            if doomed.is_empty() {
                doomed = lock(&self.index).retention.take_surplus();
            }
            let Some(entry) = doomed.pop() else { return Ok(()) };
            let id = &entry.record.id;
            if entry.record.kind.is_checkpoint() {
                self.remove_checkpoint(id).await?;
                doomed.extend(self.resized(id));
                continue;
            }
            let descendants = Vec::from_iter(lock(&self.index).by_ancestor.get(id).cloned());
            for descendant in descendants {
                if let Some(line) = self.ancestors_without(&descendant.record.lineage, id) {
                    self.edit(&descendant.record.id, true, |record| record.lineage.ancestors = line).await?;
                }
            }
            let present = self.get(id);
            self.unindex(id);
            if let Err(error) = self.table.remove(id).await {
                present.into_iter().for_each(|entry| lock(&self.index).insert(entry));
                return Err(error);
            }
            // A look-up may have found the record meanwhile.
            if !self.table.contains(id) {
                self.unindex(id);
            }
            doomed.extend(self.resized(id));
        }
    }

    /// Removes the cached sizes of entries whose removal was cut short. This looks at every entry.
    pub async fn remove_orphans(&self) -> Result<()> {
        let mut orphans = self.entries();
        orphans.retain(
            |entry| matches!(&entry.record.kind, Kind::Resized { origin } if self.get(origin).is_none()),
        );
        self.remove(orphans).await
    }
}
