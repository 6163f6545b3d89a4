//! Emptying the journal of an ext4 file system, so that whoever mounts a capture of it has nothing to replay.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use super::check;

const EXT4_IOC_CHECKPOINT: libc::Ioctl = 0x4004_662B;
const CHECKPOINT_ZEROOUT: u32 = 2;

/// `root` is any file of the file system. With `zeroes`, the journal's old contents are also overwritten.
pub fn empty_journal(root: &File, zeroes: bool) -> io::Result<()> {
    let flags = if zeroes { CHECKPOINT_ZEROOUT } else { 0 };
    // SAFETY: the request reads 32 bits of flags.
    match check(unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_CHECKPOINT, &raw const flags) }) {
        // It has no journal.
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        emptied => emptied,
    }
}
