//! Gives cold page cache back to the host, which takes freed pages through the balloon.
//!
//! Cache is cold when the whole guest has gone quiet. The amount that it was restored with stays: those
//! pages are shared with its siblings, so freeing them would save nothing. The kernel's own reclaimer of
//! cold pages (DAMON) samples all the time; this sets a timer only after some activity.

use std::cell::Cell;
use std::time::Duration;
use std::{fs, io};

use tokio::sync::Notify;

use super::Balloon;
use crate::metrics::{CpuMeter, table_value};

/// Twice this is less than the host waits before it pages a quiet guest out, which would write the cache to its disk.
const QUIET_PERIOD: Duration = Duration::from_secs(15);
const QUIET_CPU_PERCENT: f64 = 5.0;
/// Room for a shell, an interpreter and their libraries.
const LEAST_KEPT_BYTES: u64 = 32 << 20;
/// Less than this is neither growth nor worth reclaiming.
const NEGLIGIBLE_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub struct PageCache {
    activity: Notify,
    was_active: Cell<bool>,
    was_restored: Cell<bool>,
}

impl PageCache {
    pub fn note_activity(&self) {
        // Only the first of a spell wakes the task, unless it has a restore to take note of.
        if !self.was_active.replace(true) || self.was_restored.get() {
            self.activity.notify_one();
        }
    }

    /// The cache is measured at the next activity, which keeps that off the path to being ready.
    pub fn note_restore(&self) {
        self.was_restored.set(true);
    }

    pub async fn reclaim_when_cold(&self, balloon: &Balloon) -> io::Result<()> {
        let mut kept = LEAST_KEPT_BYTES;
        loop {
            self.activity.notified().await;
            let cached = self.quiet_size(&mut kept).await?;
            if cached > kept + NEGLIGIBLE_BYTES {
                balloon.start_if_much_is_used();
                // It fails when less could be freed than was asked for.
                let reclaim = move || fs::write("/sys/fs/cgroup/memory.reclaim", (cached - kept).to_string());
                let _ = tokio::task::spawn_blocking(reclaim).await;
            }
        }
    }

    /// Waits out a quiet period, and returns the cache's size then.
    async fn quiet_size(&self, kept: &mut u64) -> io::Result<u64> {
        let cpu = CpuMeter::default();
        let mut cached = u64::MAX;
        loop {
            let before = std::mem::replace(&mut cached, cached_bytes()?);
            let is_busy = cpu.percent_busy(&fs::read_to_string("/proc/stat")?) > QUIET_CPU_PERCENT;
            let was_restored = self.was_restored.take();
            if was_restored {
                *kept = cached.max(LEAST_KEPT_BYTES);
            }
            if !(self.was_active.take()
                || was_restored
                || is_busy
                || cached.abs_diff(before) > NEGLIGIBLE_BYTES)
            {
                return Ok(cached);
            }
            let restored = async {
                while !self.was_restored.get() {
                    self.activity.notified().await;
                }
            };
            // Either way it is time to look again.
            let _ = tokio::time::timeout(QUIET_PERIOD, restored).await;
        }
    }
}

fn cached_bytes() -> io::Result<u64> {
    let memory = fs::read_to_string("/proc/meminfo")?;
    Ok(["Active(file):", "Inactive(file):"].iter().filter_map(|list| table_value(&memory, list)).sum::<u64>()
        << 10)
}
