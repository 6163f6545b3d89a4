//! virtio-rng: random bytes from the host's kernel.

use std::io;
use std::os::fd::RawFd;

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Device, Fault, Queue};

/// The kernel never cuts a draw of this size short, and a device may answer with less than was asked.
const MOST_BYTES: usize = 256;

/// Fills at most [`MOST_BYTES`].
pub fn fill(bytes: &mut [u8]) -> io::Result<()> {
    rustix::io::retry_on_intr(|| getrandom(&mut *bytes, GetRandomFlags::empty()))?;
    Ok(())
}

pub struct Rng;

impl Device for Rng {
    fn kind(&self) -> u32 {
        VIRTIO_ID_RNG
    }

    fn features(&self) -> u64 {
        0
    }

    fn queue_sizes(&self) -> &'static [u16] {
        &[16]
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn wake_sources(&self) -> Vec<RawFd> {
        Vec::new()
    }

    fn serve(&mut self, queues: &mut [Queue], _: u64) -> Result<(), Fault> {
        let queue = &mut queues[0];
        while let Some(mut chain) = queue.pop()? {
            let bytes = &mut [0; MOST_BYTES][..chain.writable.len().min(MOST_BYTES)];
            fill(bytes)?;
            chain.writable.write(queue.memory(), bytes)?;
            queue.complete(chain.head, bytes.len())?;
        }
        Ok(())
    }

    fn drain(&mut self, _: &mut [Queue]) -> Result<(), Fault> {
        Ok(())
    }

    fn reset(&mut self) {}
}
