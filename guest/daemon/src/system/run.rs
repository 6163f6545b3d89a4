//! `/run`: a tmpfs that starts with what the image has there, and E2B's files that name the sandbox.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags};

use super::mounts;

const STAGING: &str = "/dev/.run";

/// If the image's files do not fit in memory, `/run` stays on the disk.
pub fn mount() -> Result<()> {
    fs::create_dir_all("/run")?;
    mounts::mount("tmpfs", STAGING, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;
    // Dockerfiles make directories there for their services, as in `RUN mkdir /run/sshd`.
    let moved = copy_tree(Path::new("/run/."), Path::new(STAGING))
        .and_then(|()| Ok(rustix::mount::mount_move(STAGING, "/run")?));
    if moved.is_err() {
        rustix::mount::unmount(STAGING, UnmountFlags::empty())?;
    }
    fs::remove_dir(STAGING)?;
    moved.context("copying the image's files")?;
    if fs::create_dir("/run/lock").is_ok() {
        fs::set_permissions("/run/lock", fs::Permissions::from_mode(0o1777))?;
    }
    Ok(())
}

/// Sockets and pipes are left out: no process has their other end.
fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = from.symlink_metadata()?;
    if metadata.is_dir() {
        fs::create_dir_all(to)?;
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            copy_tree(&entry.path(), &to.join(entry.file_name()))?;
        }
    } else if metadata.is_file() {
        fs::copy(from, to)?;
    } else if metadata.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else {
        return Ok(());
    }
    lchown(to, Some(metadata.uid()), Some(metadata.gid()))?;
    if metadata.is_symlink() { Ok(()) } else { fs::set_permissions(to, metadata.permissions()) }
}

/// The files in `/run/e2b`, from which a process that was started before a fork learns its present sandbox.
/// They are held open, so that a start only writes to them.
pub struct IdFiles([File; 2]);

impl IdFiles {
    pub fn create() -> io::Result<Self> {
        fs::create_dir_all("/run/e2b")?;
        fs::write("/run/e2b/.E2B_SANDBOX", "true")?;
        Ok(Self([File::create("/run/e2b/.E2B_SANDBOX_ID")?, File::create("/run/e2b/.E2B_TEMPLATE_ID")?]))
    }

    pub fn write(&self, sandbox_id: &str, template_id: &str) -> io::Result<()> {
        self.0.iter().zip([sandbox_id, template_id]).try_for_each(|(file, id)| {
            file.write_all_at(id.as_bytes(), 0)?;
            file.set_len(id.len() as u64)
        })
    }
}
