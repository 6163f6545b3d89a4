//! Drivers for the disk, the network, the balloon and the random number device.

use crate::protocol::{FRAME_BYTES, NO_DEVICE};
use crate::virtio::{DEVICE_WRITES, Device, Queue};
use crate::{load, store};

const NET: u64 = 1;
const BLOCK: u64 = 2;
const RNG: u64 = 4;
const BALLOON: u64 = 5;
const FRAMES_IN_FLIGHT: u16 = 16;
/// Room for the longest frame and its header.
const FRAME_ROOM: u64 = 68 << 10;
const NET_HEADER_BYTES: u64 = 12;

/// The last of so many small queues of a device.
fn open(kind: u64, features: u32, queues: u32) -> Option<Queue> {
    let device = Device::find(kind)?;
    device.set_up(features, queues, 4);
    Some(device.queue(queues - 1, 4))
}

/// Block requests of virtio's `kind` on the first drive, one after another, each for the next `count` blocks and all
/// with the same memory. Returns the worst status.
pub fn disk(kind: u64, block: u64, count: u64, memory: u64, requests: u64) -> u64 {
    let Some(queue) = open(BLOCK, 0, 1) else { return NO_DEVICE };
    let (header, range, status) = (queue.scratch(), queue.scratch() + 16, queue.scratch() + 32);
    let data = match kind {
        0 => (memory, count * 4096, DEVICE_WRITES),
        1 => (memory, count * 4096, 0),
        _ => (range, 16, 0),
    };
    let request = |sector: u64| {
        store(header, kind);
        store(header + 8, sector);
        store(range, sector);
        store(range + 8, count * 8);
        queue.request(&[(header, 16, 0), data, (status, 1, DEVICE_WRITES)]);
        u64::from(load::<u8>(status))
    };
    (0..requests).map(|n| (block + n * count) * 8).map(request).fold(0, u64::max)
}

pub fn report_free(memory: u64, pages: u64) -> u64 {
    open(BALLOON, 1 << 5, 3).map_or(NO_DEVICE, |queue| {
        queue.request(&[(memory, pages * 4096, DEVICE_WRITES)]);
        0
    })
}

pub fn random() -> u64 {
    open(RNG, 0, 1).map_or(NO_DEVICE, |queue| {
        queue.request(&[(queue.scratch(), 8, DEVICE_WRITES)]);
        load(queue.scratch())
    })
}

/// Sends frames that are for nobody, or receives frames, with several in flight. Returns their bytes.
pub fn network(sends: bool, frames: u64, memory: u64) -> u64 {
    const TAKES_LONG_FRAMES: u32 = 1 << 1 | 1 << 7;
    let Some(device) = Device::find(NET) else { return NO_DEVICE };
    device.set_up(TAKES_LONG_FRAMES, 2, FRAMES_IN_FLIGHT);
    let queue = device.queue(sends.into(), FRAMES_IN_FLIGHT);
    let (mut offered, mut finished, mut bytes, (_, first)) = (0, 0, 0, queue.counts());
    while finished < frames {
        let wanted = frames.min(finished + u64::from(FRAMES_IN_FLIGHT));
        for head in (offered..wanted).map(|frame| frame as u16 % FRAMES_IN_FLIGHT) {
            let (len, flags) =
                if sends { (NET_HEADER_BYTES + FRAME_BYTES, 0) } else { (FRAME_ROOM, DEVICE_WRITES) };
            queue.offer(head, &[(memory + u64::from(head) * FRAME_ROOM, len, flags)]);
        }
        if core::mem::replace(&mut offered, wanted) < wanted {
            queue.notify();
        }
        while queue.counts().1 != first.wrapping_add(finished as u16) {
            let (_, written) = queue.used(first.wrapping_add(finished as u16));
            bytes += if sends { FRAME_BYTES } else { written - NET_HEADER_BYTES };
            finished += 1;
        }
    }
    bytes
}
