//! A volume: a disk stack with a life of its own.
//!
//! Whoever mounts a volume starts from its stack, and writes to an upper of its own like any disk's. So a volume
//! changes only when an [`Attachment`] commits a new stack, and at most one user has one that may.
//!
//! A running guest's flushes go to the uppers in the volume's [`UpperChain`], and a commit takes those in. Any that
//! are left when the guest is gone are replayed before the volume is next used.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use aenv_common::{blocking, describe, lock, to_the_end};
use aenv_store::{Layer, Snapshot, Stack, UpperChain};
use aenv_types::{Drive, Secret, Time, VolumeRef, new_id, now};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::table::{Durability, Table};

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
    /// In its file: the sandbox that saved it last, and that may have it mounted while paused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub writer: Option<String>,
    /// In its file: the position of the last upper that its stack has taken in.
    #[serde(default)]
    pub chain_position: u64,
}

impl VolumeRecord {
    /// That of a new volume with this disk.
    pub fn new(name: &str, mode: VolumeMode, disk: &Stack) -> VolumeRecord {
        let (id, name, bytes) = (new_id(), name.to_owned(), disk.last().map_or(0, Layer::virtual_size));
        let token = Secret::generate();
        VolumeRecord { id, name, mode, bytes, created_at: now(), token, writer: None, chain_position: 0 }
    }
}

/// Who has attached a volume.
#[derive(Clone, PartialEq)]
pub enum VolumeUser {
    /// The running or paused sandbox with this ID.
    Sandbox(String),
    /// A write through the content API.
    Upload,
}

#[derive(Default)]
struct Users {
    attached: Vec<VolumeUser>,
    /// Whether it takes no more users and no more commits.
    is_closed: bool,
    /// Whether it has become another node's, though it had users here.
    is_lost: bool,
}

#[derive(Default)]
struct Contents {
    /// Read at its first use.
    disk: Option<Stack>,
    chain_position: u64,
}

/// One volume.
pub struct Volume {
    /// What is known about it.
    pub record: VolumeRecord,
    table: Table,
    users: Mutex<Users>,
    contents: tokio::sync::Mutex<Contents>,
    chain: UpperChain,
    /// Whether the uppers in its chain are those of a sandbox that lives.
    has_guest: AtomicBool,
}

/// A use of a volume, until this is dropped.
pub struct Attachment {
    volume: Arc<Volume>,
    user: VolumeUser,
}

impl Volume {
    pub(crate) fn new(record: VolumeRecord, table: Table) -> Result<Arc<Volume>> {
        Ok(Arc::new(Volume {
            chain: table.store().upper_chain(&record.id, record.chain_position)?,
            contents: Contents { disk: None, chain_position: record.chain_position }.into(),
            record,
            table,
            users: Mutex::default(),
            has_guest: false.into(),
        }))
    }

    /// The IDs of the running and paused sandboxes that have it mounted.
    pub fn holders(&self) -> Vec<String> {
        let id = |user: &VolumeUser| if let VolumeUser::Sandbox(id) = user { Some(id.clone()) } else { None };
        lock(&self.users).attached.iter().filter_map(id).collect()
    }

    /// What all that has been written to it would survive.
    pub fn durability(&self) -> Durability {
        // In this order, since a commit moves writes from the one to the other.
        if self.chain.has_writes() { Durability::Local } else { self.table.durability(&self.record.id) }
    }

    /// Waits until it is in the repository, as it was last committed.
    pub async fn wait_stored(&self) -> Result<()> {
        self.table.wait_stored(&self.record.id).await
    }

    /// Whether a guest that is gone has flushed what is not committed.
    pub(crate) fn needs_replay(&self) -> bool {
        !self.has_guest.load(Ordering::SeqCst) && self.chain.has_writes()
    }

    fn missing(&self) -> Error {
        Error::NoVolume(self.record.name.clone())
    }

    fn check_users(&self, users: &Users, is_obstacle: impl Fn(&VolumeUser) -> bool) -> Result<()> {
        let name = self.record.name.clone();
        // All users are of one kind.
        match users.attached.first().filter(|user| is_obstacle(user)) {
            _ if users.is_closed => Err(self.missing()),
            Some(VolumeUser::Sandbox(id)) => Err(Error::VolumeMounted { name, sandbox: id.clone() }),
            Some(VolumeUser::Upload) => Err(Error::VolumeBusy(name)),
            None => Ok(()),
        }
    }

    /// Gives it a user, if it can have one more.
    pub fn attach(self: &Arc<Self>, user: VolumeUser) -> Result<Attachment> {
        let mut users = lock(&self.users);
        self.check_users(&users, |other| match (&user, other) {
            (VolumeUser::Sandbox(_), VolumeUser::Sandbox(_)) => self.record.mode != VolumeMode::ReadOnly,
            // Uploads all go through one guest.
            _ => user != *other,
        })?;
        users.attached.push(user.clone());
        Ok(Attachment { volume: self.clone(), user })
    }

    /// Has it take no more users, unless one stands in the way.
    pub(crate) fn close(&self, is_obstacle: impl Fn(&VolumeUser) -> bool) -> Result<()> {
        let mut users = lock(&self.users);
        self.check_users(&users, is_obstacle).map(|()| users.is_closed = true)
    }

    pub(crate) fn reopen(&self) {
        lock(&self.users).is_closed = false;
    }

    pub(crate) fn mark_lost(&self) {
        let mut users = lock(&self.users);
        (users.is_closed, users.is_lost) = (true, true);
    }

