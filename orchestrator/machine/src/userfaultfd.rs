//! Making a child wait for the pages of a layer that is still being written.
//!
//! The server holds the child's userfaultfd and does the registering, so that no VMM is ever allowed
//! that request. When the last copy is closed, missing pages read as zeros: it is therefore kept
//! until the layer is whole or the child is dead.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use aenv_vmm_protocol::{PageRun, side_channel};

const UFFD_API: u64 = 0xAA;
const UFFDIO_API: libc::Ioctl = 0xC018_AA3F;
const UFFDIO_REGISTER: libc::Ioctl = 0xC020_AA00;
const MODE_MISSING: u64 = 1;

pub struct Userfaultfd {
    fd: OwnedFd,
    ram_address: u64,
}

impl Userfaultfd {
    /// Takes one from a VMM that has not yet had a guest.
    pub fn new(fd: OwnedFd, ram_address: u64) -> io::Result<Self> {
        let this = Self { fd, ram_address };
        this.request(UFFDIO_API, [UFFD_API, 0, 0, 0])?;
        Ok(this)
    }

    fn request(&self, request: libc::Ioctl, mut words: [u64; 4]) -> io::Result<()> {
        // SAFETY: both requests read and write a structure of at most four words.
        let result = unsafe { libc::ioctl(self.fd.as_raw_fd(), request, words.as_mut_ptr()) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Catches faults on the missing pages of `runs`, which must be mapped from a tmpfs file.
    pub fn catch(&self, runs: &[PageRun]) -> io::Result<()> {
        let start = |run: &PageRun| self.ram_address.saturating_add(run.offset());
        runs.iter()
            .try_for_each(|run| self.request(UFFDIO_REGISTER, [start(run), run.bytes(), MODE_MISSING, 0]))
    }

    /// Asks the writer at the end of `channel` to serve the faults.
    pub fn offer(&self, channel: impl AsFd) -> io::Result<()> {
        side_channel::serve_child(channel, self.ram_address, &self.fd)
    }
}
