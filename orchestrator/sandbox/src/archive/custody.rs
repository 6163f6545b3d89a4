//! An archive in a cluster: its paused sandboxes and volumes have titles, and other nodes hear of its names.
//!
//! A record is offered before its manifest is first written, and its head then has the title's epoch,
//! durably. So a head without one means that no other node can have the record, and etcd need not be asked.

use std::sync::Arc;

use aenv_cluster::{Key, Kind, Member, Title};
use aenv_common::lock;
use aenv_repo::Manifest;
use aenv_store::Snapshot;
use serde::de::DeserializeOwned;

use super::{Archive, Head, Inner, PAUSED, VOLUMES};
use crate::blocking;
use crate::error::{Error, Result};
use crate::lifecycle::Cause;

/// Whether a manifest of `epoch` holds the state that `title` offers.
pub(super) fn covers(title: &Title, epoch: u64) -> bool {
    title.since.is_some_and(|since| since <= epoch)
}

impl Inner {
    pub(super) fn titled(&self) -> Option<Kind> {
        let kind = [(PAUSED, Kind::Sandbox), (VOLUMES, Kind::Volume)]
            .into_iter()
            .find(|(name, _)| *name == self.kind);
        self.member.as_ref().and(kind).map(|(_, kind)| kind)
    }

    fn record_in<T: DeserializeOwned>(&self, id: &str, manifest: Option<Manifest>) -> Result<Option<T>> {
        let record = manifest.map(|manifest| serde_json::from_value(manifest.record)).transpose();
        record.map_err(|error| Error::file(format!("records/{}/{id}", self.kind))(error.into()))
    }

    /// Asks etcd from a thread that may block.
    fn ask<T: Send + 'static, F>(&self, question: impl FnOnce(Arc<Member>) -> F) -> Result<T>
    where
        F: Future<Output = aenv_cluster::Result<T>> + Send + 'static,
    {
        let (reply, answer) = std::sync::mpsc::channel();
        let question = question(self.member.clone().ok_or(aenv_cluster::Error::NotEnrolled)?);
        self.uploads.runtime.spawn(async move { reply.send(question.await) });
        Ok(answer.recv().map_err(|_| Error::Draining)??)
    }

    /// Until adoption has shown otherwise, any sandbox may have been resumed by the server before.
    pub(super) fn withhold_all(&self) {
        if self.titled() == Some(Kind::Sandbox) {
            *lock(&self.withheld) = lock(&self.heads).keys().cloned().collect();
        }
    }

    fn set_epoch(&self, id: &str, epoch: u64) -> Result<()> {
        let (head, record) = self.records.load_with::<Head, serde_json::Value>(id)?;
        let head = Head { epoch, ..head };
        self.records.save_durably_with(id, &head, &record)?;
        self.file(id, head);
        Ok(())
    }

    /// Sees that a record has an epoch, if it needs one. The caller has the ID's turn.
    pub(super) fn offer(&self, id: &str) -> Result<()> {
        let Some(kind) = self.titled().filter(|_| self.head(id).is_some_and(|head| head.epoch == 0)) else {
            return Ok(());
        };
        if lock(&self.withheld).contains(id) {
            return Err(Error::NotStored("it is being resumed".into()));
        }
        let subject = id.to_owned();
        let epoch = self.ask(async move |member| match kind {
            Kind::Sandbox => member.offer(&subject).await.map(Some),
            Kind::Volume => {
                let title = member.read(kind, &subject).await?.title;
                Ok(title.filter(|title| title.node == member.tag).map(|title| title.epoch))
            }
        })?;
        aenv_failpoint::reach("upload.offered");
        self.set_epoch(id, epoch.ok_or_else(|| Error::VolumeElsewhere(id.to_owned()))?)
    }

    /// Whether a manifest of `epoch` is what the record's owner, whoever that is now, would start from.
    pub(super) fn is_on_offer(&self, id: &str, epoch: u64) -> Result<bool> {
        let (Some(kind), id) = (self.titled(), id.to_owned()) else { return Ok(false) };
        let deed = self.ask(async move |member| member.read(kind, &id).await)?;
        Ok(deed.title.is_some_and(|title| covers(&title, epoch)))
    }

