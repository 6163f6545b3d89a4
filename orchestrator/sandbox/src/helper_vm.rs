//! Guests that serve a volume's files while no sandbox has it for writing, since the host mounts none.
//!
//! A helper VM is a guest of `base` with the volume as its one drive. It is started for a request, and ended soon
//! after the last. It is used only while the volume is what it started with or last committed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_catalog::{Attachment, BASE, Snapshots, Volume};
use aenv_common::{KeyedMutex, lock};
use aenv_guest_protocol::{Init, Mount, Request};
use aenv_store::{Scope, Stack};
use aenv_types::Egress;

use crate::control;
use crate::error::{Error, Result};
use crate::guest_client::GuestClient;
use crate::instance::Instance;
use crate::launcher::Launcher;
use crate::machine::AfterCapture;

/// A helper VM is ended once it has been unused for between one and two of these.
const LINGER: Duration = Duration::from_secs(10);

/// A volume's helper VM. It is locked while that starts or commits.
type Slot = tokio::sync::Mutex<Option<Arc<HelperVm>>>;

pub(crate) struct HelperVm {
    pub client: GuestClient,
    instance: tokio::sync::Mutex<Instance>,
    disk: Mutex<Stack>,
    is_used: AtomicBool,
}

pub(crate) struct HelperVms {
    launcher: Arc<Launcher>,
    snapshots: Arc<Snapshots>,
    /// By the volume's ID.
    slots: KeyedMutex<String, Slot>,
}

impl HelperVms {
    pub fn new(launcher: Arc<Launcher>, snapshots: Arc<Snapshots>) -> HelperVms {
        HelperVms { launcher, snapshots, slots: KeyedMutex::default() }
    }

    pub async fn get(&self, volume: &Arc<Volume>) -> Result<Arc<HelperVm>> {
        let slot = self.slots.of(volume.record.id.clone());
        let mut current = slot.lock().await;
        let disk = volume.disk().await?;
        current.take_if(|helper| *lock(&helper.disk) != disk);
        if let Some(helper) = &*current {
            helper.is_used.store(true, Ordering::Relaxed);
            return Ok(helper.clone());
        }
        let mut snapshot = self.snapshots.snapshot_to_start(&*self.snapshots.resolve(BASE)?).await?;
        snapshot.disks.push(disk.clone());
        let permit = self.launcher.admission.acquire()?;
        let mut instance = self.launcher.restore_internal(snapshot, &Egress::closed(), permit).await?;
        let mounts = vec![Mount { path: "/mnt".into(), ..Mount::default() }];
        instance.ask(&Request::Init(Init { mounts, ..control::nobody() })).await?;
        let client = instance.client.clone();
        let helper =
            Arc::new(HelperVm { client, instance: instance.into(), disk: disk.into(), is_used: true.into() });
        tokio::spawn(end_when_unused(slot.clone(), Arc::downgrade(&helper)));
        Ok(current.insert(helper).clone())
    }

    /// Makes what a helper VM has written the volume's contents. Must run to its end.
    pub async fn commit(&self, helper: &Arc<HelperVm>, upload: &Attachment) -> Result<()> {
        let slot = self.slots.of(upload.id().to_owned());
        let current = slot.lock().await;
        // A successor has started from the volume as it was without this write.
        if !current.as_ref().is_some_and(|current| Arc::ptr_eq(current, helper)) {
            return Err(Error::Guest("another request to the volume failed; send this one again".into()));
        }
        let mut instance = helper.instance.lock().await;
        instance.ask(&Request::SyncDrives).await?;
        let disk =
            instance.capture(Scope::DiskOnly, AfterCapture::Resume).await?.disks.pop().unwrap_or_default();
        upload.commit(&disk, None).await?;
        *lock(&helper.disk) = disk;
        Ok(())
    }

    /// Uses a volume's helper VM no more: any, or `only` this one.
    pub async fn end(&self, volume: &Volume, only: Option<&Arc<HelperVm>>) {
        let slot = self.slots.of(volume.record.id.clone());
        slot.lock().await.take_if(|current| only.is_none_or(|only| Arc::ptr_eq(only, current)));
    }
}

async fn end_when_unused(slot: Arc<Slot>, helper: Weak<HelperVm>) {
    while helper.strong_count() > 0 {
        tokio::time::sleep(LINGER).await;
        slot.lock().await.take_if(|current| {
            let is_ours = std::ptr::eq(Arc::as_ptr(current), helper.as_ptr());
            is_ours && Arc::strong_count(current) == 1 && !current.is_used.swap(false, Ordering::Relaxed)
        });
    }
}
