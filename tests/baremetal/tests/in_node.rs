//! The VMM's tests in the emulated node, which has hardware-style KVM, with memory mapped from ublk.

mod suite;

const BACKING: aenv_store::MemoryBacking = aenv_store::MemoryBacking::Ublk;
/// How many random sequences the model test runs.
const SEQUENCES: u32 = 1;
/// How many pages a scattered capture has: more than a start maps one by one.
const SCATTERED_PAGES: u64 = 4_200;
