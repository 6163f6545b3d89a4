//! Making the repository match one record, and fetching records from it.
//!
//! A record says on the disk which version is being sent, before that upload begins. A removed record that says so
//! stays as a tombstone, until the repository has dropped it, and meanwhile hides the repository's copy. So after
//! any crash the files alone say what is left to do.

use std::sync::atomic::Ordering;

use aenv_common::failpoint::reach;
use aenv_common::{in_parallel, lock};
use aenv_repo::{Manifest, is_name};
use aenv_store::Snapshot;
use serde::de::DeserializeOwned;

use super::{Durability, Inner, Table};
use crate::coordinator::Grant;
use crate::error::{Error, Result};
use crate::record_file::{Head, RecordKind, Replication, Version};
use crate::workers::on_thread;

const RECORDS_AT_ONCE: usize = 16;

impl Table {
    /// One attempt to send a record, or to remove it from the repository if it is gone.
    pub(crate) async fn replicate(self, id: String) -> Result<()> {
        on_thread(move || match self.0.locked(&id, || self.0.begin_upload(&id))? {
            Some((manifest, snapshot)) => self.0.upload(&id, manifest, &snapshot),
            None => self.0.withdraw(&id),
        })
        .await
    }

    /// The record with this ID: the node's own, or else the repository's, which becomes the node's own.
    pub async fn find<T: DeserializeOwned + Send + 'static>(&self, id: &str) -> Result<Option<T>> {
        if self.contains(id) {
            let own = |inner: &Inner, id: &str| inner.head(id).map(|_| inner.load(id)).transpose();
            return self.local(id, own).await;
        }
        self.remote(id, Inner::find).await
    }

    /// The same for each record that the repository has under `label`.
    pub(crate) async fn find_labelled<T: DeserializeOwned + Send + 'static>(
        &self,
        label: &str,
    ) -> Result<Vec<T>> {
        self.remote(label, |inner, label| {
            let Some(repository) = inner.backing.store.repository()? else { return Ok(Vec::new()) };
            let ids = repository.ids(inner.kind.folder(), Some(label))?;
            Ok(inner.for_each_id(ids, |id| inner.find(&id))?.into_iter().flatten().collect())
        })
        .await
    }

    /// The repository's copy of a record, if it has one of `since` or a later epoch.
    pub async fn stored_copy<T: DeserializeOwned + Send + 'static>(
        &self,
        id: &str,
        since: u64,
    ) -> Result<Option<T>> {
        self.remote(id, move |inner, id| {
            let Some(repository) = inner.backing.store.repository()? else { return Ok(None) };
            let manifest = repository.manifest(inner.kind.folder(), id)?.filter(|found| found.epoch >= since);
            let record = manifest.map(|manifest| serde_json::from_value(manifest.record)).transpose();
            record.map_err(Error::file(format!("records/{}/{id}", inner.kind.folder())))
        })
        .await
    }

    /// Removes a stored record that another node has removed from the repository already.
    pub(crate) async fn forget(&self, id: &str) -> Result<()> {
        self.local(id, |inner, id| inner.discard(id, None)).await
    }

    /// The IDs of the records that this node lacks, and that none of these nodes stored.
    pub(crate) async fn stored_by_none_of(&self, nodes: Vec<String>) -> Result<Vec<String>> {
        self.remote("", move |inner, _| inner.stored_by(|node| !nodes.iter().any(|other| other == node)))
            .await
    }
}

impl Inner {
    pub(super) fn for_each_id<R: Send>(
        &self,
        ids: Vec<String>,
        work: impl Fn(String) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        in_parallel(ids, RECORDS_AT_ONCE, work)
    }

    /// Whether the repository has a record as it should.
    pub(super) fn is_current(&self, head: &Head) -> bool {
        head.is_stored && (head.version.epoch > 0 || !self.is_owned())
    }

    /// What is to be sent, if anything. The caller has the ID's lock.
    fn begin_upload(&self, id: &str) -> Result<Option<(Manifest, Snapshot)>> {
        let head = self.head(id).filter(|head| head.replication != Replication::LocalOnly);
        let Some(mut version) = head.filter(|head| !self.is_current(head)).map(|head| head.version) else {
            return Ok(None);
        };
        let mut file = self.read(id)?;
        let snapshot = self.snapshot_in(id, &file)?;
        version.epoch = self.release(id, version.epoch)?;
        // A node that has left its cluster must still be able to replace what it stored there.
        let earlier = self.sent(id).filter(|sent| *sent != Version::UNKNOWN).unwrap_or_default();
        let sent = Version { epoch: version.epoch.max(earlier.epoch), ..version };
        let label = if let Replication::Labelled(label) = &file.head.replication {
            Some(label.clone())
        } else {
            None
        };
        let (Version { epoch, revision }, record) = (sent, self.parse(id, &file.record)?);
        if (file.head.version, file.head.sent) != (version, Some(sent)) {
            (file.head.version, file.head.sent, file.head.is_stored) = (version, Some(sent), false);
            self.rewrite(id, file)?;
        }
        self.remove_tombstone(id)?;
        reach("upload.begun");
        Ok(Some((Manifest { epoch, revision, label, record, ..Manifest::default() }, snapshot)))
    }

