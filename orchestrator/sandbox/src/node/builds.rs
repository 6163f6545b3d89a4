//! What a builder of templates needs from the node: guests to work in, and places in the catalog.

use std::sync::Arc;

use aenv_catalog::{BASE, Entry, Kind, SnapshotRecord, Snapshots};
use aenv_common::{describe, to_the_end};
use aenv_guest_protocol::boot;
use aenv_store::{Scope, Snapshot, Stack, stack_size};
use aenv_types::{Egress, GuestSetup, MAX_MOUNTS, Name, RecordingUse, Size, SizeRequest, new_id, now};
use http_body_util::Empty;

use super::Node;
use crate::build_vm::{BuildVm, drive_path, root_of};
use crate::command::Output;
use crate::error::{Error, Result};
use crate::record::Ids;

fn on_disk(disk: Stack, size: Size) -> Snapshot {
    Snapshot::of_disks(size.vcpus, size.memory_bytes(), vec![disk])
}

fn record(kind: Kind, scope: Scope, disk: &Stack, size: Size, guest: GuestSetup) -> SnapshotRecord {
    SnapshotRecord::new(new_id(), kind, scope, size, stack_size(disk), guest)
}

/// A template that is yet to be booted.
pub struct NewTemplate {
    /// A [`Kind::Template`].
    pub kind: Kind,
    /// All that it is to be called.
    pub names: Vec<Name>,
    /// Its disk.
    pub disk: Stack,
    /// Its processors and memory.
    pub size: Size,
    /// How it runs commands.
    pub guest: GuestSetup,
    /// What it may reach, and its sandboxes unless they say otherwise.
    pub egress: Egress,
    /// The recording of the build, which holds while it starts, and not for its sandboxes.
    pub recording: Option<RecordingUse>,
}

impl Node {
    /// The size that a client chose, completed from that of `base`.
    pub fn size_for(&self, request: SizeRequest) -> Result<Size> {
        Ok(request.resolve(self.snapshots().resolve(BASE)?.record.size, self.launcher().max_size)?)
    }

    /// Boots a disk, with more disks as drives. Each has a name, by which its caller knows it.
    pub async fn build_vm(
        &self,
        disk: Stack,
        drives: Vec<(String, Stack)>,
        size: Size,
        egress: &Egress,
    ) -> Result<BuildVm> {
        self.check_disk()?;
        if drives.len() > MAX_MOUNTS {
            return Err(Error::Invalid(format!(
                "a step mounts at most {MAX_MOUNTS} caches, stages and images"
            )));
        }
        let (launcher, mut disks) = (self.launcher(), on_disk(disk, size));
        let (names, drives): (Vec<_>, Vec<_>) = drives.into_iter().unzip();
        disks.disks.extend(drives);
        let instance = launcher
            .boot_internal(disks, boot::Mode::Build, egress, launcher.admission.force_acquire())
            .await?;
        BuildVm::mounting(instance, names, egress).await
    }

    /// Starts a copy of the template `base`, for its tools.
    pub async fn build_vm_of_base(&self, egress: &Egress) -> Result<BuildVm> {
        let (launcher, base) = (self.launcher(), self.snapshots().resolve(BASE)?);
        let from = self.snapshots().snapshot_to_start(&base).await?;
        let instance = launcher.restore_internal(from, egress, launcher.admission.force_acquire()).await?;
        BuildVm::mounting(instance, Vec::new(), egress).await
    }

    /// The same files on a disk that holds nothing else: no bytes of deleted files, and an empty journal.
    pub async fn scrubbed(&self, disk: Stack) -> Result<Stack> {
        let base = self.snapshots().resolve(BASE)?;
        let tools = root_of(self.snapshots().snapshot(&base).await?);
        // Nothing else bounds how many exports run at once.
        let (_permit, drives) = (self.launcher().admission.acquire()?, vec![(String::new(), disk)]);
        let mut vm = self.build_vm(tools, drives, base.record.size, &Egress::closed()).await?;
        let scrub = format!("/build/scrub?path={}", drive_path(0));
        drop(vm.call("POST", &scrub, Empty::new()).await.map_err(Error::Guest)?);
        Ok(vm.drives().await?.pop().unwrap_or_default().1)
    }

    /// An entry's root disk, with all that its guest had written.
    pub async fn disk_of(&self, entry: &Entry) -> Result<Stack> {
        let permit = || self.launcher().admission.acquire();
        self.0.templates.with_disks_synced(entry, permit).await.map(root_of)
    }

