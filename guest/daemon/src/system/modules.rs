//! The kernel's modules: the few that a boot needs, and all others on demand.
//!
//! The others are on a read-only disk that all guests share. It has its own `modprobe`, which the kernel
//! runs when it lacks a driver, so the image needs none.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags};

use super::{devices, mounts};

/// Under `/dev`, so that mounting it writes nothing to the root disk. The disk's `modprobe` names this path.
const MOUNT_POINT: &str = "/dev/.modules";

/// Loads those in the initramfs. They are the default kernel's; another refuses them, and has what it needs
/// built in.
pub fn load_for_boot() {
    let mut modules: Vec<_> =
        fs::read_dir("/modules").into_iter().flatten().flatten().map(|e| e.path()).collect();
    modules.sort();
    for module in modules {
        match File::open(&module).and_then(|file| Ok(rustix::system::finit_module(file, c"", 0)?)) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::Unsupported => break,
            Err(error) => eprintln!("aenv-guest: skipping {}: {error}", module.display()),
        }
    }
    // This only frees their memory.
    let _ = fs::remove_dir_all("/modules");
}

/// The name of the disk with the modules, if the guest has one. No other disk is read-only.
pub fn find_disk() -> Option<String> {
    let mut disks = fs::read_dir("/sys/block").ok()?.flatten();
    let disk = disks.find(|disk| fs::read(disk.path().join("ro")).is_ok_and(|flag| flag == b"1\n"))?;
    disk.file_name().into_string().ok()
}

/// Has the kernel load modules from `disk`. With `for_image`, the image's own tools find them too.
pub fn offer(disk: &str, for_image: bool) -> Result<()> {
    mounts::mount(&format!("/dev/{disk}"), MOUNT_POINT, "ext4", MountFlags::RDONLY, c"")?;
    let usual = format!("/lib/modules/{}", rustix::system::uname().release().to_string_lossy());
    let own = format!("{MOUNT_POINT}{usual}");
    if !Path::new(&own).exists() {
        rustix::mount::unmount(MOUNT_POINT, UnmountFlags::empty())?;
        anyhow::bail!("they are another kernel's: there is no {usual}");
    }
    fs::write("/proc/sys/kernel/modprobe", format!("{MOUNT_POINT}/modprobe"))?;
    devices::add_nodes(&fs::read_to_string(format!("{own}/modules.devname"))?)?;
    if for_image {
        fs::create_dir_all(&usual).with_context(|| format!("creating {usual}"))?;
        rustix::mount::mount_bind(&own, &usual).with_context(|| format!("mounting {usual}"))?;
    }
    Ok(())
}
