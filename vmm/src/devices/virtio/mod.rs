//! Virtio 1.x devices on the MMIO transport.
//!
//! A device knows nothing of registers, interrupts or captures: it is handed its queues and serves
//! them. It never keeps a descriptor chain across [`Device::drain`], so the queues' positions are
//! all the state that most devices have.

pub mod balloon;
pub mod block;
mod buffers;
#[cfg(test)]
mod driver;
#[cfg(test)]
mod fuzz;
mod mmio;
pub mod net;
mod queue;
pub mod rng;
pub mod vsock;
mod window;

use std::io;
use std::os::fd::RawFd;

pub use buffers::Buffers;
pub use mmio::{Mmio, TransportState};
pub use queue::{Chain, Queue};
pub use window::{Window, Windows};

/// Why a device has stopped. It stays stopped until the guest resets it.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("a queue is corrupt: {0}")]
    Queue(#[from] virtio_queue::Error),
    #[error("a buffer lies outside memory")]
    Memory(#[from] vm_memory::GuestMemoryError),
    #[error("{0}")]
    Driver(&'static str),
    #[error(transparent)]
    Host(#[from] io::Error),
}

/// One kind of virtio device.
pub trait Device: Send {
    /// The virtio device ID.
    fn kind(&self) -> u32;

    /// The device's own feature bits; the transport adds those of the queues.
    fn features(&self) -> u64;

    /// The most entries in each queue.
    fn queue_sizes(&self) -> &'static [u16];

    /// The configuration space, which never changes.
    fn config(&self) -> Vec<u8>;

    /// Descriptors, besides the doorbell, whose becoming readable calls for [`Self::serve`].
    fn wake_sources(&self) -> Vec<RawFd>;

    /// Does whatever can be done without waiting. `features` are those that the driver took.
    fn serve(&mut self, queues: &mut [Queue], features: u64) -> Result<(), Fault>;

    /// Waits for every request that was taken from a queue, and completes it.
    fn drain(&mut self, queues: &mut [Queue]) -> Result<(), Fault>;

    /// Forgets all that belongs to the driver, which has let go of the device. It was drained before.
    fn reset(&mut self);

    /// Drops what waits for a guest that a rewind is replacing.
    fn drop_input(&mut self) {}
}

/// The mask with these feature bits.
fn feature_mask(bits: &[u32]) -> u64 {
    bits.iter().fold(0, |mask, bit| mask | 1 << bit)
}
