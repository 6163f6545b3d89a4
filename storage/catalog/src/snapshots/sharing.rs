//! Keeping the snapshots in step with those of the cluster's other nodes.
//!
//! The repository says what a name means. A node announces each name that it stores and each ID that it
//! withdraws, and whoever has a copy looks again. An entry that is not stored yet stays as it is.

use std::sync::Arc;
use std::time::Duration;

use aenv_common::{describe, lock};
use tokio::time::{Instant, timeout};

use super::Snapshots;
use crate::error::Result;
use crate::snapshot_record::{BASE, Entry, SnapshotRecord};

/// How long a look-up that has an answer here waits for the repository's.
const TIMEOUT: Duration = Duration::from_secs(2);

impl Snapshots {
    /// Asks the repository about an ID or a name, if there is cause to.
    pub(super) async fn consult(&self, id_or_stem: &str, is_known: bool) -> Result<()> {
        if !is_known {
            return self.fetch(id_or_stem).await;
        }
        if self.table.is_clustered() && id_or_stem != BASE && self.get(id_or_stem).is_none() {
            let check = lock(&self.checked).entry(id_or_stem.to_owned()).or_default().clone();
            let _ = timeout(TIMEOUT, check.get_or_try_init(|| self.refresh(id_or_stem))).await;
        }
        Ok(())
    }

    /// Makes what this node has under an ID or a name match the repository.
    pub async fn refresh(&self, id_or_stem: &str) -> Result<()> {
        if id_or_stem == BASE {
            return Ok(());
        }
        let named = Vec::from_iter(lock(&self.index).by_stem.get(id_or_stem).cloned());
        if !named.is_empty() {
            self.fetch(id_or_stem).await?;
        }
        for entry in named.into_iter().chain(self.get(id_or_stem)) {
            let id = &entry.record.id;
            if self.table.is_pending(id) {
                continue;
            }
            if let Some(SnapshotRecord { name, is_superseded, lineage, .. }) =
                self.table.stored_copy(id, 0).await?
            {
                let own = &entry.record;
                let is_same = (&own.name, own.is_superseded, &own.lineage.ancestors)
                    == (&name, is_superseded, &lineage.ancestors);
                if !is_same && !self.table.is_pending(id) {
                    let copy = move |own: &mut SnapshotRecord| {
                        own.name = own.name.take().and(name);
                        own.is_superseded |= is_superseded;
                        own.lineage.ancestors = lineage.ancestors;
                    };
                    self.edit(id, false, copy).await?;
                }
            } else {
                self.table.forget(id).await?;
                self.unindex(id);
                self.remove(self.resized(id)).await?;
            }
        }
        Ok(())
    }

    /// Takes note that an ID or a name may have changed, or with `None` that any may. Gives those that this
    /// node has, which must then be [refreshed](Self::refresh).
    pub fn invalidate(&self, id_or_stem: Option<String>) -> Vec<String> {
        let (index, mut checked) = (lock(&self.index), lock(&self.checked));
        let Some(subject) = id_or_stem else {
            checked.clear();
            let nameless = index.by_id.values().filter(|entry| entry.record.name.is_none());
            return index.by_stem.keys().chain(nameless.map(|entry| &entry.record.id)).cloned().collect();
        };
        let name = index.by_id.get(&subject).and_then(|entry| entry.record.name.as_ref());
        checked.remove(name.map_or(&subject, |name| &name.stem));
        let is_here = index.by_id.contains_key(&subject) || index.by_stem.contains(&subject);
        is_here.then_some(subject).into_iter().collect()
    }

    /// In a cluster, waits until the other nodes can know that these entries were added or removed. If that
    /// takes too long they learn it later.
    pub async fn publish(&self, entries: &[Arc<Entry>]) {
        let began = Instant::now();
        for entry in entries.iter().filter(|_| self.table.is_clustered()) {
            if let Err(error) = self.table.catch_up(&entry.record.id, began).await {
                tracing::warn!("other nodes do not know of {} yet: {}", entry.record.id, describe(&error));
            }
        }
    }

    /// Fetches the entries that none of these nodes stored, so that they are listed.
    pub async fn fetch_orphans(&self, members: Vec<String>) -> Result<()> {
        for id in self.table.stored_by_none_of(members).await? {
            self.fetch(&id).await?;
        }
        Ok(())
    }
}
