//! One virtqueue as a device uses it: take a chain, complete it.
//!
//! A device may take only a queue's worth of chains in one turn, so a guest that refills a queue
//! without end holds up neither its other devices nor a capture.

use std::sync::atomic::{Ordering, fence};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::{Buffers, Fault};
use crate::memory::GuestMemory;

/// The most segments in a chain, which is also the most that the host takes in one call.
const MOST_SEGMENTS: usize = 1024;

/// A request from the driver.
pub struct Chain {
    pub head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(remote = "virtio_queue::QueueState")]
struct Fields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct QueueState(#[serde(with = "Fields")] virtio_queue::QueueState);

pub struct Queue {
    pub(super) ring: virtio_queue::Queue,
    memory: GuestMemory,
    allowance: u16,
    unpublished: usize,
    was_cut_short: bool,
}

impl Queue {
    pub(super) fn new(max_size: u16, memory: GuestMemory, saved: Option<&QueueState>) -> Result<Self, Fault> {
        let ring = saved.map_or_else(|| virtio_queue::Queue::new(max_size), |saved| saved.0.try_into())?;
        Ok(Self { ring, memory, allowance: 0, unpublished: 0, was_cut_short: false })
    }

    pub(super) fn save(&self) -> QueueState {
        QueueState(self.ring.state())
    }

    pub fn memory(&self) -> &GuestMemory {
        &self.memory
    }

    pub fn size(&self) -> u16 {
        self.ring.size()
    }

    /// Takes the next chain. When there is none, the driver is asked to ring for the next.
    pub fn pop(&mut self) -> Result<Option<Chain>, Fault> {
        if !self.ring.ready() {
            return Ok(None);
        }
        let is_empty = self.ring.avail_idx(&self.memory, Ordering::Acquire)?.0 == self.ring.next_avail();
        if is_empty && !self.ring.enable_notification(&self.memory)? {
            return Ok(None);
        }
        if self.allowance == 0 {
            self.was_cut_short = true;
            return Ok(None);
        }
        self.allowance -= 1;
        let descriptors = self.ring.iter(&self.memory)?.next().ok_or(Fault::Driver("a queue has shrunk"))?;
        let mut chain = Chain {
            head: descriptors.head_index(),
            readable: Buffers::default(),
            writable: Buffers::default(),
        };
        for (position, descriptor) in descriptors.enumerate() {
            if position == MOST_SEGMENTS {
                return Err(Fault::Driver("a descriptor chain is too long"));
            }
            let part = if descriptor.is_write_only() { &mut chain.writable } else { &mut chain.readable };
            part.push(&self.memory, descriptor.addr(), descriptor.len() as usize)?;
        }
        Ok(Some(chain))
    }

    /// Puts back the last `count` chains taken, none of which may have been completed.
    pub fn put_back(&mut self, count: usize) {
        (0..count).for_each(|_| self.ring.go_to_previous_position());
    }

    /// Returns a chain to the driver, with `written` bytes in it. The driver sees all of a turn's
    /// completions at once, at its end: a packet that spans several chains must never show in part.
    pub fn complete(&mut self, head: u16, written: usize) -> Result<(), Fault> {
        if head >= self.ring.size() {
            return Err(virtio_queue::Error::InvalidDescriptorIndex.into());
        }
        let position = self.ring.next_used();
        let entry = self.used_ring(4 + 8 * u64::from(position % self.ring.size()));
        self.memory.write_obj([u32::from(head).to_le(), (written as u32).to_le()], entry)?;
        self.ring.set_next_used(position.wrapping_add(1));
        self.unpublished += 1;
        Ok(())
    }

    fn used_ring(&self, offset: u64) -> GuestAddress {
        GuestAddress(self.ring.used_ring().saturating_add(offset))
    }

    /// Asks for another turn soon, for a device that has stopped short of its own accord.
    pub fn request_turn(&mut self) {
        self.was_cut_short = true;
    }

    pub(super) fn begin_turn(&mut self) {
        self.allowance = self.ring.max_size();
    }

    /// Shows the driver what was completed, and says whether it wants an interrupt for that.
    pub(super) fn publish(&mut self) -> Result<bool, Fault> {
        let (count, next) = (std::mem::take(&mut self.unpublished), self.ring.next_used());
        if count == 0 {
            return Ok(false);
        }
        self.memory.store(next.to_le(), self.used_ring(2), Ordering::Release)?;
        fence(Ordering::SeqCst);
        if !self.ring.event_idx_enabled() {
            let flags: u16 = self.memory.load(GuestAddress(self.ring.avail_ring()), Ordering::Relaxed)?;
            return Ok(u32::from(u16::from_le(flags)) & VRING_AVAIL_F_NO_INTERRUPT == 0);
        }
        let wanted_at =
            GuestAddress(self.ring.avail_ring().saturating_add(4 + 2 * u64::from(self.ring.size())));
        let wanted = u16::from_le(self.memory.load(wanted_at, Ordering::Relaxed)?);
        Ok(usize::from(next.wrapping_sub(wanted).wrapping_sub(1)) < count)
    }

    pub(super) fn needs_another_turn(&mut self) -> bool {
        std::mem::take(&mut self.was_cut_short)
    }
}
