//! Making, finding and deleting volumes, wherever in the cluster they are.

use std::sync::Arc;

use aenv_catalog::{Attachment, Volume, VolumeMode, VolumeRecord, VolumeUser};
use aenv_cluster::{Error as ClusterError, Tag};
use aenv_common::{blocking, to_the_end};
use aenv_store::Stack;
use aenv_types::Drive;

use super::Node;
use crate::error::{Error, Result};
use crate::lifecycle::Event;
use crate::operation::Operation;
use crate::sandbox::Sandbox;

/// The operations on a node's volumes that need more than its catalog.
#[derive(Clone)]
pub struct Volumes(pub(super) Node);

impl Volumes {
    /// A disk that holds an empty file system.
    pub async fn empty_disk(&self, bytes: u64) -> Result<Stack> {
        let store = self.0.catalog().store().clone();
        blocking(move || {
            let layer = store.create_layer()?;
            aenv_image::empty_disk(bytes, &layer.open_writer(false)?)?;
            Ok(layer.seal()?)
        })
        .await
    }

    /// Makes a volume of a disk that holds an ext4 file system. No data is copied.
    pub async fn create(&self, name: &str, mode: VolumeMode, disk: Stack) -> Result<Arc<Volume>> {
        self.0.check_disk()?;
        let (node, record) = (self.0.clone(), VolumeRecord::new(name, mode, &disk));
        to_the_end(async move {
            let names = node.catalog().volumes.lock_names().await;
            node.catalog().volumes.check_name(&record.name)?;
            if let Some(ownership) = node.ownership() {
                ownership.register_volume(&record).await?;
            }
            Ok(names.add(record, &disk).await?)
        })
        .await
    }

    /// The volume with this ID or name, even if its node is gone: it is then this node's.
    pub async fn find(&self, reference: &str) -> Result<Arc<Volume>> {
        let (known, reference) = (self.0.catalog().volumes.get(reference), reference.trim().to_owned());
        let may_be_elsewhere = known.is_err() && aenv_repo::is_name(&reference);
        let Some(ownership) = self.0.ownership().filter(|_| may_be_elsewhere).cloned() else {
            return Ok(known?);
        };
        let node = self.0.clone();
        to_the_end(async move {
            if let Some(writer) = ownership.last_writer(&reference).await? {
                match node.find_sandbox(&writer).await {
                    Ok(_) | Err(Error::NoSandbox { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(ownership.take_volume(&reference).await?)
        })
        .await
    }

    /// A volume's disk as it is now, with all that a running sandbox has written to it.
    pub async fn disk_of(&self, volume: &Arc<Volume>) -> Result<Stack> {
        if let Some(writer) = self.writer_of(volume) {
            match writer.run(Operation::Plain(Event::SaveVolumes { flush: true })).await {
                // Its end has saved the volume.
                Ok(_) | Err(Error::NoSandbox { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(volume.disk().await?)
    }

    /// Waits until a volume, as it is now, is in the repository.
    pub async fn wait_stored(&self, volume: &Arc<Volume>) -> Result<()> {
        self.disk_of(volume).await?;
        Ok(volume.wait_stored().await?)
    }

    pub(super) fn writer_of(&self, volume: &Volume) -> Option<Sandbox> {
        let id = (volume.record.mode == VolumeMode::Exclusive).then(|| volume.holders().pop())??;
        self.0.sandbox(&id).ok()
    }

    /// Deletes a volume that nobody uses. Its clones, and snapshots that have it, stay whole.
    pub async fn delete(&self, reference: &str) -> Result<()> {
        let (Volumes(node), reference) = (self.clone(), reference.to_owned());
        to_the_end(async move {
            let volume = match (node.volumes().find(&reference).await, node.ownership()) {
                (Err(Error::Cluster(ClusterError::VolumeLost(_))), Some(ownership)) => {
                    return Ok(ownership.forget_volume(&reference).await?);
                }
                (found, _) => found?,
            };
            let _names = node.catalog().volumes.lock_names().await;
            let unregister = async {
                let Some(ownership) = node.ownership() else { return Ok(()) };
                ownership.unregister_volume(&volume).await
            };
            node.catalog().volumes.remove(&volume, |_| true, unregister).await?;
            node.0.helpers.end(&volume, None).await;
            Ok(())
        })
        .await
    }

    /// Makes a volume another node's. It must have no writer.
    pub async fn hand_over(&self, reference: &str, to: Tag) -> Result<()> {
        let (node, volume) = (self.0.clone(), self.find(reference).await?);
        to_the_end(async move {
            node.ownership().ok_or(ClusterError::NotEnrolled)?.transfer_volume(&volume, to).await?;
            node.0.helpers.end(&volume, None).await;
            Ok(())
        })
        .await
    }

    /// What a new sandbox mounts at `path`. It gets no attachment of another node's read-only volume.
    pub(super) async fn mount(
        &self,
        reference: &str,
        path: &str,
        sandbox: &str,
    ) -> Result<(Drive, Stack, Option<Attachment>)> {
        match (self.find(reference).await, self.0.ownership()) {
            (Err(Error::Cluster(ClusterError::VolumeElsewhere(_))), Some(ownership)) => {
                let (volume, disk) = ownership.shared_volume(reference).await?;
                Ok((Drive { volume: Some(volume), ..Drive::new(path, true, None)? }, disk, None))
            }
            (found, _) => {
                let attachment = found?.attach(VolumeUser::Sandbox(sandbox.to_owned()))?;
                Ok((attachment.drive_at(path)?, attachment.disk().await?, Some(attachment)))
            }
        }
    }
}
