//! The owners of paused sandboxes. A sandbox and the volumes that it writes change owner in one transaction.

use aenv_catalog::{Grant, Table};
use aenv_common::describe;
use aenv_types::GuestSetup;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::Ownership;
use crate::error::{Error, Result};
use crate::layout::{Kind, OwnershipRecord, Tag};
use crate::member::OwnershipEntry;

/// The part of a paused sandbox's record that names its volumes.
#[derive(Deserialize)]
struct Mounts {
    guest: GuestSetup,
}

impl OwnershipRecord {
    /// What its node may fetch, if it is released.
    pub(crate) fn grant(&self) -> Option<Grant> {
        self.since.map(|since| Grant { epoch: self.epoch, since })
    }
}

impl OwnershipEntry {
    /// The stored copy of what its owner has released, if the repository has one.
    pub(crate) async fn released<T: DeserializeOwned + Send + 'static>(
        &self,
        table: &Table,
    ) -> Result<Option<T>> {
        let Some(since) = self.ownership.as_ref().and_then(|ownership| ownership.since) else {
            return Ok(None);
        };
        Ok(table.stored_copy(&self.id, since).await?)
    }

    pub(crate) fn owner(&self) -> Option<Tag> {
        self.ownership.as_ref().map(|ownership| ownership.node)
    }
}

impl Ownership {
    /// Puts in the catalog a paused sandbox that this node has been given, or that a node which is gone had stored,
    /// and gives its record. The caller takes one sandbox of an ID at a time.
    pub async fn take_sandbox<T: DeserializeOwned + Send + 'static>(&self, id: &str) -> Result<T> {
        let (member, unknown) = (&self.member, || Error::NoSandbox(id.to_owned()));
        loop {
            let entry = member.read(Kind::Sandbox, id).await?;
            let owner = entry.owner().or(Tag::ending(id)).ok_or_else(unknown)?;
            if owner == member.tag {
                return self.fetch_sandbox(entry).await?.ok_or_else(unknown);
            }
            match member.is_present(owner).await? {
                Some(true) => return Err(Error::SandboxElsewhere(id.to_owned())),
                None if entry.ownership.is_none() => return Err(unknown()),
                _ => self.take_over(entry, owner).await?,
            }
        }
    }

    /// Tries to become the owner of a stored sandbox and its volumes, in place of one that is gone.
    async fn take_over(&self, entry: OwnershipEntry, owner: Tag) -> Result<()> {
        // Without a stored copy, the only one is the owner's, and must stay its own in case it comes back.
        let stored = entry.released::<Mounts>(&self.catalog.paused).await?;
        let Mounts { guest } = stored.ok_or_else(|| Error::SandboxLost(entry.id.clone()))?;
        let mut transfers = vec![entry.transferred_to(self.tag())];
        for (_, volume) in guest.written_volumes() {
            let entry = self.member.read(Kind::Volume, &volume).await?;
            if entry.owner() == Some(owner)
                && entry.released::<IgnoredAny>(self.catalog.volumes.table()).await?.is_some()
            {
                transfers.push(entry.transferred_to(self.tag()));
            }
        }
        self.member.change(transfers, Some(owner)).await.map(drop)
    }

    /// An ownership record with no stored copy is all that is left of a sandbox, and is removed.
    async fn fetch_sandbox<T: DeserializeOwned + Send + 'static>(
        &self,
        entry: OwnershipEntry,
    ) -> Result<Option<T>> {
        let Some(ownership) = &entry.ownership else { return Ok(None) };
        if let Some(grant) = ownership.grant()
            && let Some(record) = self.catalog.paused.fetch_granted(&entry.id, grant).await?
        {
            return Ok(Some(record));
        }
        self.member.change(vec![(entry, None)], None).await.map(|_| None)
    }

    /// Removes the ownership record of a sandbox that is lost, unless its owner is back.
    pub async fn forget_sandbox(&self, id: &str) -> Result<()> {
        let entry = self.member.read(Kind::Sandbox, id).await?;
        let Some(owner) = entry.owner() else { return Ok(()) };
        self.member.change(vec![(entry, None)], Some(owner)).await.map(drop)
    }

    /// Fails if a paused sandbox is another node's. Has it released again if a failed resume has acquired it.
    pub async fn verify_sandbox(&self, id: &str) -> Result<()> {
        let epoch @ 1.. = self.catalog.paused.epoch(id) else { return Ok(()) };
        match self.member.read(Kind::Sandbox, id).await? {
            entry if !entry.belongs_to(self.tag(), epoch) => Err(Error::SandboxElsewhere(id.to_owned())),
            entry if entry.ownership.as_ref().is_some_and(|ownership| ownership.since.is_some()) => Ok(()),
            _ => Ok(self.catalog.paused.release_again(id).await?),
        }
    }

    /// Stores a paused sandbox and the `volumes` that it writes, and then gives them all to another node at once.
    pub async fn transfer_sandbox(&self, id: &str, volumes: Vec<String>, to: Tag) -> Result<()> {
        let (member, catalog) = (&self.member, &self.catalog);
        self.verify_sandbox(id).await?;
        catalog.wait_paused_stored(id, volumes.clone()).await?;
        let entry = member.read(Kind::Sandbox, id).await?;
        if !entry.belongs_to(member.tag, catalog.paused.epoch(id)) {
            return Err(Error::SandboxElsewhere(id.to_owned()));
        }
        let (mut transfers, mut transferred) = (vec![entry.transferred_to(to)], Vec::new());
        for volume in &volumes {
            let entry = member.read(Kind::Volume, volume).await?;
            if entry.belongs_to(member.tag, catalog.volumes.table().epoch(volume)) {
                transfers.push(entry.transferred_to(to));
                transferred.push(catalog.volumes.get(volume)?);
            }
        }
        if !member.change(transfers, None).await? {
            return Err(Error::Contended(id.to_owned()));
        }
        aenv_common::failpoint::reach("move.transferred");
        for volume in transferred {
            if let Err(error) = catalog.volumes.abandon(&volume).await {
                tracing::warn!(sandbox = id, "a copy of its volume stays for now: {}", describe(&error));
            }
        }
        Ok(())
    }
}
