//! Keeping a catalog in step with those of the cluster's other nodes.
//!
//! The repository says what a name means. A node announces each name that it stores and each ID that it
//! withdraws, and whoever has a copy looks again. An entry that is not stored yet is never doubted.

use std::sync::Arc;
use std::time::Duration;

use aenv_common::{describe, lock};
use tokio::time::{Instant, timeout};

use super::{Catalog, Entry, SnapshotRecord};
use crate::archive::Durability;
use crate::error::Result;
use crate::templates::BASE;

/// How long a look-up that has an answer here waits for the repository's.
const PATIENCE: Duration = Duration::from_secs(2);

impl Catalog {
    /// Asks the repository about an ID or a name, if there is cause to.
    pub(super) async fn consult(&self, id_or_stem: &str, is_known: bool) -> Result<()> {
        if !is_known {
            return self.take_up(id_or_stem).await;
        }
        if self.archive.member().is_some() && id_or_stem != BASE && self.get(id_or_stem).is_none() {
            let check = lock(&self.checked).entry(id_or_stem.to_owned()).or_default().clone();
            let _ = timeout(PATIENCE, check.get_or_try_init(|| self.refresh(id_or_stem))).await;
        }
        Ok(())
    }

    /// Makes what this node has under an ID or a name match the repository.
    async fn refresh(&self, id_or_stem: &str) -> Result<()> {
        let named = lock(&self.index).by_stem.get(id_or_stem).cloned();
        if named.is_some() {
            self.take_up(id_or_stem).await?;
        }
        for entry in named.into_iter().flatten().chain(self.get(id_or_stem)) {
            let id = &entry.record.id;
            if self.durability(id) != Durability::Stored {
                continue;
            }
            if let Some(SnapshotRecord { name, is_superseded, lineage, .. }) =
                self.archive.stored_copy(id).await?
            {
                let own = &entry.record;
                let is_same = (&own.name, own.is_superseded, &own.lineage.ancestors)
                    == (&name, is_superseded, &lineage.ancestors);
                if !is_same && self.durability(id) == Durability::Stored {
                    let copy = move |own: &mut SnapshotRecord| {
                        own.name = own.name.take().and(name);
                        own.is_superseded |= is_superseded;
                        own.lineage.ancestors = lineage.ancestors;
                    };
                    self.edit(id, false, copy).await?;
                }
            } else {
                self.archive.forget(id).await?;
                lock(&self.index).remove(&entry.record);
                for size in self.resized(id) {
                    self.remove(size).await?;
                }
            }
        }
        Ok(())
    }

    /// Takes note that an ID or a name may have changed, or with `None` that any may. Gives those that this
    /// node has, which must then be [looked at again](Self::look_again).
    pub(crate) fn doubt(&self, id_or_stem: Option<String>) -> Vec<String> {
        let (index, mut checked) = (lock(&self.index), lock(&self.checked));
        let Some(subject) = id_or_stem else {
            checked.clear();
            let nameless = index.by_id.values().filter(|entry| entry.record.name.is_none());
            return index.by_stem.keys().chain(nameless.map(|entry| &entry.record.id)).cloned().collect();
        };
        let name = index.by_id.get(&subject).and_then(|entry| entry.record.name.as_ref());
        checked.remove(name.map_or(&subject, |name| &name.stem));
        let is_here = index.by_id.contains_key(&subject) || index.by_stem.contains_key(&subject);
        is_here.then_some(subject).into_iter().collect()
    }

    pub(crate) async fn look_again(&self, id_or_stem: &str) -> Result<()> {
        if id_or_stem == BASE { Ok(()) } else { self.refresh(id_or_stem).await }
    }

    /// In a cluster, waits until the other nodes can know that these entries were added or removed. If that
    /// takes too long they learn it later.
    pub(crate) async fn spread(&self, entries: &[Arc<Entry>]) {
        let began = Instant::now();
        for entry in entries.iter().filter(|_| self.archive.member().is_some()) {
            if let Err(error) = self.archive.catch_up(&entry.record.id, began).await {
                tracing::warn!("other nodes do not know of {} yet: {}", entry.record.id, describe(&error));
            }
        }
    }

    /// Takes up the entries that none of these nodes stored, so that they are listed.
    pub(crate) async fn inherit(&self, members: Vec<String>) -> Result<()> {
        for id in self.archive.stored_by_none_of(members).await? {
            self.take_up(&id).await?;
        }
        Ok(())
    }
}
