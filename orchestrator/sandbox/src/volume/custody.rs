//! Volumes in a cluster. Each has one owner, the only node that writes it; others borrow a read-only one.
//!
//! An owner uses its volumes without asking etcd. One that has been cut off and replaced finds that the
//! repository refuses its writes, and its sandbox is left with a copy of its own.

use std::sync::Arc;

use aenv_cluster::{Deed, Kind, Member, Tag, Title, VolumeTitle};
use aenv_common::{lock, sha256};
use aenv_store::{Layer, Stack};

use super::{Hold, User, Volume, VolumeMode, VolumeRecord, Volumes};
use crate::drive::{Drive, VolumeRef};
use crate::driver::Operation;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::to_the_end;

impl VolumeRecord {
    pub(crate) fn title(&self, node: Tag, epoch: u64) -> Title {
        let volume = VolumeTitle {
            name: self.name.clone(),
            is_read_only: self.mode == VolumeMode::ReadOnly,
            bytes: self.bytes,
            created_at: self.created_at.timestamp_micros(),
            token_digest: sha256(self.token.expose()),
        };
        // Any manifest of a volume holds a state that it has had.
        Title { node, epoch, since: Some(0), volume: Some(volume.into()) }
    }
}

impl Hold {
    /// Whether a sandbox whose own copy of the volume is `disk` would undo nobody's writes by saving it.
    pub(crate) async fn is_behind(&self, disk: &Stack) -> Result<bool> {
        Ok(self
            .disk()
            .await?
            .last()
            .map(Layer::id)
            .is_none_or(|top| disk.iter().any(|layer| layer.id() == top)))
    }
}

impl Volumes {
    fn member(&self) -> Option<&Member> {
        self.0.volumes.archive.member().map(Arc::as_ref)
    }

    /// Takes a new volume's name in the cluster.
    pub(super) async fn register(&self, record: &VolumeRecord) -> Result<()> {
        let Some(member) = self.member() else { return Ok(()) };
        let deed = Deed::blank(Kind::Volume, &record.id);
        let title = record.title(member.tag, deed.next_epoch());
        match member.change(vec![(deed, Some(title))], None).await? {
            true => Ok(()),
            false => Err(Error::Conflict(format!("volume '{}' exists already", record.name))),
        }
    }

    /// Gives a volume of this node's to another, or to nobody.
    async fn convey(&self, member: &Member, volume: &Volume, to: Option<Tag>) -> Result<()> {
        let deed = member.read(Kind::Volume, &volume.record.id).await?;
        let is_ours = deed.belongs_to(member.tag, volume.archive.epoch(&volume.record.id));
        let transfer = to.map_or((deed.clone(), None), |node| deed.conveyed_to(node));
        match is_ours && member.change(vec![transfer], None).await? {
            true => Ok(()),
            false => Err(Error::VolumeElsewhere(volume.record.name.clone())),
        }
    }

    pub(super) async fn unregister(&self, volume: &Volume) -> Result<()> {
        let Some(member) = self.member() else { return Ok(()) };
        self.convey(member, volume, None).await
    }

    /// Frees the name of a volume that is lost.
    pub(super) async fn write_off(&self, reference: &str) -> Result<()> {
        let member = self.member().ok_or_else(|| Error::NoVolume(reference.to_owned()))?;
        let deed = member.read_volume(reference.trim()).await?;
        let owner = deed.title.as_ref().map(|title| title.node).filter(|owner| *owner != member.tag);
        match member.change(vec![(deed, None)], owner).await? {
            true => Ok(()),
            false => Err(Error::VolumeElsewhere(reference.to_owned())),
        }
    }

    /// Makes a volume another node's. It must have no writer.
    pub async fn hand_over(&self, reference: &str, to: Tag) -> Result<()> {
        let (volumes, volume) = (self.clone(), self.find(reference).await?);
        to_the_end(async move {
            let member = volumes.member().ok_or(aenv_cluster::Error::NotEnrolled)?;
            let is_writer =
                |user: &User| volume.record.mode == VolumeMode::Exclusive || *user == User::Upload;
            // What a dead guest had flushed goes with it.
            volume.disk().await?;
            let store_and_convey = async {
                volume.archive.wait_stored(&volume.record.id).await?;
                volumes.convey(member, &volume, Some(to)).await
            };
            volumes.part_with(&volume, is_writer, store_and_convey).await
        })
        .await
    }

