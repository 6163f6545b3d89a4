//! Volumes: disk stacks with a life of their own.
//!
//! Whoever mounts a volume starts from its stack, and writes to an upper of its own like any disk's. So
//! a volume changes only when a [`Hold`] commits a new stack, and it has at most one holder who does.

mod attachment;
mod content;
mod custody;
mod index;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use aenv_common::lock;
use aenv_store::{Snapshot, Stack, UpperChain};
use serde::{Deserialize, Serialize};

pub(crate) use self::attachment::{Attachment, written};
use self::content::Attendant;
pub use self::content::Serving;
pub(crate) use self::index::VolumeIndex;
use crate::archive::{Archive, Durability};
use crate::drive::{Drive, VolumeRef};
use crate::driver::Operation;
use crate::error::{Error, Result};
use crate::node::Services;
use crate::record::{Time, now};
use crate::secret::{Secret, new_id};
use crate::{blocking, to_the_end};

const MAX_NAME_BYTES: usize = 128;

/// Who may mount a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeMode {
    /// One sandbox, which may write to it.
    Exclusive,
    /// Any number, which may not.
    ReadOnly,
}

/// What is stored about a volume. Fields are never removed or renamed, and a new one has a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeRecord {
    /// Its ID.
    pub id: String,
    /// Its name, which no other volume has.
    pub name: String,
    /// Who may mount it.
    pub mode: VolumeMode,
    /// The size of its disk.
    pub bytes: u64,
    /// When it was made.
    pub created_at: Time,
    /// Opens its files to the content API.
    pub token: Secret,
    /// In the archive: the sandbox that saved it last, and that may have it mounted while paused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub writer: Option<String>,
    /// In the archive: the position of the last upper that its stack has taken in.
    #[serde(default)]
    pub(crate) chain_position: u64,
}

/// One volume.
pub struct Volume {
    /// What is known about it.
    pub record: VolumeRecord,
    archive: Archive,
    /// Absent once it has been deleted, or is another node's.
    users: Mutex<Option<Vec<User>>>,
    contents: tokio::sync::Mutex<Contents>,
    chain: UpperChain,
    /// Whether the uppers in its chain are those of a sandbox that lives.
    is_attached: AtomicBool,
}

#[derive(Clone, PartialEq)]
enum User {
    Sandbox(String),
    /// A write through the content API.
    Upload,
}

#[derive(Default)]
struct Contents {
    /// Read at its first use.
    disk: Option<Stack>,
    chain_position: u64,
    /// A guest that has `disk` mounted.
    attendant: Option<Arc<Attendant>>,
}

/// A use of a volume, until this is dropped.
pub(crate) struct Hold {
    volume: Arc<Volume>,
    user: User,
}

impl Volume {
    fn new(record: VolumeRecord, archive: Archive) -> Result<Arc<Volume>> {
        Ok(Arc::new(Volume {
            chain: archive.store().upper_chain(&record.id, record.chain_position)?,
            contents: Contents { chain_position: record.chain_position, ..Contents::default() }.into(),
            record,
            archive,
            users: Mutex::new(Some(Vec::new())),
            is_attached: false.into(),
        }))
    }

    /// The IDs of the running and paused sandboxes that have it mounted.
    pub fn holders(&self) -> Vec<String> {
        let id = |user: &User| if let User::Sandbox(id) = user { Some(id.clone()) } else { None };
        lock(&self.users).iter().flatten().filter_map(id).collect()
    }

    /// What all that has been written to it would survive.
    pub fn durability(&self) -> Durability {
        // In this order, since a commit moves writes from the one to the other.
        if self.chain.has_writes() { Durability::Local } else { self.archive.durability(&self.record.id) }
    }

    fn in_use(&self, by: &User) -> Error {
        let name = &self.record.name;
        Error::Conflict(match by {
            User::Sandbox(id) => format!("volume '{name}' is mounted by sandbox {id}"),
            User::Upload => format!("volume '{name}' is being written to through its content API"),
        })
    }

