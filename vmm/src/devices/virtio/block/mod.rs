//! virtio-blk on a stack of layers.
//!
//! Blocks are 4 KiB, so the upper's index and direct I/O both work in whole pages. A completed write is
//! in the upper. Only a capture makes that outlive its VMM, unless the disk is durable: then a flush does too.

mod disk;
mod files;
mod flush;
mod requests;
mod ring;
mod room;
#[cfg(test)]
mod tests;
mod verify;

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use aenv_vmm_protocol::{IoLimits, PAGE};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use self::disk::Disk;
pub use self::files::{DriveFiles, LowerFiles, UpperFiles};
use self::ring::Ring;
use super::{Buffers, Chain, Device, Fault, Queue, feature_mask};
use crate::devices::rate::{Bucket, Timer};
use crate::error::Error;
use crate::memory::GuestMemory;
use crate::notice::Notices;

const QUEUE_SIZE: u16 = 256;
const SECTOR: u64 = 512;
const MOST_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
const LARGEST_SEGMENT: u32 = 128 << 10;
const LARGEST_REQUEST: usize = (MOST_SEGMENTS * LARGEST_SEGMENT) as usize;
const LARGEST_DISCARD_SECTORS: u32 = 1 << 22;
/// How often a request is tried that waits for room on the host, or for a layer to be repaired.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// What a drive needs that a confined VMM could not make.
pub struct DriveWiring {
    ring: Ring,
    timer: Timer,
    notices: Notices,
}

impl DriveWiring {
    pub fn new(notices: Notices) -> io::Result<Self> {
        Ok(Self { ring: Ring::new()?, timer: Timer::new()?, notices })
    }
}

/// A request whose I/O is in flight.
struct Request {
    head: u16,
    status: Buffers,
    bytes_read: usize,
}

pub struct Block {
    disk: Disk<Request>,
    bytes: Bucket,
    requests: Bucket,
    timer: Timer,
}

impl Block {
    pub fn new(wiring: DriveWiring, files: DriveFiles, limits: IoLimits) -> Result<Self, Error> {
        Ok(Self {
            disk: Disk::new(wiring.ring, wiring.notices, files, limits)?,
            bytes: Bucket::new(limits.disk_bytes_per_second),
            requests: Bucket::new(limits.disk_requests_per_second),
            timer: wiring.timer,
        })
    }

    /// Seals the upper of a drained device and goes on with `next`, unless the upper is empty.
    pub fn seal(&mut self, next: UpperFiles) -> Result<bool, Error> {
        self.disk.seal(next)
    }

    pub fn is_written(&self) -> bool {
        self.disk.is_written()
    }

    /// Seals the upper of a drained device that is never served again.
    pub fn finish(&mut self) {
        self.disk.finish();
    }

    /// Swaps the sealed layers of a drained device.
    pub fn replace_lowers(&mut self, lowers: Vec<LowerFiles>) -> Result<(), Error> {
        self.disk.replace_lowers(lowers)
    }

    /// Swaps all the layers of a drained device.
    pub fn replace(&mut self, files: DriveFiles) -> Result<(), Error> {
        self.disk.replace(files)
    }

    pub fn set_free_bytes(&mut self, bytes: u64) {
        self.disk.set_free_bytes(bytes);
    }

    /// False if the request must stay in its queue until the host has room.
    fn begin(&mut self, mut chain: Chain, features: u64, memory: &GuestMemory) -> Result<bool, Fault> {
        let mut header = [0; 16];
        chain.readable.read(memory, &mut header)?;
        let kind = u32::from_le_bytes(header.as_chunks().0[0]);
        let sector = u64::from_le_bytes(header.as_chunks().0[1]);
        let incoming = chain.writable.take(chain.writable.len().saturating_sub(1))?;
        let mut outgoing = chain.readable;
        let is_change = matches!(kind, VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES);
        let data_bytes = if kind == VIRTIO_BLK_T_OUT { outgoing.len().min(LARGEST_REQUEST) } else { 0 };
        if is_change && !self.disk.has_room(data_bytes as u64) {
            return Ok(false);
        }
        self.requests.spend(1, Instant::now);
        self.bytes.spend((incoming.len() + outgoing.len()) as u64, Instant::now);

        let bytes_read = if kind == VIRTIO_BLK_T_IN { incoming.len() } else { 0 };
        // A driver that cannot flush takes each completed write for durable.
        let flushes = kind == VIRTIO_BLK_T_FLUSH || (is_change && features & 1 << VIRTIO_BLK_F_FLUSH == 0);
        let ticket =
            self.disk.open(Request { head: chain.head, status: chain.writable, bytes_read }, flushes);
        let outcome = match kind {
            VIRTIO_BLK_T_IN => {
                self.transfer(sector, &incoming).and_then(|at| self.disk.read(ticket, at, incoming, memory))
            }
            _ if is_change && self.disk.is_read_only() => Err(Fault::Driver("the disk is read-only")),
            VIRTIO_BLK_T_OUT => {
                self.transfer(sector, &outgoing).and_then(|at| self.disk.write(ticket, at, outgoing, memory))
            }
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES if has_known_flags(kind, &outgoing, memory) => {
                self.zero(&mut outgoing, memory)
            }
            VIRTIO_BLK_T_FLUSH => Ok(()),
            _ => {
                self.disk.close(ticket, VIRTIO_BLK_S_UNSUPP as u8);
                return Ok(true);
            }
        };
        self.disk.close(ticket, requests::status(outcome.is_ok()));
        Ok(true)
    }