    /// The volume with this ID or name, even if its node is gone: it is then this node's.
    pub async fn find(&self, reference: &str) -> Result<Arc<Volume>> {
        let known = self.get(reference);
        if known.is_ok() || self.member().is_none() || !aenv_repo::is_name(reference.trim()) {
            return known;
        }
        let (volumes, reference) = (self.clone(), reference.trim().to_owned());
        to_the_end(async move { volumes.claim(&reference).await }).await
    }

    async fn claim(&self, reference: &str) -> Result<Arc<Volume>> {
        let member = self.member().ok_or(aenv_cluster::Error::NotEnrolled)?;
        let lost = || Error::VolumeLost(reference.to_owned());
        loop {
            let deed = member.read_volume(reference).await?;
            let title = deed.title.clone().ok_or_else(|| Error::NoVolume(reference.to_owned()))?;
            if title.node == member.tag {
                return self.take_up(&deed.id).await?.ok_or_else(lost);
            }
            if member.is_present(title.node).await? == Some(true) {
                return Err(Error::VolumeElsewhere(reference.to_owned()));
            }
            let stored: VolumeRecord =
                self.0.volumes.archive.offered(&deed.id, &title).await?.ok_or_else(lost)?;
            // A paused sandbox keeps its volume, and brings it along.
            if let Some(writer) = stored.writer {
                match Node(self.0.clone()).find_sandbox(&writer).await {
                    Ok(_) | Err(Error::NoSandbox { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            member.change(vec![deed.conveyed_to(member.tag)], Some(title.node)).await?;
        }
    }

    /// The volume, if its title is this node's and there is a copy of it here or in the repository.
    pub(crate) async fn take_up(&self, id: &str) -> Result<Option<Arc<Volume>>> {
        let (index, member) = (&self.0.volumes, self.member().ok_or(aenv_cluster::Error::NotEnrolled)?);
        let _turn = index.naming.lock().await;
        let deed = member.read(Kind::Volume, id).await?;
        if let Ok(volume) = index.get(id) {
            if deed.belongs_to(member.tag, index.archive.epoch(id)) {
                return Ok(Some(volume));
            }
            self.forfeit(&volume).await?;
        }
        let Some(title) = deed.title.clone().filter(|title| title.node == member.tag) else {
            return Ok(None);
        };
        let Some(record) = index.archive.take_up_own(id, title).await? else {
            // Its making was cut short.
            return Ok(member.change(vec![(deed, None)], None).await.map(|_| None)?);
        };
        let volume = Volume::new(record, index.archive.clone())?;
        index.insert(volume.clone());
        Ok(Some(volume))
    }

    /// Drops this node's copy of a volume that has become another's.
    pub(crate) async fn forfeit(&self, volume: &Arc<Volume>) -> Result<()> {
        let holders = volume.holders();
        *lock(&volume.users) = None;
        if volume.record.mode == VolumeMode::Exclusive {
            for sandbox in holders.iter().filter_map(|id| self.0.registry.get(id).ok()) {
                // Its driver may be the caller, or be waiting for the caller.
                let operation = Operation::LoseVolume(volume.record.id.clone());
                tokio::spawn(async move { sandbox.run(operation).await.map(drop) });
            }
        }
        self.0.volumes.remove(volume).await
    }

    /// What a new sandbox mounts at `path`. It has no hold on another node's read-only volume.
    pub(crate) async fn mount(
        &self,
        reference: &str,
        path: &str,
        sandbox: &str,
    ) -> Result<(Drive, Stack, Option<Hold>)> {
        let (elsewhere, member) = match (self.find(reference).await, self.member()) {
            (Err(elsewhere @ Error::VolumeElsewhere(_)), Some(member)) => (elsewhere, member),
            (found, _) => {
                let hold = found?.hold_for(sandbox)?;
                return Ok((hold.drive_at(path)?, hold.disk().await?, Some(hold)));
            }
        };
        let Deed { id, title, .. } = member.read_volume(reference.trim()).await?;
        let Some(volume) = title.and_then(|title| title.volume).filter(|volume| volume.is_read_only) else {
            return Err(elsewhere);
        };
        let disk = self.0.volumes.archive.borrow(&id).await?.and_then(|mut snapshot| snapshot.disks.pop());
        let volume = Some(VolumeRef { id, name: volume.name });
        Ok((Drive { volume, ..Drive::new(path, true, None)? }, disk.ok_or(elsewhere)?, None))
    }
}
