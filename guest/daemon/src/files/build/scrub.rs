//! Clearing a disk of all that is in none of its files, before it leaves the node as an image.
#![allow(unsafe_code)]

use std::fs::{self, File, FileTimes};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;
use rustix::mount::MountFlags;

use crate::system::{OldContents, check, empty_journal};

const FITRIM: libc::Ioctl = 0xC018_5879;
const CAPABILITY: &str = "security.capability";
const BLOCK: u64 = 4096;

/// Discards the free blocks of the ext4 file system at `root`, zeroes its journal, and leaves it clean.
pub fn scrub(root: &Path) -> io::Result<()> {
    // Whoever runs the image must not trust this node.
    crate::trust::remove(root)?;
    let mut pending = vec![root.to_owned()];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory)? {
            let (entry, kind) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))?;
            if kind.is_dir() {
                pending.push(entry);
            } else if kind.is_file() {
                free_unwritten(&entry)
                    .map_err(|error| io::Error::other(format!("{}: {error}", entry.display())))?;
            }
        }
    }
    let disk = File::open(root)?;
    rustix::fs::syncfs(&disk)?;
    let mut whole = [0u64, u64::MAX, 0];
    // SAFETY: the request reads and writes a `fstrim_range`, which is three 64-bit numbers.
    check(unsafe { libc::ioctl(disk.as_raw_fd(), FITRIM, &raw mut whole) })?;
    empty_journal(&disk, OldContents::Zeroed)?;
    Ok(rustix::mount::mount_remount(root, MountFlags::RDONLY, c"")?)
}

/// Blocks that a file has allocated and never written read as zeros, yet still hold what was there before.
fn free_unwritten(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let (mut holes, mut at, mut data_bytes) = (Vec::new(), 0, 0);
    while at < metadata.len() {
        let hole = seek(&file, SeekFrom::Hole(at))?;
        data_bytes += (hole - at).next_multiple_of(BLOCK);
        at = match seek(&file, SeekFrom::Data(hole)) {
            Err(Errno::NXIO) => metadata.len(),
            data => data?,
        };
        holes.extend((at > hole).then_some((hole, at.next_multiple_of(BLOCK) - hole)));
    }
    if metadata.blocks() * 512 <= data_bytes {
        return Ok(());
    }
    let file = match File::options().write(true).open(path) {
        // It is immutable, or can only be appended to.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(()),
        file => file?,
    };
    // Any change drops a file's capabilities.
    let mut capability = [0; 64];
    let len = rustix::fs::fgetxattr(&file, CAPABILITY, &mut capability).ok();
    for (offset, len) in holes {
        fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len)?;
    }
    // This frees what lies beyond its end.
    file.set_len(metadata.len())?;
    len.map_or(Ok(()), |len| {
        rustix::fs::fsetxattr(&file, CAPABILITY, &capability[..len], rustix::fs::XattrFlags::empty())
    })?;
    file.set_times(FileTimes::new().set_modified(metadata.modified()?))
}
