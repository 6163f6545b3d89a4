//! Tests of the VMM and of the crate that drives it, with the bare-metal guest.

#![allow(clippy::unwrap_used)]

mod capture;
mod failures;
mod held_writer;
mod machine;
mod model;
mod rewind;
mod soak;

use std::path::Path;

use aenv_baremetal::Rig;

const MIB: u64 = 1 << 20;
const PAGES_PER_MIB: u64 = 256;

/// A count of children for which starting early always pays, and one for which it never does.
const EARLY: usize = 0;
const LATE: usize = usize::MAX;

fn rig() -> Rig {
    rig_in(&std::env::temp_dir())
}

pub fn rig_in(parent: &Path) -> Rig {
    Rig::new(parent, crate::BACKING, true).unwrap()
}
