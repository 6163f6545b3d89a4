//! Serving one device's requests. The kernel binds a queue to the thread that first fetches from it.

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, mpsc};
use std::{io, thread};

use aenv_overlaybd::{SECTOR, Source};
use io_uring::{IoUring, opcode, types};
use rustix::event::{EventfdFlags, eventfd};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::{QUEUE_DEPTH, read_write_op, retry_interrupted};

const FETCH: u32 = read_write_op(0x20, 16);
const COMMIT_AND_FETCH: u32 = read_write_op(0x21, 16);
const OP_READ: u32 = 0;
/// Where in the character device the data of the request with tag 0 is, and how far apart tags are.
const DATA_OFFSET: u64 = 0x8000_0000;
const DATA_STRIDE: u64 = 1 << 25;
const BUFFER_BYTES: usize = 128 << 10;
/// Marks the completion which says that other threads have answers.
const BELL: u64 = u64::MAX;
const DESCRIPTORS_BYTES: usize = (QUEUE_DEPTH as usize * size_of::<Descriptor>()).next_multiple_of(4096);

/// `struct ublksrv_io_desc`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Descriptor {
    op_and_flags: u32,
    sectors: u32,
    start_sector: u64,
    address: u64,
}

/// Aligned for direct I/O.
#[repr(align(4096))]
struct Buffer([u8; BUFFER_BYTES]);

thread_local! {
    static BUFFER: RefCell<Box<Buffer>> = RefCell::new(Box::new(Buffer([0; _])));
}

pub struct Queue {
    id: u32,
    ring: IoUring,
    device: Arc<File>,
    descriptors: *mut Descriptor,
}

impl Queue {
    /// Opens the queue of device `id` on the calling thread, and offers to take requests.
    pub fn open(id: u32) -> io::Result<Self> {
        let device = File::options().read(true).write(true).open(format!("/dev/ublkc{id}"))?;
        let ring = IoUring::new(2 * u32::from(QUEUE_DEPTH))?;
        // The kernel parses no partition table on a device whose server thread lacks this capability.
        let mut held = capabilities(None)?;
        held.effective.remove(CapabilitySet::SYS_ADMIN);
        set_capabilities(None, held)?;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let descriptors = unsafe {
            mmap(std::ptr::null_mut(), DESCRIPTORS_BYTES, ProtFlags::READ, MapFlags::SHARED, &device, 0)
        }?;
        let mut queue = Self { id, ring, device: device.into(), descriptors: descriptors.cast() };
        (0..QUEUE_DEPTH).try_for_each(|tag| queue.push(FETCH, tag, 0))?;
        retry_interrupted(|| queue.ring.submit())?;
        // Starting a device waits for all its fetches, for ever if one was refused.
        let refusal = queue.ring.completion().next();
        refusal.map_or(Ok(queue), |refusal| Err(io::Error::from_raw_os_error(-refusal.result())))
    }

    /// Answers reads from `source` until the device is stopped. If a read `may_stall`, each gets a thread
    /// of its own, and holds up no other.
    pub fn serve(mut self, source: &dyn Source, may_stall: bool) -> io::Result<()> {
        let (id, device) = (self.id, &self.device.clone());
        // KVM asks for a page that it cannot get again and again.
        let last_failure = &Mutex::new(String::new());
        let answer = move |tag, request| {
            answer(device, tag, request, source).unwrap_or_else(|error| {
                let message = format!("aenv-storage: a read of /dev/ublkb{id} failed: {error}");
                if std::mem::replace(&mut *aenv_common::lock(last_failure), message.clone()) != message {
                    eprintln!("{message}");
                }
                -libc::EIO
            })
        };
        let (report, answers) = mpsc::channel();
        let bell = may_stall.then(|| eventfd(0, EventfdFlags::CLOEXEC)).transpose()?;
        bell.iter().try_for_each(|bell| self.listen(bell))?;
        thread::scope(|scope| {
            let mut live_tags = QUEUE_DEPTH;
            while live_tags > 0 {
                // Also hands in the last answer, so that it does not wait for the reads after it.
                retry_interrupted(|| self.ring.submit_and_wait(1))?;
                let Some(completion) = self.ring.completion().next() else { continue };
                if let Some(bell) = bell.as_ref().filter(|_| completion.user_data() == BELL) {
                    rustix::io::read(bell, &mut [0; 8])?;
                    answers
                        .try_iter()
                        .try_for_each(|(tag, result)| self.push(COMMIT_AND_FETCH, tag, result))?;
                    self.listen(bell)?;
                    continue;
                }
                if completion.result() < 0 {
                    live_tags -= 1;
                    continue;
                }
                let tag = completion.user_data() as u16;
                // SAFETY: the index is within the mapping, and the kernel leaves a fetched descriptor alone.
                let request = unsafe { self.descriptors.add((tag % QUEUE_DEPTH).into()).read_volatile() };
                let report = &report;
                let helper = bell.as_ref().map(|bell| {
                    thread::Builder::new().spawn_scoped(scope, move || {
                        let _ = report.send((tag, answer(tag, request)));
                        rustix::io::write(bell, &1u64.to_ne_bytes())
                    })
                });
                if !matches!(helper, Some(Ok(_))) {
                    self.push(COMMIT_AND_FETCH, tag, answer(tag, request))?;
                }
            }
            Ok(())
        })
    }

    fn listen(&mut self, bell: &OwnedFd) -> io::Result<()> {
        let entry = opcode::PollAdd::new(types::Fd(bell.as_raw_fd()), libc::POLLIN as u32).build();
        // SAFETY: the command points to no memory.
        unsafe { self.ring.submission().push(&entry.user_data(BELL)) }.map_err(io::Error::other)
    }

    fn push(&mut self, op: u32, tag: u16, result: i32) -> io::Result<()> {
        // `struct ublksrv_io_cmd`, for queue 0.
        let mut command = [0; 16];
        command[2..4].copy_from_slice(&tag.to_ne_bytes());
        command[4..8].copy_from_slice(&result.to_ne_bytes());
        let entry = opcode::UringCmd16::new(types::Fd(self.device.as_raw_fd()), op).cmd(command).build();
        // SAFETY: the command points to no memory.
        unsafe { self.ring.submission().push(&entry.user_data(tag.into())) }.map_err(io::Error::other)
    }
}

fn answer(
    device: &File,
    tag: u16,
    request: Descriptor,
    source: &dyn Source,
) -> Result<i32, aenv_overlaybd::Error> {
    if request.op_and_flags & 0xFF != OP_READ {
        return Ok(-libc::EROFS);
    }
    let len = request.sectors as usize * SECTOR as usize;
    let start = request.start_sector * SECTOR;
    BUFFER.with_borrow_mut(|buffer| {
        for done in (0..len).step_by(BUFFER_BYTES) {
            let chunk = &mut buffer.0[..BUFFER_BYTES.min(len - done)];
            source.read_into(chunk, start + done as u64)?;
            device.write_all_at(chunk, DATA_OFFSET + u64::from(tag) * DATA_STRIDE + done as u64)?;
        }
        Ok(len as i32)
    })
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `open` made, and nothing refers to it any more.
        let _ = unsafe { munmap(self.descriptors.cast(), DESCRIPTORS_BYTES) };
    }
}
