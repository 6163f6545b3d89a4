//! Taking and deleting snapshots, and where sandboxes and snapshots stand in their tree.

use std::sync::Arc;

use aenv_catalog::{Descent, Entry, Error as CatalogError, Kind, Lineage, SnapshotRecord};
use aenv_common::to_the_end;
use aenv_store::Scope;
use aenv_types::Name;

use super::Node;
use crate::error::{Error, Result};
use crate::lifecycle::Event;
use crate::operation::Operation;
use crate::record::Record;
use crate::sandbox::Sandbox;
use crate::timings::Timings;

impl Node {
    /// Takes a snapshot of a sandbox. In a cluster, one with a name is stored first, so that all nodes know it.
    pub async fn snapshot(
        &self,
        sandbox: &Sandbox,
        name: Option<Name>,
        scope: Scope,
    ) -> Result<(Arc<Entry>, Timings)> {
        self.check_disk()?;
        let (entry, timings) = sandbox.snapshot(name, scope).await?;
        if entry.record.name.is_some() {
            self.snapshots().publish(std::slice::from_ref(&entry)).await;
        }
        Ok((entry, timings))
    }

    /// A sandbox's checkpoints by their steps, once those that are due have been taken.
    pub async fn checkpoints(&self, sandbox: &Sandbox) -> Result<Vec<Arc<Entry>>> {
        let outcome = sandbox.run(Operation::Plain(Event::ListCheckpoints)).await?;
        Ok(self.snapshots().checkpoints_of(&outcome.record.id))
    }

    /// Makes a checkpoint a snapshot with the same ID. One that has been promoted under that name stays as it is.
    pub async fn promote(&self, reference: &str, name: Option<Name>) -> Result<Arc<Entry>> {
        let (node, id) = (self.clone(), self.snapshots().find(reference).await?.record.id.clone());
        to_the_end(async move {
            let (snapshots, _turn) = (node.snapshots(), node.0.promotions.of(id.clone()).lock_owned().await);
            let entry = snapshots.get(&id).ok_or_else(|| CatalogError::NoSnapshot(id.clone()))?;
            if !entry.record.kind.is_checkpoint() {
                let is_repeat = entry.record.step.is_some() && entry.record.name == name;
                return is_repeat
                    .then_some(entry)
                    .ok_or(Error::Conflict(format!("{id} is a snapshot already")));
            }
            name.iter().try_for_each(|name| snapshots.check_name(name))?;
            let promoted = [snapshots.promote(&entry, name).await?];
            snapshots.supersede_namesakes(&promoted).await?;
            if promoted[0].record.name.is_some() {
                snapshots.publish(&promoted).await;
            }
            Ok(promoted[0].clone())
        })
        .await
    }

    /// Deletes the snapshot with this ID, or all that were given this name. Their descendants stay whole.
    pub async fn delete_snapshot(&self, reference: &str) -> Result<()> {
        let missing = || CatalogError::NoSnapshot(reference.to_owned());
        let entries = self.snapshots().find_matching(&Name::parse(reference).map_err(|_| missing())?).await?;
        if entries.is_empty() { Err(missing().into()) } else { self.remove_entries(entries).await }
    }

    /// Removes entries. What descends from them stays whole, and stays in the tree.
    pub async fn remove_entries(&self, entries: Vec<Arc<Entry>>) -> Result<()> {
        if entries.iter().any(|entry| matches!(entry.record.kind, Kind::Base { .. })) {
            return Err(CatalogError::BaseTemplate.into());
        }
        let node = self.clone();
        to_the_end(async move {
            node.snapshots().retire_names(&entries).await?;
            for entry in &entries {
                node.reparent_sandboxes(&entry.record.id).await?;
                node.snapshots().remove([entry.clone()]).await?;
            }
            node.snapshots().publish(&entries).await;
            Ok(())
        })
        .await
    }

    async fn reparent_sandboxes(&self, removed: &str) -> Result<()> {
        let mut orphans = self.sandboxes();
        orphans.retain(|sandbox| {
            self.snapshots().ancestors_without(&sandbox.record().lineage, removed).is_some()
        });
        for sandbox in orphans {
            match sandbox.run(Operation::Reparent(removed.to_owned())).await {
                Ok(_) | Err(Error::NoSandbox { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Takes these entries' names away. A snapshot stays under its ID. A template's tag is an entry of its own
    /// beside the build's, and is removed.
    pub async fn unname(&self, entries: Vec<Arc<Entry>>) -> Result<()> {
        let (named, tags): (Vec<_>, _) =
            entries.into_iter().partition(|entry| matches!(entry.record.kind, Kind::Snapshot { .. }));
        self.remove_entries(tags).await?;
        let snapshots = self.snapshots().clone();
        Ok(to_the_end(async move { snapshots.unname(&named).await }).await?)
    }

    /// A sandbox's place in the tree.
    pub fn descent_of_sandbox(&self, record: &Record) -> Descent {
        self.descent(&record.lineage)
    }

    /// A snapshot's place in the tree.
    pub fn descent_of_snapshot(&self, record: &SnapshotRecord) -> Descent {
        self.descent(&record.lineage)
    }

    fn descent(&self, lineage: &Lineage) -> Descent {
        if let Some(parent) = lineage.forked_from.as_ref().and_then(|id| self.sandbox(id).ok()) {
            let parent = parent.record();
            return lineage.descent(Some((&parent.id, &parent.lineage)));
        }
        let parent = self.snapshots().parent(lineage);
        lineage.descent(parent.as_ref().map(|entry| (entry.record.id.as_str(), &entry.record.lineage)))
    }
}
