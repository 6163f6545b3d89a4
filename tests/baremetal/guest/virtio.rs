//! Just enough of virtio's MMIO transport and its queues, polled.

use crate::{load, store};

/// Where aenv's devices begin and how far apart they are, and the same for Firecracker's.
const BUSES: [(u64, u64); 2] = [(0xD000_0000, 0x200), (0xC000_0000, 0x1000)];
const SLOTS: u64 = 8;
/// A page for each queue of each kind of device, with room for small buffers.
const RINGS: u64 = 8 << 20;
const AVAILABLE: u64 = 0x400;
const USED: u64 = 0x600;
const SCRATCH: u64 = 0xC00;
pub const DEVICE_WRITES: u16 = 2;

/// An address, a length and flags.
pub type Buffer = (u64, u64, u16);

/// The first device of a kind.
#[derive(Clone, Copy)]
pub struct Device {
    registers: u64,
    kind: u64,
}

impl Device {
    pub fn find(kind: u64) -> Option<Self> {
        let slots =
            BUSES.iter().flat_map(|&(first, stride)| (0..SLOTS).map(move |slot| first + slot * stride));
        slots.map(|registers| Self { registers, kind }).find(|device| u64::from(device.get(0x08)) == kind)
    }

    fn get(self, register: u64) -> u32 {
        load(self.registers + register)
    }

    fn set(self, register: u64, value: u32) {
        store(self.registers + register, value);
    }

    /// Sets it up with so many queues of this size, at most 64, unless that was done before. Says whether it was new.
    pub fn set_up(self, features: u32, queues: u32, size: u16) -> bool {
        if self.get(0x70) != 0 {
            return false;
        }
        self.set(0x70, 1); // acknowledge
        self.set(0x70, 3); // driver
        self.set(0x20, features);
        self.set(0x24, 1);
        self.set(0x20, 1); // version 1
        self.set(0x70, 11); // features taken
        for number in 0..queues {
            let page = self.queue(number, size).page;
            self.set(0x30, number);
            self.set(0x38, size.into());
            self.set(0x80, page as u32);
            self.set(0x90, (page + AVAILABLE) as u32);
            self.set(0xA0, (page + USED) as u32);
            self.set(0x44, 1);
        }
        self.set(0x70, 15); // driver ready
        true
    }

    pub fn queue(self, number: u32, size: u16) -> Queue {
        Queue { device: self, page: RINGS + (4 * self.kind + u64::from(number)) * 0x1000, number, size }
    }
}

pub struct Queue {
    device: Device,
    page: u64,
    number: u32,
    size: u16,
}

impl Queue {
    pub fn scratch(&self) -> u64 {
        self.page + SCRATCH
    }

    /// How many chains have been offered, and how many used, modulo 2^16.
    pub fn counts(&self) -> (u16, u16) {
        (load(self.page + AVAILABLE + 2), load(self.page + USED + 2))
    }

    pub fn in_flight(&self) -> u16 {
        let (offered, used) = self.counts();
        offered.wrapping_sub(used)
    }

    /// The head of the chain that was used in this turn, and the bytes written to it.
    pub fn used(&self, turn: u16) -> (u16, u64) {
        let entry = self.page + USED + 4 + 8 * u64::from(turn % self.size);
        (load(entry), load::<u32>(entry + 4).into())
    }

    /// Offers a chain in the descriptors from `head` on.
    pub fn offer(&self, head: u16, chain: &[Buffer]) {
        for (n, &(address, len, flags)) in (head..).zip(chain) {
            let descriptor = self.page + 16 * u64::from(n);
            store(descriptor, address);
            store(descriptor + 8, len as u32);
            store(descriptor + 12, flags | u16::from(usize::from(n - head) + 1 < chain.len()));
            store(descriptor + 14, n + 1);
        }
        let (turn, _) = self.counts();
        store(self.page + AVAILABLE + 4 + 2 * u64::from(turn % self.size), head);
        store(self.page + AVAILABLE + 2, turn.wrapping_add(1));
    }

    pub fn notify(&self) {
        self.device.set(0x50, self.number);
    }

    /// Submits a chain, and waits for it.
    pub fn request(&self, chain: &[Buffer]) {
        self.offer(0, chain);
        self.notify();
        while self.in_flight() > 0 {}
    }
}
