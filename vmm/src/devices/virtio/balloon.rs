//! virtio-balloon, for free page reporting alone: memory that the guest frees goes back to the host.
//! The balloon itself is never asked to grow.

use std::os::fd::RawFd;

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{Device, Fault, Queue};
use crate::memory::Ram;

const F_REPORTING: u32 = 5;
/// After inflate and deflate; the queues of features that are not offered take no number.
const REPORTING_QUEUE: usize = 2;

pub struct Balloon(Ram);

impl Balloon {
    pub fn new(ram: Ram) -> Self {
        Self(ram)
    }
}

impl Device for Balloon {
    fn kind(&self) -> u32 {
        VIRTIO_ID_BALLOON
    }

    fn features(&self) -> u64 {
        1 << F_REPORTING
    }

    fn queue_sizes(&self) -> &'static [u16] {
        &[16, 16, 64]
    }

    fn config(&self) -> Vec<u8> {
        vec![0; 8]
    }

    fn wake_sources(&self) -> Vec<RawFd> {
        Vec::new()
    }

    fn serve(&mut self, queues: &mut [Queue], _: u64) -> Result<(), Fault> {
        for (number, queue) in queues.iter_mut().enumerate() {
            while let Some(chain) = queue.pop()? {
                if number == REPORTING_QUEUE {
                    chain.writable.segments().try_for_each(|(address, len)| self.0.free(address, len))?;
                }
                queue.complete(chain.head, 0)?;
            }
        }
        Ok(())
    }

    fn drain(&mut self, _: &mut [Queue]) -> Result<(), Fault> {
        Ok(())
    }

    fn reset(&mut self) {}
}
