//! Emptying the journal of an ext4 file system, so that whoever mounts a capture of it has nothing to replay.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{Advice, fadvise};

use super::check;
use crate::image::ROOT_DISK;

const EXT4_IOC_CHECKPOINT: libc::Ioctl = 0x4004_662B;
/// Each commit takes new blocks of the journal, which stay in the guest's memory and in its layers until they are
/// discarded. That walks the whole journal, so it is not done every time.
const SYNCS_PER_DISCARD: u32 = 32;

static SYNCS: AtomicU32 = AtomicU32::new(0);

/// What becomes of the journal's old contents.
#[derive(Clone, Copy)]
pub enum OldContents {
    Stay = 0,
    Discarded = 1,
    Zeroed = 2,
}

/// Follows a sync of the root file system.
pub fn empty_root_journal() -> io::Result<()> {
    let root = File::open("/")?;
    if !(SYNCS.fetch_add(1, Ordering::Relaxed) + 1).is_multiple_of(SYNCS_PER_DISCARD) {
        return empty_journal(&root, OldContents::Stay);
    }
    let released = release_recent_blocks();
    empty_journal(&root, OldContents::Discarded).and(released)
}

/// Each CPU holds the last 16 blocks that it used. One that is discarded while it is held stays in memory until that runs short.
/// Linux makes all CPUs let go when it is asked to drop a page that is held, and the superblock's page always is.
fn release_recent_blocks() -> io::Result<()> {
    Ok(fadvise(File::open(ROOT_DISK)?, 0, NonZeroU64::new(4096), Advice::DontNeed)?)
}

/// `root` is any file of the file system.
pub fn empty_journal(root: &File, old: OldContents) -> io::Result<()> {
    let flags = old as u32;
    // SAFETY: the request reads 32 bits of flags.
    match check(unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_CHECKPOINT, &raw const flags) }) {
        // It has no journal.
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        emptied => emptied,
    }
}
