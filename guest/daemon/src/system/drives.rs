//! The disks after the root: finding those that a restored guest was given, and mounting them.
//!
//! Disks are only ever added, so the one at position N is always in the Nth slot after the root's. Each one's
//! root is held open, and is reached through that whatever the sandbox mounts over it.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_guest_protocol::Mount;
use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::mount::{MountFlags, UnmountFlags};

use super::{Cgroup, Machine, mounts};

const PLATFORM_DEVICES: &str = "/sys/bus/platform/devices";
const DRIVER: &str = "/sys/bus/platform/drivers/virtio-mmio";
const ROOT_DISK: &str = "/sys/block/vda";

#[derive(Default)]
pub struct Drives {
    /// The root of each disk that has been mounted; none while it is released.
    roots: RefCell<Vec<Option<Arc<File>>>>,
    has_frozen_commands: Cell<bool>,
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?.map_err(|error| io::Error::other(format!("{error:#}")))
}

impl Drives {
    /// Mounts those of `wanted` that are new or released. Outside a guest, each path stands for its disk.
    pub async fn mount(&self, wanted: &[Mount], machine: Option<&Machine>) -> io::Result<()> {
        let (mut detached, is_guest) = (Vec::<PathBuf>::new(), machine.is_some());
        for (position, mount) in wanted.iter().cloned().enumerate() {
            let (is_mounted, is_new) = (self.root(position).is_some(), position >= self.roots.borrow().len());
            let is_detached = detached.iter().any(|path| Path::new(&mount.path).starts_with(path));
            if is_mounted && !is_detached {
                continue;
            }
            // Until now the dead mount has kept writes from the directory under it. What is inside goes with it.
            if !is_new && !is_detached {
                detached.push(mount.path.clone().into());
                let _ = is_guest.then(|| rustix::mount::unmount(&mount.path, UnmountFlags::DETACH));
            }
            let root =
                blocking(
                    move || {
                        if is_guest { mount_disk(position, &mount) } else { Ok(File::open(&mount.path)?) }
                    },
                );
            let root = Some(Arc::new(root.await?));
            let mut roots = self.roots.borrow_mut();
            if is_new { roots.push(root) } else { roots[position] = root }
        }
        if self.has_frozen_commands.take() {
            Cgroup::freeze(false);
        }
        Ok(())
    }

    /// Takes these disks from the kernel, which then shuts their file systems down.
    pub async fn release(&self, positions: Vec<usize>, machine: Option<&Machine>) -> io::Result<()> {
        for position in &positions {
            self.roots.borrow_mut().get_mut(*position).and_then(Option::take);
        }
        if machine.is_none() {
            return Ok(());
        }
        Cgroup::freeze(true);
        self.has_frozen_commands.set(true);
        blocking(move || {
            positions.into_iter().try_for_each(|position| tell_driver("unbind", &slot_of(position)?))
        })
        .await
    }

    pub fn root(&self, position: usize) -> Option<Arc<File>> {
        self.roots.borrow().get(position).cloned().flatten()
    }

    pub async fn sync(&self) -> io::Result<()> {
        let roots = self.roots.borrow().clone();
        blocking(move || Ok(roots.iter().flatten().try_for_each(rustix::fs::syncfs)?)).await
    }
}

fn mount_disk(position: usize, mount: &Mount) -> Result<File> {
    let device = device_at(position).with_context(|| format!("looking for the disk of {}", mount.path))?;
    let access = if mount.read_only { MountFlags::RDONLY } else { MountFlags::empty() };
    match mount.untrusted {
        Some(how) => mounts::mount_untrusted_disk(&device, &mount.path, access, how)?,
        None => mounts::mount_disk(&device, &mount.path, access)?,
    }
    let root = File::open(&mount.path).with_context(|| format!("opening {}", mount.path))?;
    if let Some(sub_path) = &mount.sub_path {
        // A link in it stays on the disk.
        rustix::fs::openat2(
            &root,
            sub_path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::IN_ROOT,
        )
        .and_then(|found| {
            rustix::mount::mount_bind(format!("/proc/self/fd/{}", found.as_raw_fd()), &mount.path)
        })
        .with_context(|| format!("mounting the disk's {sub_path} on {}", mount.path))?;
    }
    Ok(root)
}

/// The entries of a directory whose names begin so, in order.
fn entries(directory: &Path, prefix: &str) -> Result<Vec<PathBuf>> {
    let all = fs::read_dir(directory).with_context(|| format!("listing {}", directory.display()))?.flatten();
    let chosen = all.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
    let mut paths = Vec::from_iter(chosen.map(|entry| entry.path()));
    paths.sort();
    Ok(paths)
}

fn slot_of(position: usize) -> Result<PathBuf> {
    let root = fs::canonicalize(ROOT_DISK)?;
    let slots = entries(Path::new(PLATFORM_DEVICES), "LNRO0005:")?.into_iter();
    let mut from_root = slots.skip_while(|slot| !root.iter().any(|name| Some(name) == slot.file_name()));
    from_root.nth(position.saturating_add(1)).context("it has no slot")
}

fn tell_driver(verb: &str, slot: &Path) -> Result<()> {
    let name = slot.file_name().unwrap_or_default();
    fs::write(Path::new(DRIVER).join(verb), name.as_encoded_bytes())
        .with_context(|| format!("{verb}ing {name:?}"))
}

/// The kernel knows every slot from its boot, and passed over those that were empty then.
pub fn device_at(position: usize) -> Result<String> {
    let slot = slot_of(position)?;
    if !slot.join("driver").exists() {
        tell_driver("bind", &slot)?;
    }
    let device = entries(&slot, "virtio")?.pop().context("its slot is empty")?;
    let disk = entries(&device.join("block"), "")?.pop().context("its slot has no disk")?;
    Ok(format!("/dev/{}", disk.file_name().unwrap_or_default().display()))
}
