//! Room on the host's disk for an upper to grow into.
//!
//! It is allocated before a write is taken from the queue. So on a full disk the write stays there and the
//! guest waits, where an error would make it abort its file system's journal.

use std::fs::File;
use std::ops::RangeInclusive;

use rustix::fs::{FallocateFlags, fallocate, fstatfs};
use rustix::io::Errno;

/// How much is allocated beyond the need: an eighth of it, within these bounds.
const AHEAD: RangeInclusive<u64> = 128 << 10..=8 << 20;

pub struct Room {
    /// What must stay free. Without it nothing is allocated ahead, and nothing waits.
    pub free_bytes: Option<u64>,
    allocated: u64,
}

impl Room {
    pub fn new(free_bytes: Option<u64>) -> Self {
        Self { free_bytes, allocated: 0 }
    }

    /// Whether `upper` may grow to `size` now.
    pub fn allocate(&mut self, upper: &File, size: u64) -> bool {
        let Some(free_bytes) = self.free_bytes.filter(|_| size > self.allocated) else { return true };
        let more = size + (size / 8).clamp(*AHEAD.start(), *AHEAD.end()) - self.allocated;
        let available =
            fstatfs(upper).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_bsize as u64));
        // Any other error is the write's to report.
        let has_room = available >= free_bytes.saturating_add(more)
            && !matches!(
                fallocate(upper, FallocateFlags::empty(), self.allocated, more),
                Err(Errno::NOSPC | Errno::DQUOT)
            );
        self.allocated += if has_room { more } else { 0 };
        has_room
    }
}