    fn hold(self: &Arc<Self>, user: User) -> Result<Hold> {
        let mut users = lock(&self.users);
        let users = users.as_mut().ok_or_else(|| Error::NoVolume(self.record.name.clone()))?;
        let can_share = |other: &User| match (&user, other) {
            (User::Sandbox(_), User::Sandbox(_)) => self.record.mode == VolumeMode::ReadOnly,
            // Uploads all go through one guest.
            _ => user == *other,
        };
        // All users are of one kind.
        if let Some(other) = users.first().filter(|other| !can_share(other)) {
            return Err(self.in_use(other));
        }
        users.push(user.clone());
        Ok(Hold { volume: self.clone(), user })
    }

    pub(crate) fn hold_for(self: &Arc<Self>, sandbox: &str) -> Result<Hold> {
        self.hold(User::Sandbox(sandbox.to_owned()))
    }

    /// Its stack, as last committed.
    async fn disk(self: &Arc<Self>) -> Result<Stack> {
        let volume = self.clone();
        to_the_end(async move { volume.load(&mut *volume.contents.lock().await).await }).await
    }

    /// Must run to its end.
    async fn load(&self, contents: &mut Contents) -> Result<Stack> {
        if contents.disk.is_none() {
            contents.disk = self.archive.snapshot(&self.record.id).await?.disks.pop();
        }
        let disk = contents.disk.clone().ok_or_else(|| Error::NoVolume(self.record.name.clone()))?;
        self.replay(contents, disk).await
    }

    /// `disk` has taken in the chain's uppers up to `position`, if that has moved. Must run to its end.
    async fn store(
        &self,
        contents: &mut Contents,
        disk: &Stack,
        writer: Option<&str>,
        position: Option<u64>,
    ) -> Result<()> {
        if lock(&self.users).is_none() {
            return Err(Error::NoVolume(self.record.name.clone()));
        }
        let chain_position = contents.chain_position.max(position.unwrap_or(0));
        if contents.disk.as_ref() != Some(disk) {
            let snapshot = Snapshot::of_disks(0, 0, vec![disk.clone()]);
            let record =
                VolumeRecord { writer: writer.map(Into::into), chain_position, ..self.record.clone() };
            self.archive.add(&self.record.id, record, snapshot).await?;
        }
        (contents.disk, contents.chain_position) = (Some(disk.clone()), chain_position);
        self.chain.release(chain_position);
        Ok(())
    }
}

impl Hold {
    pub fn id(&self) -> &str {
        &self.volume.record.id
    }

    pub fn writes(&self) -> bool {
        self.volume.record.mode == VolumeMode::Exclusive && lock(&self.volume.users).is_some()
    }

    pub fn drive_at(&self, path: &str) -> Result<Drive> {
        let VolumeRecord { id, name, .. } = self.volume.record.clone();
        Ok(Drive { volume: Some(VolumeRef { id, name }), ..Drive::new(path, !self.writes(), None)? })
    }

    /// The volume as it was last committed.
    pub async fn disk(&self) -> Result<Stack> {
        self.volume.disk().await
    }

    /// Makes `disk` the volume's contents, on the host's disk. It holds all uppers before the one at `open_upper`.
    /// Must run to its end.
    pub async fn commit(&self, disk: &Stack, open_upper: Option<u64>) -> Result<()> {
        let mut contents = self.volume.contents.lock().await;
        let writer = if let User::Sandbox(id) = &self.user { Some(id.as_str()) } else { None };
        if contents.disk.as_ref() != Some(disk) {
            contents.attendant = None;
        }
        self.volume.store(&mut contents, disk, writer, open_upper.map(|position| position - 1)).await
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.volume.is_attached.store(false, Ordering::SeqCst);
        if let Some(users) = lock(&self.volume.users).as_mut()
            && let Some(place) = users.iter().position(|user| *user == self.user)
        {
            users.swap_remove(place);
        }
    }
}

/// A handle to the node's volumes.
#[derive(Clone)]
pub struct Volumes(pub(crate) Arc<Services>);

impl Volumes {
    /// The volume with this ID or name.
    pub fn get(&self, reference: &str) -> Result<Arc<Volume>> {
        self.0.volumes.get(reference)
    }

    /// Every volume, in no order.
    pub fn all(&self) -> Vec<Arc<Volume>> {
        let volumes = lock(&self.0.volumes.volumes);
        volumes
            .iter()
            .filter(|(key, volume)| **key == volume.record.id)
            .map(|(_, volume)| volume.clone())
            .collect()
    }