    fn upload(&self, id: &str, manifest: Manifest, snapshot: &Snapshot) -> Result<()> {
        let (sent, label) =
            (Version { epoch: manifest.epoch, revision: manifest.revision }, manifest.label.clone());
        let is_deleted = self.is_deleted_elsewhere(id, sent)?;
        if !is_deleted {
            self.backing.store.publish(self.kind.folder(), id, manifest, snapshot)?;
            label.map_or(Ok(()), |label| self.announce(&label))?;
        }
        // What is called stored must also come back after a power cut.
        self.sync(id)?;
        self.locked(id, || match self.head(id) {
            Some(head) if head.sent == Some(sent) && head.version.revision == sent.revision => {
                self.change_head(id, |head| head.is_stored = true)
            }
            _ => Ok(()),
        })?;
        self.retire_recovery(id, &Head { version: sent, ..Head::default() }, Durability::Stored);
        self.backing.store.evict_if_due();
        // This node hears that too, and then drops its copy.
        if is_deleted { self.announce(id) } else { Ok(()) }
    }

    /// Any node of a cluster may edit or delete a snapshot. An edit must not bring it back, and one that has been
    /// overtaken by another node's goes again with a later revision.
    fn is_deleted_elsewhere(&self, id: &str, sent: Version) -> Result<bool> {
        let is_shared_edit =
            self.backing.coordinator.is_some() && self.head(id).is_some_and(|head| head.is_edit);
        let Some(repository) = self.backing.store.repository()?.filter(|_| is_shared_edit) else {
            return Ok(false);
        };
        let Some(stored) = repository.manifest(self.kind.folder(), id)? else { return Ok(true) };
        if stored.revision <= sent.revision {
            return Ok(false);
        }
        self.backing.last_revision.fetch_max(stored.revision, Ordering::SeqCst);
        self.locked(id, || {
            self.change_head(id, |head| head.version.revision = self.backing.next_revision())
        })?;
        Err(Error::NotStored("another node has changed it meanwhile".into()))
    }

    fn withdraw(&self, id: &str) -> Result<()> {
        let unwanted = || self.sent(id).filter(|_| !self.is_replicated(id) && !self.has_unreadable(id));
        let Some(sent) = self.locked(id, unwanted) else { return Ok(()) };
        if self.prerequisite(id).is_some() {
            return Err(Error::NotStored("its recovery snapshot must go first".into()));
        }
        // Or a power cut could bring back a record that passes for stored.
        self.sync_dir()?;
        reach("withdraw.begun");
        if !self.is_needed(id, sent.epoch)?
            && let Some(repository) = self.backing.store.repository()?
        {
            repository.withdraw(self.kind.folder(), id, (sent.epoch, sent.revision))?;
            self.announce(id)?;
        }
        // The record may have been added again meanwhile, or come back from another node.
        self.locked(id, || {
            if lock(&self.tombstones).get(id) == Some(&sent) {
                self.remove_tombstone(id)?;
            }
            if unwanted() == Some(sent) { self.change_head(id, |head| head.sent = None) } else { Ok(()) }
        })
    }

    fn announce(&self, id_or_name: &str) -> Result<()> {
        let coordinator = self.backing.coordinator.as_ref().filter(|_| self.kind == RecordKind::Snapshot);
        coordinator.map_or(Ok(()), |coordinator| coordinator.announce(id_or_name))
    }

    pub(super) fn find<T: DeserializeOwned>(&self, id: &str) -> Result<Option<T>> {
        if !is_name(id) {
            return Ok(None);
        }
        self.locked(id, || {
            let (is_here, is_removed) =
                (lock(&self.rows).contains_key(id), lock(&self.tombstones).contains_key(id));
            (is_here || !is_removed && self.fetch(id, None)?).then(|| self.load(id)).transpose()
        })
    }

    /// Makes the repository's record this node's own, and says whether there was one. With a grant, only a copy
    /// that holds the present state will do. The caller has the ID's lock.
    pub(super) fn fetch(&self, id: &str, grant: Option<Grant>) -> Result<bool> {
        let Some((manifest, snapshot)) = self.backing.store.fetch(self.kind.folder(), id)? else {
            return Ok(false);
        };
        let is_current = match grant {
            Some(grant) => manifest.epoch >= grant.since,
            None => !self.was_resumed(id, manifest.revision)?,
        };
        if !is_current {
            return Ok(false);
        }
        let version =
            Version { epoch: grant.map_or(manifest.epoch, |grant| grant.epoch), revision: manifest.revision };
        self.backing.last_revision.fetch_max(version.revision, Ordering::SeqCst);
        let replication = manifest.label.map_or(Replication::Stored, Replication::Labelled);
        let head = Head { version, replication, sent: Some(version), is_stored: true, is_edit: false };
        if !self.is_current(&head) {
            self.queue_upload(id, &head);
        }
        self.write_new(id, head, self.encode(id, &manifest.record)?, &snapshot)?;
        self.remove_tombstone(id).map(|()| true)
    }

    /// The IDs of the records that this node lacks, and that a node with a wanted name stored.
    pub(super) fn stored_by(&self, is_wanted: impl Fn(&str) -> bool + Sync) -> Result<Vec<String>> {
        let Some(repository) = self.backing.store.repository()? else { return Ok(Vec::new()) };
        let mut ids = repository.ids(self.kind.folder(), None)?;
        ids.retain(|id| !lock(&self.rows).contains_key(id));
        let examine = |id: String| match repository.manifest(self.kind.folder(), &id) {
            Err(error @ aenv_repo::Error::Unreadable { .. }) => {
                tracing::error!("{error}");
                Ok(None)
            }
            manifest => Ok(manifest?.is_some_and(|found| is_wanted(&found.node)).then_some(id)),
        };
        Ok(self.for_each_id(ids, examine)?.into_iter().flatten().collect())
    }
}
