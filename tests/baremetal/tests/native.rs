//! The VMM's tests on this machine's own KVM, with memory mapped from files.

mod paging;
mod suite;

const BACKING: aenv_store::MemoryBacking = aenv_store::MemoryBacking::Files;
/// How many random sequences the model test runs.
const SEQUENCES: u32 = 12;
/// How many pages a scattered capture has: more than a start maps one by one.
const SCATTERED_PAGES: u64 = 65_536;
