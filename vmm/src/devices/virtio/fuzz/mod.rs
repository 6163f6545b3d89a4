//! Fuzzing harnesses for the devices and their saved state. They work through the mock driver, with no KVM.
#![allow(clippy::unwrap_used)]

mod multiplexer;
mod queues;
mod saved_state;
mod subjects;

use std::cell::RefCell;
use std::collections::BTreeMap;

use aenv_fuzz_kit::Harness;

use super::{Window, Windows};
use crate::memory::Ram;

/// virtio-balloon's registers and queues.
pub const BALLOON: Harness = Harness::scripted(queues::run::<subjects::Pages>);
/// virtio-blk's.
pub const BLOCK: Harness = Harness::scripted(queues::run::<subjects::Drive>);
/// virtio-net's.
pub const NET: Harness = Harness::scripted(queues::run::<subjects::Tap>);
/// virtio-rng's.
pub const RNG: Harness = Harness::scripted(queues::run::<subjects::Entropy>);
/// virtio-vsock's.
pub const VSOCK: Harness = Harness::scripted(queues::run::<subjects::Streams>);
/// Several vsock connections at once.
pub const MULTIPLEXER: Harness = Harness::scripted(multiplexer::run);
/// The state of vCPUs and devices.
pub const SAVED_STATE: Harness = Harness { seeds: saved_state::seeds, run: saved_state::run };

/// A guest's memory and a device's registers. Neither is ever freed, so each thread uses its own again.
fn machine(memory_bytes: u64) -> (Ram, &'static Window) {
    thread_local! {
        static MACHINES: RefCell<BTreeMap<u64, (Ram, &'static Window)>> = RefCell::default();
    }
    let new = || (Ram::new(memory_bytes).unwrap(), Windows::leak().of_slot(0));
    MACHINES.with_borrow_mut(|machines| machines.entry(memory_bytes).or_insert_with(new).clone())
}

#[test]
fn seeded_virtio() {
    aenv_fuzz_kit::target(&[(BALLOON, 200), (BLOCK, 200), (NET, 200), (RNG, 200), (VSOCK, 200)]);
}

#[test]
fn seeded_vsock() {
    aenv_fuzz_kit::target(&[(MULTIPLEXER, 200)]);
}

#[test]
fn seeded_saved_state() {
    aenv_fuzz_kit::target(&[(SAVED_STATE, 500)]);
}
