//! The readable or the writable part of a descriptor chain, as one sequence of bytes.
//!
//! Every segment was checked to lie in guest memory when it was added.

use std::collections::VecDeque;

use vm_memory::bitmap::Bitmap;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use super::Fault;
use crate::memory::GuestMemory;

#[derive(Clone, Debug, Default)]
pub struct Buffers {
    segments: VecDeque<(GuestAddress, usize)>,
    len: usize,
}

impl Buffers {
    pub fn push(&mut self, memory: &GuestMemory, address: GuestAddress, len: usize) -> Result<(), Fault> {
        if len > 0 {
            memory.get_slice(address, len)?;
            self.segments.push_back((address, len));
            self.len += len;
        }
        Ok(())
    }

    pub fn append(&mut self, mut other: Self) {
        self.segments.append(&mut other.segments);
        self.len += other.len;
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn segments(&self) -> impl Iterator<Item = (GuestAddress, usize)> {
        self.segments.iter().copied()
    }

    /// Removes the first `len` bytes, segment by segment.
    fn consume(
        &mut self,
        len: usize,
        mut each: impl FnMut(GuestAddress, usize, usize) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.len = self.len.checked_sub(len).ok_or(Fault::Driver("a buffer is too short"))?;
        let mut done = 0;
        while done < len
            && let Some((address, available)) = self.segments.pop_front()
        {
            let part = available.min(len - done);
            if part < available {
                self.segments.push_front((GuestAddress(address.0 + part as u64), available - part));
            }
            each(address, done, part)?;
            done += part;
        }
        Ok(())
    }

    /// Splits off the first `len` bytes.
    pub fn take(&mut self, len: usize) -> Result<Self, Fault> {
        let mut segments = VecDeque::new();
        self.consume(len, |address, _, part| {
            segments.push_back((address, part));
            Ok(())
        })?;
        Ok(Self { segments, len })
    }

    /// Fills `bytes` from the front, and moves past them.
    pub fn read(&mut self, memory: &GuestMemory, bytes: &mut [u8]) -> Result<(), Fault> {
        self.consume(bytes.len(), |address, at, part| {
            Ok(memory.read_slice(&mut bytes[at..at + part], address)?)
        })
    }

    /// Writes `bytes` at the front, and moves past them.
    pub fn write(&mut self, memory: &GuestMemory, bytes: &[u8]) -> Result<(), Fault> {
        self.consume(bytes.len(), |address, at, part| Ok(memory.write_slice(&bytes[at..at + part], address)?))
    }

    pub fn fill_with_zeros(mut self, memory: &GuestMemory) -> Result<(), Fault> {
        while self.len > 0 {
            self.write(memory, &[0; 4096][..self.len.min(4096)])?;
        }
        Ok(())
    }

    /// The segments for the host's kernel. If it writes to them, call [`Self::mark_written`].
    pub fn iovecs(&self, memory: &GuestMemory) -> Result<Vec<libc::iovec>, Fault> {
        self.segments().map(|segment| iovec(memory, segment)).collect()
    }

    /// Puts the segments into the next capture.
    pub fn mark_written(&self, memory: &GuestMemory) -> Result<(), Fault> {
        for (address, len) in self.segments() {
            memory.get_slice(address, len)?.bitmap().mark_dirty(0, len);
        }
        Ok(())
    }
}

fn iovec(memory: &GuestMemory, (address, len): (GuestAddress, usize)) -> Result<libc::iovec, Fault> {
    let start = memory.get_slice(address, len)?.ptr_guard_mut().as_ptr();
    Ok(libc::iovec { iov_base: start.cast(), iov_len: len })
}

/// Vectored I/O between guest memory and a descriptor.
#[allow(unsafe_code)]
pub mod vectored {
    use std::io;
    use std::os::fd::{AsFd, AsRawFd};

    use super::{Buffers, Fault, GuestMemory, iovec};

    /// The kernel's `UIO_MAXIOV`.
    const MOST_SEGMENTS: usize = 1024;

    fn count(returned: isize) -> io::Result<usize> {
        usize::try_from(returned).map_err(|_| io::Error::last_os_error())
    }

    /// One `writev`. The inner error is the descriptor's.
    pub fn write(fd: impl AsFd, memory: &GuestMemory, from: &Buffers) -> Result<io::Result<usize>, Fault> {
        let iovecs = from.iovecs(memory)?;
        let segments = iovecs.len().min(MOST_SEGMENTS) as libc::c_int;
        // SAFETY: every segment lies in guest memory, which stays mapped.
        Ok(count(unsafe { libc::writev(fd.as_fd().as_raw_fd(), iovecs.as_ptr(), segments) }))
    }

    /// One `readv` into each of `into` in turn. The caller marks what was written.
    pub fn read<'a>(
        fd: impl AsFd,
        memory: &GuestMemory,
        into: impl Iterator<Item = &'a Buffers>,
    ) -> Result<io::Result<usize>, Fault> {
        let iovecs =
            into.flat_map(Buffers::segments).take(MOST_SEGMENTS).map(|segment| iovec(memory, segment));
        let iovecs = iovecs.collect::<Result<Vec<_>, _>>()?;
        let segments = iovecs.len() as libc::c_int;
        // SAFETY: every segment lies in guest memory, which stays mapped and holds no Rust values.
        Ok(count(unsafe { libc::readv(fd.as_fd().as_raw_fd(), iovecs.as_ptr(), segments) }))
    }
}
