//! A guest that makes nearly valid requests of a device, scribbles on its rings, and writes any register.
//!
//! Whatever it does, the device writes only to buffers that it was given and to its used rings; every page that it
//! changes goes into the next capture; its state can be restored; and a reset makes it work again.

use std::ops::Range;

use aenv_fuzz_kit::{Choices, Random};
use aenv_vmm_protocol::PAGE;
use virtio_bindings::virtio_ring::*;
use vm_memory::GuestMemoryBackend;

use crate::devices::virtio::Device;
use crate::devices::virtio::driver::{AVAILABLE, Driver, FIRST_BUFFER, QUEUE_SIZE, Segment, USED, ring};
use crate::memory::Ram;

/// After the rings come headers, then noise for the device to read, then room for it to write.
const NOISE: u64 = FIRST_BUFFER + PAGE;
const ROOM: u64 = 0x8000;
const MEMORY_BYTES: u64 = 0x1_0000;
const DESCRIPTOR_BYTES: u64 = 16;
const RUNNING: u32 = 15;

/// A request as an honest driver would make it.
#[derive(Default)]
pub struct Request {
    pub queue: usize,
    pub header: Vec<u8>,
    pub bytes_out: u32,
    pub rooms: Vec<u32>,
}

/// A kind of device, with the host's side of it.
pub trait Subject: Default {
    type Device: Device;

    /// A new device. `features` are those that its driver will take, if they are offered.
    fn device(&mut self, ram: &Ram, features: u32) -> Self::Device;

    fn request(&mut self, choices: &mut Choices) -> Request;

    /// Makes something happen on the host's side.
    fn stir(&mut self, _: &Driver<Self::Device>, _: &mut Choices) {}

    /// Checks a device that has been brought up anew.
    fn conclude(&mut self, _: &mut Driver<Self::Device>) {}
}

pub struct Guest<S: Subject> {
    pub subject: S,
    pub driver: Driver<S::Device>,
    pub features: u32,
    /// All that descriptors have let the device write since its reset, and all the tables that they were in.
    granted: Vec<Range<u64>>,
    tables: Vec<Range<u64>>,
    /// Whether the queues are known to be where the driver put them.
    knows_queues: bool,
}

impl<S: Subject> Guest<S> {
    pub fn new(wanted: u32) -> Self {
        let (mut subject, (ram, window)) = (S::default(), super::machine(MEMORY_BYTES));
        let device = subject.device(&ram, wanted);
        let features = offered(&device) & wanted;
        let driver = Driver::on(device, ram, window);
        driver.put(FIRST_BUFFER, &Random(0).bytes(PAGE as usize).repeat(12));
        let mut guest =
            Self { subject, driver, features, granted: vec![], tables: vec![], knows_queues: true };
        guest.bring_up(&[]);
        guest
    }

    fn bring_up(&mut self, last_words: &[(u32, u32)]) {
        self.driver.bring_up(self.features, last_words);
        self.knows_queues = last_words.is_empty();
        self.granted = (0..3).map(|queue| ring(queue) + USED..ring(queue) + PAGE).collect();
        self.tables =
            (0..3).map(|queue| ring(queue)..ring(queue) + DESCRIPTOR_BYTES * u64::from(QUEUE_SIZE)).collect();
    }

    pub fn offer(&mut self, choices: &mut Choices) {
        let (Request { queue, header, bytes_out, rooms }, slot) =
            (self.subject.request(choices), choices.below(16) as u64);
        let header_at = FIRST_BUFFER + 256 * slot;
        self.driver.put(header_at, &header);
        let mut whole = vec![(header_at, header.len() as u32, false), (NOISE, bytes_out, false)];
        whole.extend((0..).zip(rooms).map(|(n, len)| (ROOM + PAGE * ((slot + 3 * n) % 5), len, true)));

        let mut chain: Vec<Segment> = Vec::new();
        for (address, len, is_writable) in whole.into_iter().filter(|segment| segment.1 > 0) {
            let cut = if choices.one_in(4) { choices.below(len as usize) as u32 } else { 0 };
            chain.extend((cut > 0).then_some((address, cut, is_writable)));
            let (address, len) =
                (choices.mostly(address + u64::from(cut)), choices.mostly((len - cut).into()));
            chain.push((address, len as u32, is_writable ^ choices.one_in(64)));
        }
        if !choices.one_in(4) {
            self.driver.offer(queue, &chain);
            return;
        }
        let table = 256 * slot;
        for (at, &(address, len, is_writable)) in (0..).zip(&chain) {
            let flags = u64::from(at + 1 < chain.len() as u64) | u64::from(is_writable) << 1;
            let words = [address, u64::from(len) | flags << 32 | choices.mostly(at + 1) << 48];
            self.driver.put(table + DESCRIPTOR_BYTES * at, words.map(u64::to_le_bytes).as_flattened());
        }
        let head = self.driver.offer(queue, &[(table, chain.len() as u32 * DESCRIPTOR_BYTES as u32, false)]);
        self.driver
            .put(ring(queue) + DESCRIPTOR_BYTES * u64::from(head) + 12, &[VRING_DESC_F_INDIRECT as u8]);
    }

