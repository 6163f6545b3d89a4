//! Making the host ready for a sample, the same for both VMMs.

#![allow(unsafe_code)]

use std::time::Duration;

use anyhow::Result;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

/// Lets the host finish with the previous sample, and with processes that were just spawned.
pub async fn settle() {
    tokio::time::sleep(Duration::from_millis(30)).await;
}

/// Touches and frees memory. A host that is itself a VM gives free pages back within seconds, and
/// pays several times over to touch them again, which is not what a row is meant to measure.
pub fn warm_free_memory(mib: u64) -> Result<()> {
    let (len, access) = ((mib << 20) as usize, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, and nothing else ever refers to it.
    unsafe {
        let memory = mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
        let _ = madvise(memory, len, Advice::LinuxHugepage);
        Ok(madvise(memory, len, Advice::LinuxPopulateWrite).and(munmap(memory, len))?)
    }
}