    /// Keeps a disk as the entry `id`, in place of any other.
    pub async fn cache_disk(&self, id: String, disk: Stack, guest: GuestSetup) -> Result<()> {
        self.cache_disk_as(Kind::Cached, id, disk, guest).await
    }

    /// Like [`Self::cache_disk`], but the entry is a [`Kind::Pulled`].
    pub async fn cache_pulled_disk(&self, id: String, disk: Stack, guest: GuestSetup) -> Result<()> {
        self.cache_disk_as(Kind::Pulled, id, disk, guest).await
    }

    /// The boot of the pulled disk `id` at a size, and whether the caller had to wait for it to be made. A boot is
    /// one of its disk's cached sizes, so callers share it, and it goes when the disk goes.
    pub async fn boot_image(&self, id: &str, size: Size) -> Result<(Arc<Entry>, bool)> {
        let snapshots = self.snapshots();
        if let Some(boot) = snapshots.resized(id).into_iter().find(|boot| boot.record.size == size) {
            match snapshots.snapshot_to_start(&boot).await {
                Ok(_) => return Ok((boot, false)),
                Err(error) => tracing::warn!("booting the image {id} again: {}", describe(&error)),
            }
            let snapshots = snapshots.clone();
            to_the_end(async move { snapshots.remove([boot]).await }).await?;
        }
        let (disk, permit) = (snapshots.resolve(id)?, self.launcher().admission.acquire()?);
        Ok((self.0.templates.resized(disk, size, &Egress::closed(), permit).await?, true))
    }

    async fn cache_disk_as(&self, kind: Kind, id: String, disk: Stack, guest: GuestSetup) -> Result<()> {
        let (snapshots, size) = (self.snapshots().clone(), self.size_for(SizeRequest::default())?);
        let record = SnapshotRecord { id, ..record(kind, Scope::DiskOnly, &disk, size, guest) };
        to_the_end(async move {
            snapshots.remove(snapshots.get(&record.id)).await?;
            Ok(snapshots.add(record, on_disk(disk, size)).await.map(drop)?)
        })
        .await
    }

    /// Boots a template, runs its start command, and captures it under all its names or none.
    pub async fn make_template(&self, new: NewTemplate, output: Output<'_>) -> Result<()> {
        let mut record = record(new.kind, Scope::Full, &new.disk, new.size, new.guest);
        record.egress = new.egress.clone();
        let (permit, disks) = (self.launcher().admission.force_acquire(), on_disk(new.disk, new.size));
        let egress = Egress { recording: new.recording.or(new.egress.recording.clone()), ..new.egress };
        let snapshot = self.0.templates.boot_and_capture(&mut record, disks, &egress, permit, output).await?;
        let held = self.0.naming.of(new.names.first().map(Name::to_string)).lock_owned().await;
        let adding =
            add_as(self.snapshots().clone(), self.0.drivers.ids.clone(), record, snapshot, new.names);
        to_the_end(async move { (adding.await, held).0 }).await
    }

    /// After [`Self::make_template`] was dropped: waits until it has given all these names, or never will.
    pub async fn wait_until_named(&self, names: &[Name]) {
        drop(self.0.naming.of(names.first().map(Name::to_string)).lock_owned().await);
    }

    /// Gives a template more names, all or none.
    pub async fn name_template(&self, entry: &Entry, names: Vec<Name>) -> Result<()> {
        let snapshot = self.snapshots().snapshot(entry).await?;
        to_the_end(add_as(
            self.snapshots().clone(),
            self.0.drivers.ids.clone(),
            entry.record.clone(),
            snapshot,
            names,
        ))
        .await
    }
}

/// Each name is an entry of its own, on the same layers.
async fn add_as(
    snapshots: Arc<Snapshots>,
    ids: Ids,
    record: SnapshotRecord,
    snapshot: Snapshot,
    names: Vec<Name>,
) -> Result<()> {
    let (mut added, created_at) = (Vec::new(), now());
    let add_all = async {
        for name in names {
            let (id, name) = (ids.next(), Some(name));
            let record =
                SnapshotRecord { id: id.clone(), name, is_superseded: false, created_at, ..record.clone() };
            added.push(snapshots.add(record, snapshot.clone()).await?);
            snapshots.sync(&id).await?;
        }
        Ok(())
    };
    if let Err(error) = add_all.await {
        return Ok(snapshots.remove(added).await.and(Err(error))?);
    }
    if let Err(error) = snapshots.supersede_namesakes(&added).await {
        // The new ones are on the disk, and deleting one tries again.
        tracing::warn!("an older template is not marked as such: {}", describe(&error));
    }
    snapshots.publish(&added).await;
    Ok(())
}
