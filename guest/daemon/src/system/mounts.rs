//! Mounts the root disk and what a Linux program expects to find on top of it.

use std::ffi::CStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use aenv_guest_protocol::Untrusted;
use anyhow::{Context, Result};
use rustix::mount::MountFlags;

use super::or_log;
use crate::image::ROOT_DISK;

const NEW_ROOT: &str = "/newroot";

pub fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(target).with_context(|| format!("creating {target}"))?;
    rustix::mount::mount(source, target, kind, flags, options)
        .with_context(|| format!("mounting {source} on {target}"))
}

pub fn mount_devices() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")
}

pub fn mount_disk(device: &str, target: &str, flags: MountFlags) -> Result<()> {
    // Access times and the lazy zeroing of inode tables would fill each capture with writes nobody made.
    mount(device, target, "ext4", flags | MountFlags::NOATIME, c"noinit_itable,discard")
}

pub fn mount_untrusted_disk(device: &str, target: &str, flags: MountFlags, how: Untrusted) -> Result<()> {
    let links = if how.follows_links { MountFlags::empty() } else { MountFlags::NOSYMFOLLOW };
    let flags = flags | links | MountFlags::NOATIME | MountFlags::NODEV | MountFlags::NOSUID;
    // Its superblock may ask for a panic.
    mount(device, target, "ext4", flags, c"noinit_itable,errors=remount-ro")
}

/// The daemon stays the same process, with the initramfs's libraries still mapped.
pub fn enter_root_disk() -> Result<()> {
    mount_disk(ROOT_DISK, NEW_ROOT, MountFlags::empty())?;
    std::env::set_current_dir(NEW_ROOT)?;
    rustix::mount::mount_move(".", "/").context("moving the root")?;
    rustix::process::chroot(".").context("entering the root")?;

    let plain = MountFlags::NOSUID | MountFlags::NODEV;
    mount_devices()?;
    mount("proc", "/proc", "proc", plain, c"")?;
    mount("sysfs", "/sys", "sysfs", plain, c"")?;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", plain, c"mode=1777")?;
    // Without this option, each command would wait for an RCU grace period to join its cgroup.
    or_log("offer cgroups", mount("cgroup2", "/sys/fs/cgroup", "cgroup2", plain, c"favordynmods"));
    or_log("offer message queues", mount("mqueue", "/dev/mqueue", "mqueue", plain, c""));
    if fs::create_dir("/tmp").is_ok() {
        fs::set_permissions("/tmp", fs::Permissions::from_mode(0o1777))?;
    }
    Ok(())
}
