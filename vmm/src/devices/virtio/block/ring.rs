//! A drive's io_uring.
//!
//! io_uring bypasses seccomp, so the ring is made disabled and is restricted for good before it is
//! enabled: vectored reads and writes and syncs, on its registered files alone. Files on tmpfs go past it:
//! they never wait, yet it would hand each of their operations to a worker thread.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use aenv_vmm_protocol::MAX_LOWERS;
use io_uring::register::Restriction;
use io_uring::squeue::{Entry, Flags};
use io_uring::{IoUring, opcode, types};

const ENTRIES: u32 = 128;
const IORING_REGISTER_FILES_UPDATE: u8 = 6;
/// Threads that the kernel may start for I/O that would block.
const MOST_WORKERS: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Read,
    Write,
    Sync,
}

/// Its segments lie in guest memory, which stays mapped for ever.
pub struct Operation {
    pub kind: Kind,
    /// A place in the table of files.
    pub file: u32,
    pub offset: u64,
    pub segments: Vec<libc::iovec>,
    /// Comes back with the result.
    pub tag: u64,
}

// SAFETY: the segments point into guest memory, which belongs to no thread.
unsafe impl Send for Operation {}

pub struct Ring {
    ring: IoUring,
    /// Operations for which the ring has had no room.
    waiting: VecDeque<Operation>,
    /// Operations whose segment lists the kernel has yet to copy.
    queued: Vec<Operation>,
    in_flight: usize,
    /// The files on tmpfs, by their place in the table.
    in_memory: BTreeMap<u32, File>,
    /// The tags and results of operations on those.
    done: Vec<(u64, i32)>,
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder().setup_r_disabled().dontfork().build(ENTRIES)?;
        let submitter = ring.submitter();
        submitter.register_files_sparse(MAX_LOWERS as u32 + 1)?;
        submitter.register_iowq_max_workers(&mut [MOST_WORKERS; 2])?;
        submitter.register_restrictions(&mut [
            Restriction::sqe_op(opcode::Readv::CODE),
            Restriction::sqe_op(opcode::Writev::CODE),
            Restriction::sqe_op(opcode::Fsync::CODE),
            Restriction::sqe_flags_required(Flags::FIXED_FILE.bits()),
            Restriction::register_op(IORING_REGISTER_FILES_UPDATE),
        ])?;
        submitter.register_enable_rings()?;
        let (waiting, queued, in_memory, done) = Default::default();
        Ok(Self { ring, waiting, queued, in_flight: 0, in_memory, done })
    }

    /// Fills the table of files from `first` on; `None` empties a place. The ring keeps the files open.
    pub fn set_files(&mut self, first: usize, files: &[Option<&File>]) -> io::Result<()> {
        let raw: Vec<RawFd> = files.iter().map(|file| file.map_or(-1, File::as_raw_fd)).collect();
        if self.ring.submitter().register_files_update(first as u32, &raw)? != files.len() {
            return Err(io::Error::other("io_uring took only some files"));
        }
        // Only files in memory have seals. Asking for the file system would take in the devices in /dev.
        let is_in_memory = |file: &&File| rustix::fs::fcntl_get_seals(file).is_ok();
        for (place, file) in (first as u32..).zip(files) {
            match file.filter(is_in_memory).and_then(|file| file.try_clone().ok()) {
                Some(file) => self.in_memory.insert(place, file),
                None => self.in_memory.remove(&place),
            };
        }
        Ok(())
    }

    pub fn push(&mut self, operation: Operation) {
        let Some(file) = self.in_memory.get(&operation.file) else {
            return self.waiting.push_back(operation);
        };
        let Operation { kind, offset, segments, tag, .. } = operation;
        let call = match kind {
            Kind::Read => libc::preadv,
            Kind::Write => libc::pwritev,
            Kind::Sync => return self.done.push((tag, 0)),
        };
        // SAFETY: the segments lie in guest memory, which holds no Rust values.
        let moved =
            unsafe { call(file.as_raw_fd(), segments.as_ptr(), segments.len() as i32, offset as i64) };
        self.done.push((tag, moved as i32));
    }

    /// Submits what it can and reports each result, with its tag. With `to_the_end`, waits for all.
    pub fn advance(&mut self, to_the_end: bool, mut report: impl FnMut(u64, i32)) -> io::Result<()> {
        self.done.drain(..).for_each(|(tag, result)| report(tag, result));
        loop {
            for completion in self.ring.completion() {
                self.in_flight -= 1;
                report(completion.user_data(), completion.result());
            }
            while self.in_flight < ENTRIES as usize
                && let Some(operation) = self.waiting.pop_front()
            {
                // SAFETY: the segment list lives in `queued` until the kernel has copied it, and what it
                // points to is guest memory. The queue has room, since it holds only operations in flight.
                unsafe { self.ring.submission().push(&entry(&operation)) }.map_err(io::Error::other)?;
                self.queued.push(operation);
                self.in_flight += 1;
            }
            let must_wait = to_the_end && self.in_flight > 0;
            if self.queued.is_empty() && !must_wait {
                return Ok(());
            }
            if let Err(error) = self.ring.submit_and_wait(must_wait.into())
                && !matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN))
            {
                return Err(error);
            }
            if self.ring.submission().is_empty() {
                self.queued.clear();
            }
        }
    }
}

fn entry(operation: &Operation) -> Entry {
    let (file, list, count) =
        (types::Fixed(operation.file), operation.segments.as_ptr(), operation.segments.len() as u32);
    let entry = match operation.kind {
        Kind::Read => opcode::Readv::new(file, list, count).offset(operation.offset).build(),
        Kind::Write => opcode::Writev::new(file, list, count).offset(operation.offset).build(),
        Kind::Sync => opcode::Fsync::new(file).flags(types::FsyncFlags::DATASYNC).build(),
    };
    entry.user_data(operation.tag)
}

impl AsRawFd for Ring {
    fn as_raw_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_refuses_all_but_io_on_its_own_files() {
        let Ring { mut ring, .. } = Ring::new().unwrap();
        let file = tempfile::tempfile().unwrap();
        let forbidden = [
            opcode::OpenAt::new(types::Fd(libc::AT_FDCWD), c"/".as_ptr()).build().flags(Flags::FIXED_FILE),
            opcode::Socket::new(libc::AF_UNIX, libc::SOCK_STREAM, 0).build().flags(Flags::FIXED_FILE),
            opcode::Readv::new(types::Fd(file.as_raw_fd()), std::ptr::null(), 0).build(),
        ];
        for entry in forbidden {
            // SAFETY: the only pointers are to a literal, and to an empty list.
            unsafe { ring.submission().push(&entry) }.unwrap();
            ring.submit_and_wait(1).unwrap();
            assert_eq!(ring.completion().next().unwrap().result(), -libc::EACCES);
        }
        assert_eq!(ring.submitter().register_personality().unwrap_err().raw_os_error(), Some(libc::EACCES));
    }
}