    /// The byte offset of a request, if it is whole blocks inside the disk.
    fn locate(&self, sector: u64, len: u64) -> Result<u64, Fault> {
        let is_inside = |offset: &u64| offset.checked_add(len).is_some_and(|end| end <= self.disk.size());
        let offset =
            sector.checked_mul(SECTOR).filter(is_inside).filter(|offset| (offset | len).is_multiple_of(PAGE));
        offset.ok_or(Fault::Driver("a request is not whole blocks of the disk"))
    }

    fn transfer(&self, sector: u64, data: &Buffers) -> Result<u64, Fault> {
        if data.len() > LARGEST_REQUEST {
            return Err(Fault::Driver("a request is too large"));
        }
        self.locate(sector, data.len() as u64)
    }

    fn zero(&mut self, ranges: &mut Buffers, memory: &GuestMemory) -> Result<(), Fault> {
        let mut range = [0; 16];
        ranges.read(memory, &mut range)?;
        if ranges.len() > 0 {
            return Err(Fault::Driver("a request has more than one range"));
        }
        let len = u64::from(u32::from_le_bytes(range.as_chunks().0[2])) * SECTOR;
        self.disk.zero(self.locate(u64::from_le_bytes(range.as_chunks().0[0]), len)?, len);
        Ok(())
    }

    /// Answers every finished request, even if answering one of them fails.
    fn answer_finished(&mut self, queue: &mut Queue) -> Result<(), Fault> {
        let mut outcome = Ok(());
        for (mut request, status) in self.disk.take_finished() {
            let written = request.status.write(queue.memory(), &[status]);
            // The length vouches for every byte from the buffer's start.
            let len = if status == VIRTIO_BLK_S_OK as u8 { request.bytes_read + 1 } else { 0 };
            outcome = outcome.and(written.and_then(|()| queue.complete(request.head, len)));
        }
        outcome
    }
}

/// A discard takes no flag, and a write of zeros only that which allows unmapping.
fn has_known_flags(kind: u32, ranges: &Buffers, memory: &GuestMemory) -> bool {
    let known = if kind == VIRTIO_BLK_T_WRITE_ZEROES { VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP } else { 0 };
    let mut range = [0; 16];
    ranges.clone().read(memory, &mut range).is_err()
        || u32::from_le_bytes(range.as_chunks().0[3]) & !known == 0
}

impl Device for Block {
    fn kind(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        let geometry = [VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_BLK_SIZE];
        let access: &[u32] = match self.disk.is_read_only() {
            true => &[VIRTIO_BLK_F_RO],
            false => &[VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES],
        };
        feature_mask(&geometry)
            | feature_mask(access)
            | u64::from(self.disk.is_durable()) << VIRTIO_BLK_F_FLUSH
    }

    fn queue_sizes(&self) -> &'static [u16] {
        &[QUEUE_SIZE]
    }

    fn config(&self) -> Vec<u8> {
        let limits = [LARGEST_SEGMENT, MOST_SEGMENTS, 0, PAGE as u32, 0, 0, 0];
        let discard = [LARGEST_DISCARD_SECTORS, 1, (PAGE / SECTOR) as u32];
        let write_zeroes = [LARGEST_DISCARD_SECTORS, 1, 1];
        let words = limits.into_iter().chain(discard).chain(write_zeroes).flat_map(u32::to_le_bytes);
        (self.disk.size() / SECTOR).to_le_bytes().into_iter().chain(words).collect()
    }

    fn wake_sources(&self) -> Vec<RawFd> {
        vec![self.disk.completions_fd(), self.timer.as_raw_fd()]
    }

    fn serve(&mut self, queues: &mut [Queue], features: u64) -> Result<(), Fault> {
        let (queue, mut lacks_room) = (&mut queues[0], false);
        self.disk.advance(false, queue.memory())?;
        self.answer_finished(queue)?;
        // An honest driver cannot have more than a queue's worth in flight.
        while !lacks_room && self.disk.open_requests() <= QUEUE_SIZE.into() {
            let debt = self.bytes.debt(Instant::now).max(self.requests.debt(Instant::now));
            self.timer.wake_after(debt)?;
            let Some(chain) = (if debt.is_zero() { queue.pop()? } else { None }) else { break };
            lacks_room = !self.begin(chain, features, queue.memory())?;
            queue.put_back(lacks_room.into());
        }
        self.disk.advance(false, queue.memory())?;
        if lacks_room || self.disk.awaits_repair() {
            self.timer.wake_after(RETRY_INTERVAL)?;
        }
        self.answer_finished(queue)
    }

    fn drain(&mut self, queues: &mut [Queue]) -> Result<(), Fault> {
        self.disk.advance(true, queues[0].memory())?;
        self.answer_finished(&mut queues[0])
    }

    fn reset(&mut self) {}
}