    /// Says what stands in the way of giving a new volume this name.
    pub fn check_name(&self, name: &str) -> Result<()> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return Err(Error::Invalid(format!(
                "a volume's name is 1 to {MAX_NAME_BYTES} letters, digits, '-' and '_', not {name:?}"
            )));
        }
        self.get(name).map_or(Ok(()), |_| Err(Error::Conflict(format!("volume '{name}' exists already"))))
    }

    /// A disk that holds an empty file system.
    pub async fn empty_disk(&self, bytes: u64) -> Result<Stack> {
        let store = self.0.volumes.archive.store().clone();
        blocking(move || {
            let layer = store.create_layer()?;
            aenv_image::empty_disk(bytes, &layer.open_writer(false)?)?;
            Ok(layer.seal()?)
        })
        .await
    }

    /// Makes a volume of a disk that holds an ext4 file system. No data is copied.
    pub async fn create(&self, name: &str, mode: VolumeMode, disk: Stack) -> Result<Arc<Volume>> {
        let bytes = disk.last().map_or(0, |top| top.virtual_size());
        let (name, token) = (name.to_owned(), Secret::generate());
        let record = VolumeRecord {
            id: new_id(),
            name,
            mode,
            bytes,
            created_at: now(),
            token,
            writer: None,
            chain_position: 0,
        };
        self.0.launcher.admission.disk.check()?;
        let volumes = self.clone();
        to_the_end(async move {
            let index = &volumes.0.volumes;
            let _turn = index.naming.lock().await;
            volumes.check_name(&record.name)?;
            volumes.register(&record).await?;
            let volume = Volume::new(record, index.archive.clone())?;
            volume.store(&mut *volume.contents.lock().await, &disk, None, None).await?;
            index.insert(volume.clone());
            index.archive.sync(&volume.record.id).await?;
            Ok(volume)
        })
        .await
    }

    /// A volume's disk as it is now, with all that a running sandbox has written to it.
    pub async fn disk_of(&self, volume: &Arc<Volume>) -> Result<Stack> {
        if let Some(writer) = self.writer_of(volume) {
            match writer.run(Operation::SaveVolumes).await {
                // Its end has saved the volume.
                Ok(_) | Err(Error::NoSandbox { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        volume.disk().await
    }

    /// Waits until a volume, as it is now, is in the repository.
    pub async fn wait_stored(&self, volume: &Arc<Volume>) -> Result<()> {
        self.disk_of(volume).await?;
        volume.archive.wait_stored(&volume.record.id).await
    }

    fn writer_of(&self, volume: &Volume) -> Option<crate::Sandbox> {
        let id = (volume.record.mode == VolumeMode::Exclusive).then(|| volume.holders().pop())??;
        self.0.registry.get(&id).ok()
    }

    /// Deletes a volume that nobody uses. Its clones, and snapshots that have it, stay whole.
    pub async fn delete(&self, reference: &str) -> Result<()> {
        let (volumes, reference) = (self.clone(), reference.to_owned());
        to_the_end(async move {
            let volume = match volumes.find(&reference).await {
                Err(Error::VolumeLost(_)) => return volumes.write_off(&reference).await,
                found => found?,
            };
            let _turn = volumes.0.volumes.naming.lock().await;
            volumes.part_with(&volume, |_| true, volumes.unregister(&volume)).await
        })
        .await
    }

    /// Removes a volume from this node once `last_step` has succeeded, unless a user stands in the way.
    async fn part_with(
        &self,
        volume: &Arc<Volume>,
        is_obstacle: impl Fn(&User) -> bool,
        last_step: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        {
            let mut users = lock(&volume.users);
            let present = users.as_ref().ok_or_else(|| Error::NoVolume(volume.record.name.clone()))?;
            if let Some(user) = present.iter().find(|user| is_obstacle(user)) {
                return Err(volume.in_use(user));
            }
            *users = None;
        }
        let parted = async {
            last_step.await?;
            self.0.volumes.remove(volume).await
        };
        parted.await.inspect_err(|_| *lock(&volume.users) = Some(Vec::new()))
    }
}