    /// Writes its first record.
    pub(crate) async fn initialize(&self, disk: &Stack) -> Result<()> {
        self.store(&mut *self.contents.lock().await, disk, None, None).await
    }

    /// Removes the record of a volume that is closed.
    pub(crate) async fn erase(&self) -> Result<()> {
        let mut contents = self.contents.lock().await;
        // In this order, or its uppers could be replayed over what another node has made of it.
        let chain = self.chain.clone();
        blocking(move || chain.close()).await?;
        self.table.remove(&self.record.id).await.map(|()| *contents = Contents::default())
    }

    /// Its stack as last committed, with all that a guest which is gone had flushed.
    pub async fn disk(self: &Arc<Self>) -> Result<Stack> {
        let volume = self.clone();
        to_the_end(async move { volume.load().await }).await
    }

    async fn load(&self) -> Result<Stack> {
        let mut contents = self.contents.lock().await;
        if contents.disk.is_none() {
            contents.disk = self.table.snapshot(&self.record.id).await?.disks.pop();
        }
        let mut disk = contents.disk.clone().ok_or_else(|| self.missing())?;
        if self.needs_replay() {
            let (chain, bytes, position) = (self.chain.clone(), self.record.bytes, self.chain.last());
            disk.extend(blocking(move || chain.replay(bytes)).await?);
            self.store(&mut contents, &disk, None, Some(position)).await?;
        }
        Ok(disk)
    }

    /// `disk` has taken in the chain's uppers up to `position`, if that has moved.
    async fn store(
        &self,
        contents: &mut Contents,
        disk: &Stack,
        writer: Option<&str>,
        position: Option<u64>,
    ) -> Result<()> {
        if lock(&self.users).is_closed {
            return Err(self.missing());
        }
        let chain_position = contents.chain_position.max(position.unwrap_or(0));
        if contents.disk.as_ref() != Some(disk) {
            let record =
                VolumeRecord { writer: writer.map(Into::into), chain_position, ..self.record.clone() };
            self.table.put(&self.record.id, &record, Snapshot::of_disks(0, 0, vec![disk.clone()])).await?;
        }
        *contents = Contents { disk: Some(disk.clone()), chain_position };
        self.chain.release(chain_position);
        Ok(())
    }
}

impl Attachment {
    /// The volume's ID.
    pub fn id(&self) -> &str {
        &self.volume.record.id
    }

    /// Whether a sandbox's writes go into the volume.
    pub fn writes(&self) -> bool {
        self.volume.record.mode == VolumeMode::Exclusive && !lock(&self.volume.users).is_closed
    }

    /// Whether another node has taken a volume that this one wrote to.
    pub fn is_lost(&self) -> bool {
        self.volume.record.mode == VolumeMode::Exclusive && lock(&self.volume.users).is_lost
    }

    /// The volume as a sandbox's drive.
    pub fn drive_at(&self, path: &str) -> Result<Drive> {
        let VolumeRecord { id, name, .. } = self.volume.record.clone();
        Ok(Drive { volume: Some(VolumeRef { id, name }), ..Drive::new(path, !self.writes(), None)? })
    }

    /// See [`Volume::disk`].
    pub async fn disk(&self) -> Result<Stack> {
        self.volume.disk().await
    }

    /// Whether a sandbox whose own copy of the volume is `disk` would undo nobody's writes by committing it.
    pub async fn is_included_in(&self, disk: &Stack) -> Result<bool> {
        Ok(self.disk().await?.last().is_none_or(|top| disk.contains(top)))
    }

    /// Makes `disk` the volume's contents, on the host's disk. It holds all uppers before the one at `open_upper`.
    /// Must run to its end.
    pub async fn commit(&self, disk: &Stack, open_upper: Option<u64>) -> Result<()> {
        let mut contents = self.volume.contents.lock().await;
        let writer = if let VolumeUser::Sandbox(id) = &self.user { Some(id.as_str()) } else { None };
        self.volume.store(&mut contents, disk, writer, open_upper.map(|position| position - 1)).await
    }

    /// Where a guest's flushes go.
    pub fn chain(&self) -> &UpperChain {
        &self.volume.chain
    }

    /// Makes the volume `disk`, on which a guest is about to start. Must run to its end.
    pub async fn begin_guest(&self, disk: &Stack) -> Result<()> {
        if self.disk().await? != *disk {
            self.commit(disk, None).await?;
        }
        self.volume.has_guest.store(true, Ordering::SeqCst);
        Ok(())
    }

    /// For a sandbox that an earlier server left: running, with its upper at `position`, or else paused. Later
    /// uppers are those of a start that was cut short.
    pub async fn adopt_guest(&self, position: Option<u64>) {
        self.volume.has_guest.store(true, Ordering::SeqCst);
        let chain = self.chain().clone();
        if let Err(error) = blocking(move || chain.discard_after(position.unwrap_or(0))).await {
            tracing::error!(
                "a power cut could bring back writes of a guest that never started: {}",
                describe(&error)
            );
        }
    }

    /// The guest will never run again, and has written nothing since the last commit.
    pub fn release_uppers(&self) {
        self.chain().release(self.chain().last());
    }

    /// The guest has died. Takes in what it had flushed.
    pub async fn recover(&self) -> Result<()> {
        self.volume.has_guest.store(false, Ordering::SeqCst);
        self.disk().await.map(drop)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.volume.has_guest.store(false, Ordering::SeqCst);
        let attached = &mut lock(&self.volume.users).attached;
        if let Some(place) = attached.iter().position(|user| *user == self.user) {
            attached.swap_remove(place);
        }
    }
}
