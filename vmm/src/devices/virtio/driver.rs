//! A virtio driver for tests, which works a device through its registers, with no KVM.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::{Device, Mmio, TransportState, Windows};
use crate::devices::interrupt::Line;
use crate::memory::Ram;

const QUEUE_SIZE: u16 = 16;
/// Each queue has a page: its table, then its available ring, then its used ring.
const AVAILABLE: u64 = 0x400;
const USED: u64 = 0x800;
const FIRST_BUFFER: u64 = 1 << 20;

/// An address, a length, and whether the device writes there.
pub type Segment = (u64, u32, bool);

pub struct Driver<D> {
    pub mmio: Mmio<D>,
    pub ram: Ram,
    interrupts: Arc<AtomicUsize>,
    next_descriptor: [u16; 3],
    seen: [u16; 3],
    next_buffer: u64,
}

fn transport<D: Device>(
    device: D,
    ram: &Ram,
    count: Arc<AtomicUsize>,
    saved: Option<&TransportState>,
) -> Mmio<D> {
    let line = Line::new(move || _ = count.fetch_add(1, Ordering::SeqCst));
    let (doorbell, window) = (EventFd::new(EFD_NONBLOCK).unwrap(), Windows::leak().of_slot(0));
    Mmio::new(device, ram.guest().clone(), doorbell, line, window, saved).unwrap()
}

fn ring(queue: usize) -> u64 {
    0x1000 * (queue as u64 + 1)
}

impl<D: Device> Driver<D> {
    /// Brings the device up, taking all its own features.
    pub fn new(device: D) -> Self {
        let (ram, interrupts) = (Ram::new(16 << 20).unwrap(), Arc::default());
        let (features, queues) = (device.features() as u32, device.queue_sizes().len());
        let mmio = transport(device, &ram, Arc::clone(&interrupts), None);
        let driver =
            Self { mmio, ram, interrupts, next_descriptor: [0; 3], seen: [0; 3], next_buffer: FIRST_BUFFER };
        driver.set(VIRTIO_MMIO_DRIVER_FEATURES, features);
        driver.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
        driver.set(VIRTIO_MMIO_DRIVER_FEATURES, 1);
        for queue in 0..queues {
            driver.set(VIRTIO_MMIO_QUEUE_SEL, queue as u32);
            driver.set(VIRTIO_MMIO_QUEUE_NUM, QUEUE_SIZE.into());
            driver.set(VIRTIO_MMIO_QUEUE_DESC_LOW, ring(queue) as u32);
            driver.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, (ring(queue) + AVAILABLE) as u32);
            driver.set(VIRTIO_MMIO_QUEUE_USED_LOW, (ring(queue) + USED) as u32);
            driver.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        driver.set(VIRTIO_MMIO_STATUS, 15);
        driver
    }

    /// Carries on with `device` in place of the present one, as after a restore.
    pub fn restore(&mut self, device: D) {
        self.mmio = transport(device, &self.ram, self.interrupts.clone(), Some(&self.mmio.save()));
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
        self.ram.guest().write_slice(bytes, GuestAddress(address)).unwrap();
        (address, len, false)
    }

    pub fn bytes(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.ram.guest().read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    /// Makes a chain available. Descriptors are reused in turn, so few may be outstanding.
    pub fn offer(&mut self, queue: usize, chain: &[Segment]) {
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

/// Whatever a guest puts in a device's rings and registers, the VMM neither panics nor hangs.
pub fn survives_noise<D: Device>(device: impl Fn() -> D) {
    use proptest::prelude::*;
    let near = |base: u64| (0..3u64, 0..64u64).prop_map(move |(page, at)| base + page * 4096 + at);
    let address = prop_oneof![8 => near(FIRST_BUFFER), 1 => near(0x1000), 1 => near((16 << 20) - 8192), 1 => any::<u64>()];
    let len = prop_oneof![8 => 0..64u32, 4 => Just(4096), 1 => any::<u32>()];
    let chain = (0..3usize, prop::collection::vec((address, len, any::<bool>()), 1..5));
    let words = prop::collection::vec(prop_oneof![4 => 0..14u32, 1 => any::<u32>()], 24);
    let writes =
        prop::collection::vec(((0..0x44u32).prop_map(|n| n * 4), prop_oneof![0..16u32, any::<u32>()]), 0..8);
    let config = ProptestConfig { cases: 200, failure_persistence: None, ..ProptestConfig::default() };
    proptest!(config, |(chains in prop::collection::vec(chain, 1..8), words in words, writes in writes)| {
        let mut driver = Driver::new(device());
        driver.buffer(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
        for (queue, chain) in chains {
            driver.offer(queue, &chain);
            driver.mmio.serve();
        }
        for (register, value) in writes {
            driver.set(register, value);
            driver.mmio.serve();
        }
        driver.set(VIRTIO_MMIO_STATUS, 0);
        driver.mmio.drain();
        prop_assert_eq!(driver.status(), 0);
    });
}
