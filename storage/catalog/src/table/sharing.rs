//! A table in a cluster, where a paused sandbox or a volume has one owner.
//!
//! A record is *released* before it is first uploaded, and then has an epoch on the disk. So no other node can have
//! a record without one, and the cluster need not be asked about it.

use aenv_common::failpoint::reach;
use aenv_common::lock;
use aenv_store::Snapshot;
use serde::de::DeserializeOwned;

use super::{Inner, Table};
use crate::coordinator::{Coordinator, Grant};
use crate::error::{Error, Result};
use crate::record_file::RecordKind;

impl Inner {
    /// The cluster, if there is one and this table's records have owners in it.
    fn owners(&self) -> Option<&dyn Coordinator> {
        self.backing
            .coordinator
            .as_deref()
            .filter(|_| matches!(self.kind, RecordKind::Paused | RecordKind::Volume))
    }

    pub(super) fn is_owned(&self) -> bool {
        self.owners().is_some()
    }

    /// The epoch to upload a record under, whose own is `epoch`. The caller has the ID's lock.
    pub(super) fn release(&self, id: &str, epoch: u64) -> Result<u64> {
        let Some(coordinator) = self.owners().filter(|_| epoch == 0) else { return Ok(epoch) };
        if lock(&self.acquired).contains(id) {
            return Err(Error::NotStored("it is being resumed".into()));
        }
        coordinator.release(self.kind, id).inspect(|_| reach("upload.released"))
    }

    pub(super) fn is_needed(&self, id: &str, epoch: u64) -> Result<bool> {
        self.owners().map_or(Ok(false), |coordinator| coordinator.is_needed(self.kind, id, epoch))
    }
}

impl Table {
    pub(crate) fn is_clustered(&self) -> bool {
        self.0.backing.coordinator.is_some()
    }

    /// Whether a record has a change that the repository is not known to have, or is not for the repository.
    pub(crate) fn is_pending(&self, id: &str) -> bool {
        !self.0.head(id).is_some_and(|head| head.is_stored)
    }

    /// The epoch of a record; 0 if there is none, or it has not been released.
    pub fn epoch(&self, id: &str) -> u64 {
        self.0.head(id).map_or(0, |head| head.version.epoch)
    }

    /// Makes sure that no other node has a record, or can get it until [`Self::allow_release`].
    pub(crate) async fn acquire(&self, id: &str) -> Result<()> {
        if !self.0.is_owned() {
            return Ok(());
        }
        let acquire = |inner: &Inner, id: &str| {
            let epoch = inner.head(id).map_or(0, |head| head.version.epoch);
            if let Some(coordinator) = inner.owners().filter(|_| epoch > 0) {
                coordinator.acquire(id, epoch)?;
            }
            lock(&inner.acquired).insert(id.to_owned());
            reach("resume.acquired");
            Ok(())
        };
        if self.epoch(id) == 0 {
            return self.local(id, acquire).await;
        }
        self.remote(id, move |inner, id| inner.locked(id, || acquire(inner, id))).await
    }

    pub(crate) fn allow_release(&self, id: &str) {
        lock(&self.0.acquired).remove(id);
    }

    /// Has a record released and stored anew, which this node has acquired in vain.
    pub async fn release_again(&self, id: &str) -> Result<()> {
        self.local(id, |inner, id| {
            inner.head(id).inspect(|head| inner.queue_upload(id, head));
            inner.change_head(id, |head| (head.version.epoch, head.is_stored) = (0, false))
        })
        .await
    }

    /// The record that this node has been granted, if the node or the repository has it.
    pub async fn fetch_granted<T: DeserializeOwned + Send + 'static>(
        &self,
        id: &str,
        grant: Grant,
    ) -> Result<Option<T>> {
        self.remote(id, move |inner, id| {
            inner.locked(id, || {
                // Its former owner may be writing still.
                if let Some(repository) = inner.backing.store.repository()? {
                    repository.fence(inner.kind.folder(), id, grant.since..grant.epoch)?;
                }
                (inner.head(id).is_some() || inner.fetch(id, Some(grant))?)
                    .then(|| inner.load(id))
                    .transpose()
            })
        })
        .await
    }

    /// The snapshot of a record that stays another node's.
    pub async fn stored_snapshot(&self, id: &str) -> Result<Option<Snapshot>> {
        self.remote(id, |inner, id| {
            let store = &inner.backing.store;
            let found = store.fetch(inner.kind.folder(), id)?;
            Ok(found.map(|(_, snapshot)| store.prepare(&snapshot).map(|()| snapshot)).transpose()?)
        })
        .await
    }
}
