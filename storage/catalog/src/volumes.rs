//! The node's volumes by ID and by name, and the attachments that a sandbox gets of those that it inherits.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use aenv_common::{describe, lock};
use aenv_store::Stack;
use aenv_types::{Drive, Invalid, VolumeRef};
use tokio::sync::{MutexGuard, watch};

use crate::coordinator::Grant;
use crate::error::{Error, Result};
use crate::table::Table;
use crate::volume::{Attachment, Volume, VolumeRecord, VolumeUser};

const MAX_NAME_BYTES: usize = 128;

/// The node's volumes. A method that changes them must be left to run to its end.
pub struct Volumes {
    table: Table,
    /// Each under its ID and under its name.
    index: Mutex<HashMap<String, Arc<Volume>>>,
    names: tokio::sync::Mutex<()>,
    losses: watch::Sender<()>,
}

/// The right to add and delete volumes. Only one has it at a time, so that no two volumes ever have one name.
pub struct VolumeNames<'a> {
    volumes: &'a Volumes,
    _held: MutexGuard<'a, ()>,
}

impl VolumeNames<'_> {
    /// Makes a volume of a disk that holds an ext4 file system. No data is copied.
    pub async fn add(&self, record: VolumeRecord, disk: &Stack) -> Result<Arc<Volume>> {
        self.volumes.check_name(&record.name)?;
        let volume = Volume::new(record, self.volumes.table.clone())?;
        volume.initialize(disk).await?;
        self.volumes.insert(&volume);
        self.volumes.table.sync(&volume.record.id).await.map(|()| volume)
    }

    /// The volume that this node has been granted, if the repository has it.
    pub async fn fetch_granted(&self, id: &str, grant: Grant) -> Result<Option<Arc<Volume>>> {
        let table = &self.volumes.table;
        let volume = table.fetch_granted(id, grant).await?.map(|record| Volume::new(record, table.clone()));
        Ok(volume.transpose()?.inspect(|volume| self.volumes.insert(volume)))
    }
}

impl Volumes {
    pub(crate) fn new(table: Table, records: Vec<VolumeRecord>) -> Result<Volumes> {
        let (index, names, losses) = Default::default();
        let volumes = Volumes { table, index, names, losses };
        for record in records {
            volumes.insert(&Volume::new(record, volumes.table.clone())?);
        }
        Ok(volumes)
    }

    /// Their records.
    pub fn table(&self) -> &Table {
        &self.table
    }

    fn insert(&self, volume: &Arc<Volume>) {
        let keys = [volume.record.id.clone(), volume.record.name.clone()];
        lock(&self.index).extend(keys.map(|key| (key, volume.clone())));
    }

    /// The volume with this ID or name.
    pub fn get(&self, reference: &str) -> Result<Arc<Volume>> {
        lock(&self.index).get(reference.trim()).cloned().ok_or_else(|| Error::NoVolume(reference.to_owned()))
    }

    /// Every volume, in no order.
    pub fn all(&self) -> Vec<Arc<Volume>> {
        let index = lock(&self.index);
        index
            .iter()
            .filter(|(key, volume)| **key == volume.record.id)
            .map(|(_, volume)| volume.clone())
            .collect()
    }

    /// Says what stands in the way of giving a new volume this name.
    pub fn check_name(&self, name: &str) -> Result<()> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            let rule = format!(
                "a volume's name is 1 to {MAX_NAME_BYTES} letters, digits, '-' and '_', not {name:?}"
            );
            return Err(Invalid(rule).into());
        }
        self.get(name).map_or(Ok(()), |_| Err(Error::VolumeExists(name.to_owned())))
    }

    /// Waits for the right to add and delete volumes.
    pub async fn lock_names(&self) -> VolumeNames<'_> {
        VolumeNames { volumes: self, _held: self.names.lock().await }
    }

    /// Removes a volume from this node once `last_step` has succeeded, unless a user stands in the way. Its clones,
    /// and snapshots that have it, stay whole.
    pub async fn remove<E: From<Error>>(
        &self,
        volume: &Arc<Volume>,
        is_obstacle: impl Fn(&VolumeUser) -> bool,
        last_step: impl Future<Output = Result<(), E>>,
    ) -> Result<(), E> {
        volume.close(is_obstacle)?;
        let removed = async {
            last_step.await?;
            Ok(self.erase(volume).await?)
        };
        removed.await.inspect_err(|_| volume.reopen())
    }

    /// Drops this node's copy of a volume that has become another node's, whoever uses it.
    pub async fn abandon(&self, volume: &Arc<Volume>) -> Result<()> {
        volume.mark_lost();
        self.losses.send_replace(());
        self.erase(volume).await
    }

    /// Changes whenever an [`Attachment`] may have become [lost](Attachment::is_lost).
    pub fn losses(&self) -> watch::Receiver<()> {
        self.losses.subscribe()
    }

    async fn erase(&self, volume: &Arc<Volume>) -> Result<()> {
        volume.erase().await?;
        let mut index = lock(&self.index);
        for key in [&volume.record.id, &volume.record.name] {
            if index.get(key).is_some_and(|other| Arc::ptr_eq(other, volume)) {
                index.remove(key);
            }
        }
        Ok(())
    }

    /// Takes in what the guests that died with an earlier server had flushed, so that it gets stored.
    pub async fn recover(&self) {
        for volume in self.all().iter().filter(|volume| volume.needs_replay()) {
            if let Err(error) = volume.disk().await {
                tracing::error!("volume '{}' cannot be used yet: {}", volume.record.name, describe(&error));
            }
        }
    }

    fn attach(&self, volume: &VolumeRef, sandbox: &str) -> Result<Attachment> {
        self.get(&volume.id)?.attach(VolumeUser::Sandbox(sandbox.to_owned()))
    }

    /// Whether a drive may be a read-only volume of another node's.
    fn may_be_remote(&self, is_read_only: bool, volume: &VolumeRef) -> bool {
        is_read_only && self.table.is_clustered() && self.get(&volume.id).is_err()
    }

    /// Gives a sandbox the `drives` of what it starts from. It shares the read-only volumes among them, and gets
    /// a copy of its own of any other, unless it has had that `attached` all along.
    pub fn inherit(&self, sandbox: &str, drives: &mut [Drive], attached: &[Attachment]) -> Vec<Attachment> {
        let mut shared = Vec::new();
        for drive in drives {
            drive.volume.take_if(|volume| {
                if attached.iter().any(|own| own.id() == volume.id)
                    || self.may_be_remote(drive.read_only, volume)
                {
                    return false;
                }
                let attachment = drive.read_only.then(|| self.attach(volume, sandbox).ok()).flatten();
                attachment.map(|attachment| shared.push(attachment)).is_none()
            });
        }
        shared
    }

    /// The attachments that a sandbox had under the server before this one.
    pub fn reattach(&self, sandbox: &str, drives: &[Drive]) -> Vec<Attachment> {
        let attach = |drive: &Drive| {
            let volume =
                drive.volume.as_ref().filter(|volume| !self.may_be_remote(drive.read_only, volume))?;
            let attached = self.attach(volume, sandbox);
            attached.inspect_err(|error| tracing::error!(sandbox, "it keeps a copy instead: {error}")).ok()
        };
        drives.iter().filter_map(attach).collect()
    }
}
