//! Reading a layer without caching it a second time: the device has a page cache of its own.
//!
//! Reads are direct, unless their pages are cached already, as after a capture. Then a direct read would
//! wait for them to be written out, only to read them back.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use aenv_overlaybd::{Error, PAGE, Source};

const SYS_CACHESTAT: libc::c_long = 451;

pub struct LayerFile {
    buffered: File,
    direct: Option<File>,
}

impl LayerFile {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(path).ok();
        Ok(Self { buffered: File::open(path)?, direct })
    }

    fn has_cached_pages(&self, offset: u64, len: u64) -> bool {
        cached_pages(&self.buffered, offset, len) != Some(0)
    }
}

/// How many pages of a range are in the page cache. Linux tells from 6.5 on.
pub fn cached_pages(file: &File, offset: u64, len: u64) -> Option<u64> {
    let (range, mut counts) = ([offset, len], [0u64; 5]);
    // SAFETY: the arrays have the layouts of `struct cachestat_range` and `struct cachestat`.
    let status = unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), &range, &mut counts, 0) };
    (status == 0).then_some(counts[0])
}

impl Source for LayerFile {
    fn size(&self) -> Result<u64, Error> {
        self.buffered.size()
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        let len = buf.len() as u64;
        let aligned = (buf.as_ptr() as u64 | len | offset).is_multiple_of(PAGE);
        match &self.direct {
            Some(direct) if aligned && !self.has_cached_pages(offset, len) => direct.read_into(buf, offset),
            _ => self.buffered.read_into(buf, offset),
        }
    }
}