    /// Notes what each descriptor lets the device write, whether or not it is in a chain.
    fn survey(&mut self, memory: &[u8]) {
        let mut next = 0;
        while let Some(table) = self.tables.get(next).filter(|_| self.knows_queues).cloned() {
            for descriptor in memory[table.start as usize..table.end as usize].as_chunks::<16>().0 {
                let [start, rest] = [0, 1].map(|half| u64::from_le_bytes(descriptor.as_chunks().0[half]));
                let range =
                    start.min(MEMORY_BYTES)..start.saturating_add(rest as u32 as u64).min(MEMORY_BYTES);
                let list = match (rest >> 32) as u32 {
                    flags if flags & VRING_DESC_F_INDIRECT != 0 && next < 3 => &mut self.tables,
                    flags if flags & VRING_DESC_F_WRITE != 0 => &mut self.granted,
                    _ => continue,
                };
                if !range.is_empty() && !list.contains(&range) {
                    list.push(range);
                }
            }
            next += 1;
        }
        // A device that rewrites its own descriptors may have been given anything.
        let is_apart = |a: &Range<u64>| self.tables.iter().all(|b| a.end <= b.start || b.end <= a.start);
        self.knows_queues &= self.granted.iter().all(is_apart);
    }

    /// Gives the device a turn, and checks what it did to memory.
    fn serve(&mut self) {
        let mut before = self.driver.bytes(0, MEMORY_BYTES as usize);
        self.survey(&before);
        let ram = &self.driver.ram;
        let take_changes = || {
            let region = ram.guest().iter().next().unwrap().get_mmap();
            let words = region.bitmap().take().chain(ram.take_freed());
            words.filter(|(position, _)| *position == 0).fold(0, |all, (_, word)| all | word)
        };
        take_changes();
        self.driver.mmio.serve();
        let (changes, after) = (take_changes(), self.driver.bytes(0, MEMORY_BYTES as usize));
        for (page, (old, new)) in before.chunks(PAGE as usize).zip(after.chunks(PAGE as usize)).enumerate() {
            let is_tracked = old == new || changes >> page & 1 == 1;
            assert!(is_tracked || self.driver.status() != RUNNING, "a capture would miss page {page}");
        }
        for range in self.granted.iter().map(|range| range.start as usize..range.end as usize) {
            before[range.clone()].copy_from_slice(&after[range]);
        }
        assert!(!self.knows_queues || before == after, "the device wrote outside its buffers");
    }
}

pub fn offered(device: &impl Device) -> u32 {
    device.features() as u32 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC
}

fn register_write(choices: &mut Choices) -> (u32, u32) {
    let usual = 4 * choices.below(0x2A) as u64;
    (choices.mostly(usual) as u32, choices.number() as u32)
}

pub fn run<S: Subject>(script: &[u8]) -> bool {
    let choices = &mut Choices(script);
    let (mut guest, mut has_answered) = (Guest::<S>::new(!(choices.number() as u32)), false);
    while choices.remain() {
        match choices.below(32) {
            0..12 => guest.offer(choices),
            12..22 => {
                let interrupts = guest.driver.interrupts();
                guest.serve();
                has_answered |= guest.driver.interrupts() > interrupts && guest.driver.status() == RUNNING;
            }
            22..26 => guest.subject.stir(&guest.driver, choices),
            26 => {
                let at = ring(choices.below(3))
                    + choices.pick(&[0, 128, AVAILABLE, USED])
                    + choices.below(128) as u64;
                guest.driver.put(at, &choices.number().to_le_bytes()[..choices.pick(&[1, 2, 4, 8])]);
            }
            27 => {
                let (register, value) = register_write(choices);
                guest.driver.mmio.write(register, &value.to_le_bytes()[..choices.pick(&[4, 4, 4, 2])]);
                guest.knows_queues &= register != virtio_bindings::virtio_mmio::VIRTIO_MMIO_STATUS;
            }
            28 => guest.bring_up(&[]),
            29 => guest.bring_up(&Vec::from_iter((0..choices.below(4)).map(|_| register_write(choices)))),
            _ => {
                guest.driver.mmio.drain();
                if choices.one_in(2) {
                    guest.driver.restore(guest.subject.device(&guest.driver.ram, guest.features));
                }
            }
        }
    }
    guest.serve();
    guest.bring_up(&[]);
    guest.serve();
    assert_eq!(guest.driver.status(), RUNNING);
    guest.subject.conclude(&mut guest.driver);
    has_answered
}
