//! Deleting templates and snapshots, and taking their names away.
//!
//! What descends from a deleted entry stays whole, and stays in the tree: a record that would be left without
//! any ancestor that exists is first given the nearest that do.

use std::sync::Arc;

use crate::catalog::{Entry, Kind, SnapshotRecord};
use crate::driver::Operation;
use crate::error::{Error, Result};
use crate::lineage::{ANCESTORS_KEPT, Lineage};
use crate::name::Name;
use crate::node::{Node, Services};
use crate::to_the_end;

impl Node {
    /// Deletes the snapshot with this ID, or all that were given this name. Their descendants stay whole.
    pub async fn delete_snapshot(&self, reference: &str) -> Result<()> {
        let pattern = Name::parse(reference).map_err(|_| Error::NoSnapshot(reference.to_owned()))?;
        let entries = self.0.catalog.find_matching(&pattern).await?;
        if entries.is_empty() {
            return Err(Error::NoSnapshot(reference.to_owned()));
        }
        self.remove_entries(entries).await
    }

    /// Removes entries. What descends from them stays whole.
    pub async fn remove_entries(&self, entries: Vec<Arc<Entry>>) -> Result<()> {
        if entries.iter().any(|entry| matches!(entry.record.kind, Kind::Base { .. })) {
            return Err(Error::Conflict("the node's own template cannot be deleted".into()));
        }
        let services = self.0.clone();
        to_the_end(async move {
            services.catalog.retire_names(&entries).await?;
            for entry in &entries {
                services.reparent_children_of(&entry.record.id).await?;
                services.catalog.remove(entry.clone()).await?;
            }
            services.catalog.spread(&entries).await;
            Ok(())
        })
        .await
    }

    /// Takes these entries' names away. A snapshot stays under its ID. A template's tag is an entry of its own
    /// beside the build's, and is removed.
    pub async fn unname(&self, entries: Vec<Arc<Entry>>) -> Result<()> {
        let (snapshots, tags): (Vec<_>, _) =
            entries.into_iter().partition(|entry| matches!(entry.record.kind, Kind::Snapshot { .. }));
        self.remove_entries(tags).await?;
        let services = self.0.clone();
        to_the_end(async move {
            services.catalog.retire_names(&snapshots).await?;
            for entry in &snapshots {
                services.catalog.edit(&entry.record.id, true, |record| record.name = None).await?;
            }
            services.catalog.spread(&snapshots).await;
            Ok(())
        })
        .await
    }
}

impl Services {
    /// A cached size does not count, since it can go at any time.
    fn lasting(&self, id: &str) -> Option<Arc<Entry>> {
        self.catalog.get(id).filter(|entry| !matches!(entry.record.kind, Kind::Resized { .. }))
    }

    async fn reparent_children_of(&self, doomed: &str) -> Result<()> {
        // A shorter list reaches up to the root.
        let is_cut = |lineage: &Lineage| {
            lineage.ancestors.len() == ANCESTORS_KEPT
                && lineage.ancestors.iter().all(|id| id == doomed || self.lasting(id).is_none())
                && lineage.ancestors.iter().any(|id| id == doomed)
        };
        let parent =
            |entry: &Arc<Entry>| entry.record.lineage.ancestors.iter().find_map(|id| self.lasting(id));
        let line = std::iter::successors(self.catalog.get(doomed), parent).take(ANCESTORS_KEPT);
        let line = Vec::from_iter(line.map(|entry| entry.record.id.clone()));
        if line.len() < 2 {
            return Ok(());
        }
        for sandbox in self.registry.all().iter().filter(|sandbox| is_cut(&sandbox.record().lineage)) {
            match sandbox.run(Operation::Reparent(line.clone())).await {
                Ok(_) | Err(Error::NoSandbox { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        for entry in self.catalog.entries().iter().filter(|entry| is_cut(&entry.record.lineage)) {
            let line = line.clone();
            self.catalog
                .edit(&entry.record.id, true, |record: &mut SnapshotRecord| record.lineage.ancestors = line)
                .await?;
        }
        Ok(())
    }
}
