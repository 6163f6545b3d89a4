//! Just enough of a virtio driver for one request at a time, polled. It knows aenv's slots by heart.

use crate::{load, store};

const REGISTERS: u64 = 0xD000_0000;
/// A page for each device's queue and small buffers.
const RINGS: u64 = 8 << 20;
const QUEUE_SIZE: u64 = 4;
const DEVICE_WRITES: u16 = 2;

struct Queue {
    registers: u64,
    page: u64,
    number: u32,
}

impl Queue {
    /// Sets the device up, unless that was done before.
    fn open(slot: u64, number: u32, features: u32) -> Self {
        let (registers, page) = (REGISTERS + slot * 0x200, RINGS + slot * 0x1000);
        let set = |register, value: u32| store(registers + register, value);
        if load::<u32>(registers + 0x70) == 0 {
            set(0x70, 3); // acknowledge, driver
            set(0x20, features);
            set(0x24, 1);
            set(0x20, 1); // version 1
            set(0x70, 11); // features taken
            set(0x30, number);
            set(0x38, QUEUE_SIZE as u32);
            set(0x80, page as u32);
            set(0x90, page as u32 + 0x100);
            set(0xA0, page as u32 + 0x200);
            set(0x44, 1);
            set(0x70, 15); // driver ready
        }
        Self { registers, page, number }
    }

    fn scratch(&self) -> u64 {
        self.page + 0x400
    }

    /// Submits a chain of address, length and flags, and waits for it.
    fn request(&self, chain: &[(u64, u64, u16)]) {
        for (n, &(address, len, flags)) in chain.iter().enumerate() {
            let descriptor = self.page + 16 * n as u64;
            store(descriptor, address);
            store(descriptor + 8, len as u32);
            store(descriptor + 12, flags | u16::from(n + 1 < chain.len()));
            store(descriptor + 14, n as u16 + 1);
        }
        // Every entry of the available ring stays 0, the head of the chain.
        let turn = load::<u16>(self.page + 0x102).wrapping_add(1);
        store(self.page + 0x102, turn);
        store(self.registers + 0x50, self.number);
        while load::<u16>(self.page + 0x202) != turn {}
    }
}

/// A block request of virtio's `kind` on the first drive. Returns its status.
pub fn disk(kind: u64, block: u64, count: u64, memory: u64) -> u64 {
    let queue = Queue::open(4, 0, 0);
    let (header, range, status) = (queue.scratch(), queue.scratch() + 16, queue.scratch() + 32);
    store(header, kind);
    store(header + 8, block * 8);
    store(range, block * 8);
    store(range + 8, count * 8);
    let data = match kind {
        0 => (memory, count * 4096, DEVICE_WRITES),
        1 => (memory, count * 4096, 0),
        _ => (range, 16, 0),
    };
    queue.request(&[(header, 16, 0), data, (status, 1, DEVICE_WRITES)]);
    load::<u8>(status).into()
}

pub fn report_free(memory: u64, pages: u64) -> u64 {
    Queue::open(3, 2, 1 << 5).request(&[(memory, pages * 4096, DEVICE_WRITES)]);
    0
}

pub fn random() -> u64 {
    let queue = Queue::open(0, 0, 0);
    queue.request(&[(queue.scratch(), 8, DEVICE_WRITES)]);
    load(queue.scratch())
}
