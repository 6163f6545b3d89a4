//! A guest with no operating system, for testing and timing the VMM at native speed, and its driver.

mod command;
#[path = "../guest/protocol.rs"]
pub mod protocol;
mod rig;

// Never compiled here; this lets rustfmt find it.
#[cfg(false)]
#[path = "../guest/main.rs"]
mod guest;

pub use command::{Command, Decoder, Pages};
pub use rig::{Guest, Rig, built_binary};

/// The guest, as an ELF kernel.
pub const KERNEL: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest.elf"));
