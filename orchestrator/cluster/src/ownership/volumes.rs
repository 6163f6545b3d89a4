//! The owners of volumes. The owner is the only node that writes one; others may read a read-only one.
//!
//! An owner uses its volumes without asking etcd. One that has been cut off and replaced finds that the
//! repository refuses its writes, and its sandbox is left with a copy of its own.

use std::sync::Arc;

use aenv_catalog::{Error as CatalogError, Volume, VolumeMode, VolumeRecord, VolumeUser};
use aenv_common::sha256;
use aenv_store::Stack;
use aenv_types::VolumeRef;

use super::Ownership;
use crate::error::{Error, Result};
use crate::layout::{Kind, OwnershipRecord, Tag, VolumeInfo};
use crate::member::OwnershipEntry;

pub(super) fn ownership_of(record: &VolumeRecord, node: Tag, epoch: u64) -> OwnershipRecord {
    let volume = VolumeInfo {
        name: record.name.clone(),
        is_read_only: record.mode == VolumeMode::ReadOnly,
        bytes: record.bytes,
        created_at: record.created_at.timestamp_micros(),
        token_digest: sha256(record.token.expose()),
    };
    // Any stored copy of a volume holds a state that it has had.
    OwnershipRecord { node, epoch, since: Some(0), volume: Some(volume.into()) }
}

impl Ownership {
    /// Takes a new volume's name in the cluster.
    pub async fn register_volume(&self, record: &VolumeRecord) -> Result<()> {
        let entry = OwnershipEntry::blank(Kind::Volume, &record.id);
        let ownership = ownership_of(record, self.tag(), entry.next_epoch());
        let is_registered = self.member.change(vec![(entry, Some(ownership))], None).await?;
        if is_registered { Ok(()) } else { Err(CatalogError::VolumeExists(record.name.clone()).into()) }
    }

    /// Gives up a volume of this node's, and its name.
    pub async fn unregister_volume(&self, volume: &Volume) -> Result<()> {
        self.give_volume(volume, None).await
    }

    async fn give_volume(&self, volume: &Volume, to: Option<Tag>) -> Result<()> {
        let entry = self.member.read(Kind::Volume, &volume.record.id).await?;
        let is_ours = entry.belongs_to(self.tag(), self.catalog.volumes.table().epoch(&volume.record.id));
        let transfer = to.map_or((entry.clone(), None), |node| entry.transferred_to(node));
        let is_given = is_ours && self.member.change(vec![transfer], None).await?;
        if is_given { Ok(()) } else { Err(Error::VolumeElsewhere(volume.record.name.clone())) }
    }

    /// Frees the name of a volume that is lost.
    pub async fn forget_volume(&self, reference: &str) -> Result<()> {
        let entry = self.member.read_volume(reference.trim()).await?;
        let owner = entry.owner().filter(|owner| *owner != self.tag());
        let is_forgotten = self.member.change(vec![(entry, None)], owner).await?;
        if is_forgotten { Ok(()) } else { Err(Error::VolumeElsewhere(reference.to_owned())) }
    }

    /// Stores a volume, and makes it another node's. It must have no writer.
    pub async fn transfer_volume(&self, volume: &Arc<Volume>, to: Tag) -> Result<()> {
        let is_writer =
            |user: &VolumeUser| volume.record.mode == VolumeMode::Exclusive || *user == VolumeUser::Upload;
        // What a dead guest had flushed goes with it.
        volume.disk().await?;
        let store_and_give = async {
            volume.wait_stored().await?;
            self.give_volume(volume, Some(to)).await
        };
        self.catalog.volumes.remove(volume, is_writer, store_and_give).await
    }

    /// The entry of a volume that this node may have, and its stored record if its owner is gone.
    async fn examine_volume(&self, reference: &str) -> Result<(OwnershipEntry, Option<VolumeRecord>)> {
        let entry = self.member.read_volume(reference).await?;
        let owner = entry.owner().ok_or_else(|| CatalogError::NoVolume(reference.to_owned()))?;
        if owner == self.tag() {
            return Ok((entry, None));
        }
        if self.member.is_present(owner).await? == Some(true) {
            return Err(Error::VolumeElsewhere(reference.to_owned()));
        }
        let stored = entry.released(self.catalog.volumes.table()).await?;
        Ok((entry, Some(stored.ok_or_else(|| Error::VolumeLost(reference.to_owned()))?)))
    }

    /// The sandbox that last wrote a volume whose node is gone. If it is paused it still has the volume, so it must
    /// be taken first.
    pub async fn last_writer(&self, reference: &str) -> Result<Option<String>> {
        Ok(self.examine_volume(reference).await?.1.and_then(|stored| stored.writer))
    }

    /// Puts in the catalog a volume that this node has been given, or whose node is gone.
    pub async fn take_volume(&self, reference: &str) -> Result<Arc<Volume>> {
        loop {
            let (entry, stored) = self.examine_volume(reference).await?;
            if stored.is_none() {
                return self
                    .refresh_volume(&entry.id)
                    .await?
                    .ok_or_else(|| Error::VolumeLost(reference.to_owned()));
            }
            let owner = entry.owner();
            self.member.change(vec![entry.transferred_to(self.tag())], owner).await?;
        }
    }

    /// The volume, if it is this node's and there is a copy of it here or in the repository. A copy here that
    /// no longer counts is dropped.
    pub async fn refresh_volume(&self, id: &str) -> Result<Option<Arc<Volume>>> {
        let volumes = &self.catalog.volumes;
        let names = volumes.lock_names().await;
        let entry = self.member.read(Kind::Volume, id).await?;
        if let Ok(volume) = volumes.get(id) {
            if entry.belongs_to(self.tag(), volumes.table().epoch(id)) {
                return Ok(Some(volume));
            }
            volumes.abandon(&volume).await?;
        }
        let own = entry.ownership.as_ref().filter(|ownership| ownership.node == self.tag());
        let Some(grant) = own.and_then(OwnershipRecord::grant) else { return Ok(None) };
        let volume = names.fetch_granted(id, grant).await?;
        if volume.is_none() {
            // Its creation was cut short.
            self.member.change(vec![(entry, None)], None).await?;
        }
        Ok(volume)
    }

    /// The stored disk of another node's volume, if that is read-only.
    pub async fn shared_volume(&self, reference: &str) -> Result<(VolumeRef, Stack)> {
        let elsewhere = || Error::VolumeElsewhere(reference.to_owned());
        let OwnershipEntry { id, ownership, .. } = self.member.read_volume(reference.trim()).await?;
        let info = ownership.and_then(|ownership| ownership.volume).filter(|info| info.is_read_only);
        let name = info.ok_or_else(elsewhere)?.name;
        let snapshot = self.catalog.volumes.table().stored_snapshot(&id).await?;
        Ok((
            VolumeRef { id, name },
            snapshot.and_then(|mut snapshot| snapshot.disks.pop()).ok_or_else(elsewhere)?,
        ))
    }
}
