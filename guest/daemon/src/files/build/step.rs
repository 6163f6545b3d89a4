//! `/build/prepare` and `/build/settle`: the mounts and the network of one RUN, and undoing them.
//!
//! Nothing of a mount stays on the root disk, not even the directory that it was mounted on. All of this runs
//! on the thread that starts commands, since they inherit their network namespace from it.

use std::cell::RefCell;
use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use aenv_guest_protocol::build::{DRIVES, Mounted, Preparation};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{Pid, Signal};
use rustix::thread::UnshareFlags;

use super::resolve;
use crate::error::{AtPath, Result};

/// A change that lasts for one RUN.
enum Change {
    Created(PathBuf),
    Mounted(PathBuf),
    /// Holds the namespace that was left.
    LeftNetwork(File),
}

thread_local! {
    static CHANGES: RefCell<Vec<Change>> = RefCell::default();
}

fn note(change: Change) {
    CHANGES.with_borrow_mut(|changes| changes.push(change));
}

pub fn prepare(preparation: &Preparation) -> Result<()> {
    for (target, mounted) in &preparation.mounts {
        mount(&resolve(Path::new("/"), Path::new(target))?, mounted)?;
    }
    if let Some(workdir) = &preparation.workdir {
        fs::create_dir_all(workdir).at(Path::new(workdir))?;
    }
    // Or `find / -delete` would reach the other stages and the caches.
    if Path::new(DRIVES).exists() {
        mount_tmpfs(Path::new(DRIVES), MountFlags::RDONLY, "mode=755")?;
    }
    if preparation.is_offline {
        leave_network()?;
    }
    Ok(())
}

/// Ends what a step left running, and undoes its preparation.
pub fn settle() -> Result<()> {
    // For PID 1 this is every other process. There may be none.
    let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
    for change in CHANGES.take().into_iter().rev() {
        match change {
            // The command may have unmounted it.
            Change::Mounted(path) => drop(rustix::mount::unmount(path, UnmountFlags::DETACH)),
            // A directory stays if the command has put something in it.
            Change::Created(path) => drop(fs::remove_dir(&path).or_else(|_| fs::remove_file(&path))),
            Change::LeftNetwork(namespace) => {
                rustix::thread::move_into_link_name_space(namespace.as_fd(), None)
                    .map_err(io::Error::from)?;
            }
        }
    }
    Ok(())
}

fn mount(target: &Path, mounted: &Mounted) -> Result<()> {
    match mounted {
        Mounted::Bind { root, path, is_read_only } => {
            let source = resolve(Path::new(root), Path::new(path))?;
            make_mount_point(target, fs::metadata(&source).at(Path::new(path))?.is_dir())?;
            bind(&source, target, *is_read_only)
        }
        Mounted::Tmpfs { bytes, is_read_only } => {
            let access = if *is_read_only { MountFlags::RDONLY } else { MountFlags::empty() };
            let size = if *bytes == 0 { String::new() } else { format!("size={bytes}") };
            mount_tmpfs(target, access | MountFlags::NOSUID, &size)
        }
        Mounted::File { base64, access } => {
            // Each has a tmpfs of its own, which lasts as long as the mount of the file.
            let directory = Path::new(DRIVES).join("file");
            let (file, contents) = (directory.join("file"), BASE64_STANDARD.decode(base64));
            mount_tmpfs(&directory, MountFlags::empty(), "mode=700")?;
            fs::write(&file, contents.map_err(io::Error::other)?)?;
            chown(&file, Some(access.uid), Some(access.gid))?;
            fs::set_permissions(&file, Permissions::from_mode(access.mode))?;
            make_mount_point(target, false)?;
            bind(&file, target, true)
        }
    }
}

fn make_mount_point(path: &Path, is_directory: bool) -> Result<()> {
    for missing in Vec::from_iter(path.ancestors().take_while(|path| !path.exists())).into_iter().rev() {
        let is_file = missing == path && !is_directory;
        if is_file { File::create(missing).map(drop) } else { fs::create_dir(missing) }.at(missing)?;
        note(Change::Created(missing.into()));
    }
    Ok(())
}

fn mount_tmpfs(target: &Path, flags: MountFlags, options: &str) -> Result<()> {
    make_mount_point(target, true)?;
    let options = CString::new(options).map_err(io::Error::other)?;
    rustix::mount::mount("tmpfs", target, "tmpfs", flags, &*options).at(target)?;
    note(Change::Mounted(target.into()));
    Ok(())
}

fn bind(source: &Path, target: &Path, is_read_only: bool) -> Result<()> {
    rustix::mount::mount_bind(source, target).at(target)?;
    note(Change::Mounted(target.into()));
    if is_read_only {
        rustix::mount::mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, c"").at(target)?;
    }
    Ok(())
}

#[allow(unsafe_code)]
fn leave_network() -> Result<()> {
    note(Change::LeftNetwork(File::open("/proc/thread-self/ns/net")?));
    // SAFETY: only unsharing the table of descriptors is unsafe, and this flag does not.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.map_err(io::Error::from)?;
    crate::system::raise_loopback()?;
    // A sysfs lists the interfaces of the namespace in which it was mounted.
    let sys = Path::new("/sys");
    rustix::mount::mount("sysfs", sys, "sysfs", MountFlags::NOSUID | MountFlags::NODEV, c"").at(sys)?;
    note(Change::Mounted(sys.into()));
    Ok(())
}
