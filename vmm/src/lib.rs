//! A virtual machine monitor whose memory and disks are stacks of layers.
//!
//! One process runs one guest, on three kinds of thread: the control thread answers the server
//! on its socket, one thread for each vCPU runs guest code, and one serves the virtio queues. Each
//! is confined by its own seccomp list before the guest exists. Only the control thread starts and
//! stops the others, so a frozen guest has no other thread touching its memory.

mod arch;
mod capture;
mod control;
mod devices;
mod error;
mod layout;
mod memory;
mod notice;
mod prefetch;
mod process;
mod program;
mod remap;
mod rewind;
mod standalone;
mod state;
mod succession;
mod vcpu;
mod vm;

pub use program::main;
