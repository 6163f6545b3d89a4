//! A virtio driver for tests, which works a device through its registers, with no KVM.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::{Device, Mmio, TransportState, Window};
use crate::devices::interrupt::Line;
use crate::error::Error;
use crate::memory::Ram;

pub const QUEUE_SIZE: u16 = 16;
/// Each queue has a page: its table, then its available ring, then its used ring.
pub const AVAILABLE: u64 = 0x400;
pub const USED: u64 = 0x800;
pub const FIRST_BUFFER: u64 = 0x4000;

/// An address, a length, and whether the device writes there.
pub type Segment = (u64, u32, bool);

pub struct Driver<D> {
    pub mmio: Mmio<D>,
    pub ram: Ram,
    window: &'static Window,
    interrupts: Arc<AtomicUsize>,
    next_descriptor: [u16; 3],
    seen: [u16; 3],
    next_buffer: u64,
}

fn transport<D: Device>(
    device: D,
    ram: &Ram,
    window: &'static Window,
    count: Arc<AtomicUsize>,
    saved: Option<&TransportState>,
) -> Result<Mmio<D>, Error> {
    let line = Line::new(move || _ = count.fetch_add(1, Ordering::SeqCst));
    Mmio::new(device, ram.guest().clone(), EventFd::new(EFD_NONBLOCK).unwrap(), line, window, saved)
}

/// Where a queue's page is.
pub fn ring(queue: usize) -> u64 {
    0x1000 * (queue as u64 + 1)
}

impl<D: Device> Driver<D> {
    /// Brings the device up, taking all its own features.
    #[cfg(test)]
    pub fn new(device: D) -> Self {
        let features = device.features() as u32;
        let mut driver = Self::on(device, Ram::new(16 << 20).unwrap(), super::Windows::leak().of_slot(0));
        driver.bring_up(features, &[]);
        driver
    }

    /// A device that has yet to be brought up.
    pub fn on(device: D, ram: Ram, window: &'static Window) -> Self {
        let (interrupts, next_descriptor, seen) = Default::default();
        let mmio = transport(device, &ram, window, Arc::clone(&interrupts), None).unwrap();
        Self { mmio, ram, window, interrupts, next_descriptor, seen, next_buffer: FIRST_BUFFER }
    }

    /// Resets the device and starts it on empty queues. `last_words` go to its registers just before that.
    pub fn bring_up(&mut self, features: u32, last_words: &[(u32, u32)]) {
        self.set(VIRTIO_MMIO_STATUS, 0);
        self.mmio.drain();
        assert_eq!(self.status(), 0);
        self.put(0, &[0; FIRST_BUFFER as usize]);
        (self.next_descriptor, self.seen, self.next_buffer) = ([0; 3], [0; 3], FIRST_BUFFER);
        self.set(VIRTIO_MMIO_DRIVER_FEATURES, features);
        self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
        self.set(VIRTIO_MMIO_DRIVER_FEATURES, 1);
        for queue in 0..self.mmio.with_device(|device| device.queue_sizes().len()) {
            self.set(VIRTIO_MMIO_QUEUE_SEL, queue as u32);
            self.set(VIRTIO_MMIO_QUEUE_NUM, QUEUE_SIZE.into());
            self.set(VIRTIO_MMIO_QUEUE_DESC_LOW, ring(queue) as u32);
            self.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, (ring(queue) + AVAILABLE) as u32);
            self.set(VIRTIO_MMIO_QUEUE_USED_LOW, (ring(queue) + USED) as u32);
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        last_words.iter().for_each(|&(register, value)| self.set(register, value));
        self.set(VIRTIO_MMIO_STATUS, 15);
    }

    /// Carries on with `device` in place of the present one, as after a restore.
    pub fn restore(&mut self, device: D) {
        self.restore_from(device, &self.mmio.save()).unwrap();
    }

    pub fn restore_from(&mut self, device: D, saved: &TransportState) -> Result<(), Error> {
        self.mmio = transport(device, &self.ram, self.window, self.interrupts.clone(), Some(saved))?;
        Ok(())
    }

    pub fn set(&self, register: u32, value: u32) {
        self.mmio.write(register, &value.to_le_bytes());
    }

    pub fn status(&self) -> u32 {
        self.mmio.status()
    }

    pub fn interrupts(&self) -> usize {
        self.interrupts.load(Ordering::SeqCst)
    }

    #[cfg(test)]
    pub fn refuse_interrupts(&self, queue: usize) {
        self.ram.guest().write_obj(1u16, GuestAddress(ring(queue) + AVAILABLE)).unwrap();
    }

    /// A new page-aligned buffer for the device to write.
    pub fn room(&mut self, len: usize) -> Segment {
        let address = self.next_buffer;
        self.next_buffer += len.next_multiple_of(4096) as u64;
        (address, len as u32, true)
    }

    /// A new page-aligned buffer for the device to read.
    pub fn buffer(&mut self, bytes: &[u8]) -> Segment {
        let (address, len, _) = self.room(bytes.len());
        self.put(address, bytes);
        (address, len, false)
    }

    pub fn put(&self, address: u64, bytes: &[u8]) {
        self.ram.guest().write_slice(bytes, GuestAddress(address)).unwrap();
    }

    pub fn bytes(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.ram.guest().read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    /// Makes a chain available, and gives its head. Descriptors are reused in turn, so few may be outstanding.
    pub fn offer(&mut self, queue: usize, chain: &[Segment]) -> u16 {
        let (memory, head) = (self.ram.guest(), self.next_descriptor[queue]);
        for (position, &(address, len, is_writable)) in chain.iter().enumerate() {
            let at = ring(queue) + 16 * u64::from(self.next_descriptor[queue]);
            self.next_descriptor[queue] = (self.next_descriptor[queue] + 1) % QUEUE_SIZE;
            let flags = u64::from(position + 1 < chain.len()) | u64::from(is_writable) << 1;
            let rest = u64::from(len) | flags << 32 | u64::from(self.next_descriptor[queue]) << 48;
            memory.write_obj([address, rest], GuestAddress(at)).unwrap();
        }
        let index_at = GuestAddress(ring(queue) + AVAILABLE + 2);
        let index: u16 = memory.read_obj(index_at).unwrap();
        memory.write_obj(head, GuestAddress(index_at.0 + 2 + 2 * u64::from(index % QUEUE_SIZE))).unwrap();
        memory.write_obj(index.wrapping_add(1), index_at).unwrap();
        head
    }

    /// For each chain completed since the last call, as many bytes from its first buffer on as were written.
    pub fn completed(&mut self, queue: usize) -> Vec<Vec<u8>> {
        let memory = self.ram.guest();
        let index: u16 = memory.read_obj(GuestAddress(ring(queue) + USED + 2)).unwrap();
        let written = |position: u16| {
            let entry = ring(queue) + USED + 4 + 8 * u64::from(position % QUEUE_SIZE);
            let [head, len]: [u32; 2] = memory.read_obj(GuestAddress(entry)).unwrap();
            self.bytes(
                memory.read_obj(GuestAddress(ring(queue) + 16 * u64::from(head))).unwrap(),
                len as usize,
            )
        };
        let completed = (self.seen[queue]..index).map(written).collect();
        self.seen[queue] = index;
        completed
    }
}