    /// Tells the other nodes that a template or a snapshot has changed in the repository.
    pub(super) fn announce(&self, id_or_stem: String) -> Result<()> {
        if self.member.is_none() || self.titled().is_some() {
            return Ok(());
        }
        self.ask(async move |member| member.etcd.put(Key::Changed, id_or_stem.into()).await)
    }
}

impl Archive {
    pub fn member(&self) -> Option<&Arc<Member>> {
        self.0.member.as_ref()
    }

    /// The epoch of a record's title; 0 if there is no record, or it has not been offered.
    pub fn epoch(&self, id: &str) -> u64 {
        self.0.head(id).map_or(0, |head| head.epoch)
    }

    /// Makes sure that no other node has a paused sandbox, or can get it until it is [let be](Self::let_be).
    pub async fn reclaim(&self, id: &str) -> Result<()> {
        if self.0.titled().is_none() {
            return Ok(());
        }
        self.run(id, |inner, id| {
            let (epoch, subject) = (inner.head(id).map_or(0, |head| head.epoch), id.to_owned());
            if epoch > 0 && !inner.ask(async move |member| member.reclaim(&subject, epoch).await)? {
                return Err(Error::gone(id, Cause::Moved));
            }
            lock(&inner.withheld).insert(id.to_owned());
            aenv_failpoint::reach("resume.reclaimed");
            Ok(())
        })
        .await
    }

    /// Says that a sandbox stays paused.
    pub fn let_be(&self, id: &str) {
        lock(&self.0.withheld).remove(id);
    }

    /// Has a sandbox offered and stored anew, which this node has taken off offer in vain.
    pub async fn offer_again(&self, id: &str) -> Result<()> {
        self.run(id, |inner, id| inner.set_epoch(id, 0).map(|()| inner.changed(id))).await
    }

    /// The record that `title` offers, if the repository has it.
    pub async fn offered<T: DeserializeOwned + Send + 'static>(
        &self,
        id: &str,
        title: &Title,
    ) -> Result<Option<T>> {
        let (inner, id, title) = (self.0.clone(), id.to_owned(), title.clone());
        blocking(move || {
            let Some(repository) = inner.store.repository()?.filter(|_| title.since.is_some()) else {
                return Ok(None);
            };
            inner.record_in(
                &id,
                repository.manifest(inner.kind, &id)?.filter(|found| covers(&title, found.epoch)),
            )
        })
        .await
    }

    /// Takes up the record that this node's `title` offers, if the repository has it.
    pub async fn take_up_own<T: DeserializeOwned + Send + 'static>(
        &self,
        id: &str,
        title: Title,
    ) -> Result<Option<T>> {
        self.run(id, move |inner, id| {
            // Its former owner may be writing still.
            if let Some((repository, since)) = inner.store.repository()?.zip(title.since) {
                repository.fence(inner.kind, id, since..title.epoch)?;
            }
            let is_here = inner.head(id).is_some() || inner.take_up(id, Some(&title))?;
            is_here.then(|| inner.records.load(id)).transpose()
        })
        .await
    }

    /// The snapshot of a record that stays another node's.
    pub async fn borrow(&self, id: &str) -> Result<Option<Snapshot>> {
        let (inner, id) = (self.0.clone(), id.to_owned());
        blocking(move || {
            let found = inner.store.take_up(inner.kind, &id)?;
            Ok(found.map(|(_, snapshot)| inner.store.prepare(&snapshot).map(|()| snapshot)).transpose()?)
        })
        .await
    }

    /// The repository's copy of a record, unless that has been withdrawn.
    pub async fn stored_copy<T: DeserializeOwned + Send + 'static>(&self, id: &str) -> Result<Option<T>> {
        let (inner, id) = (self.0.clone(), id.to_owned());
        blocking(move || match inner.store.repository()? {
            Some(repository) => inner.record_in(&id, repository.manifest(inner.kind, &id)?),
            None => inner.records.load(&id).map(Some),
        })
        .await
    }

    /// The IDs of the records that this node lacks, and that none of these nodes stored.
    pub async fn stored_by_none_of(&self, nodes: Vec<String>) -> Result<Vec<String>> {
        let inner = self.0.clone();
        blocking(move || inner.stored_by(|node| !nodes.iter().any(|other| other == node))).await
    }
}
