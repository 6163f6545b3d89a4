//! The disks after the root: finding those that a restored guest was given, and mounting them.
//!
//! Disks are only ever added, so the one at position N is always the same `/dev/vdX`: the Nth after the root
//! that is not the disk of modules. Each one's root is held open, and is reached through that whatever the sandbox mounts over it.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;

use aenv_guest_protocol::Mount;
use anyhow::{Context, Result};
use rustix::mount::MountFlags;

use super::{Machine, mounts};

const PLATFORM_DEVICES: &str = "/sys/bus/platform/devices";
const BIND: &str = "/sys/bus/platform/drivers/virtio-mmio/bind";

/// The roots of the disks that are mounted.
#[derive(Default)]
pub struct Drives(RefCell<Vec<Arc<File>>>);

impl Drives {
    /// Mounts those of `wanted` that are new. Outside a guest, each path stands for its disk.
    pub async fn mount(&self, wanted: &[Mount], machine: Option<&Machine>) -> io::Result<()> {
        let mounted = self.0.borrow().len();
        for (position, mount) in wanted.iter().cloned().enumerate().skip(mounted) {
            let device = machine.map(|machine| device_at(position, machine.modules_disk.as_deref()));
            let work = move || match device {
                Some(device) => {
                    mount_disk(&device, &mount).map_err(|error| io::Error::other(format!("{error:#}")))
                }
                None => File::open(&mount.path),
            };
            let root = tokio::task::spawn_blocking(work).await??;
            self.0.borrow_mut().push(Arc::new(root));
        }
        Ok(())
    }

    pub fn root(&self, position: usize) -> Option<Arc<File>> {
        self.0.borrow().get(position).cloned()
    }

    pub async fn sync(&self) -> io::Result<()> {
        let roots = self.0.borrow().clone();
        Ok(tokio::task::spawn_blocking(move || roots.iter().try_for_each(rustix::fs::syncfs)).await??)
    }
}

fn device_at(position: usize, modules_disk: Option<&str>) -> String {
    let mut names =
        ('b'..='z').map(|letter| format!("vd{letter}")).filter(|name| Some(&**name) != modules_disk);
    format!("/dev/{}", names.nth(position).unwrap_or_default())
}

fn mount_disk(device: &str, mount: &Mount) -> Result<File> {
    probe_until(Path::new(device)).with_context(|| format!("looking for {device}"))?;
    let access = if mount.read_only { MountFlags::RDONLY } else { MountFlags::empty() };
    mounts::mount_disk(device, &mount.path, access)?;
    let root = File::open(&mount.path).with_context(|| format!("opening {}", mount.path))?;
    if let Some(sub_path) = &mount.sub_path {
        rustix::mount::mount_bind(Path::new(&mount.path).join(sub_path), &mount.path)
            .with_context(|| format!("mounting the disk's {sub_path} on {}", mount.path))?;
    }
    Ok(root)
}

/// The kernel knows every slot from its boot, and passed over those that were empty then.
fn probe_until(device: &Path) -> io::Result<()> {
    let mut slots: Vec<_> = fs::read_dir(PLATFORM_DEVICES)?.flatten().collect();
    slots.retain(|slot| slot.file_name().as_encoded_bytes().starts_with(b"LNRO0005:"));
    slots.sort_by_key(fs::DirEntry::file_name);
    for slot in slots.iter().filter(|slot| !slot.path().join("driver").exists()) {
        if device.exists() {
            break;
        }
        fs::write(BIND, slot.file_name().as_encoded_bytes())?;
    }
    Ok(())
}
