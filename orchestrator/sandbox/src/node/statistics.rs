//! How the node as a whole is doing. Nothing here wakes a guest, or walks its page tables.

use std::fs;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::Node;
use crate::host_memory::value;
use crate::lifecycle::State;
use crate::timings::{StageHistograms, Totals};
use crate::usage::private_bytes;

/// One reading of a node.
#[derive(Default)]
pub struct Statistics {
    /// Sandboxes that run.
    pub running: u64,
    /// Sandboxes that are paused.
    pub paused: u64,
    /// VMMs that wait in the warm pool.
    pub warm_vmms: u64,
    /// The sizes of the running guests.
    pub allocated_bytes: u64,
    /// What they and their VMMs hold alone.
    pub private_bytes: u64,
    /// Pages of files that the host has mapped, each counted once. Nearly all are memory layers'.
    pub shared_bytes: u64,
    /// How often a guest has been paged out.
    pub page_outs: u64,
    /// How often a sandbox has been paused for want of memory.
    pub memory_pauses: u64,
    /// Chunks of remote layers on the node's disk.
    pub cache_bytes: u64,
    /// Captures and deletions that the repository has yet to get.
    pub upload_backlog: u64,
    /// The age of the oldest of those.
    pub upload_lag: Duration,
    /// Since the server started.
    pub operations: Totals,
}

impl Node {
    /// The time of every operation since the server started.
    pub fn latencies(&self) -> StageHistograms {
        self.0.drivers.latencies.histograms.clone()
    }

    /// Blocks.
    pub fn statistics(&self) -> Statistics {
        let bytes_in = |path: &str, name| {
            value(&fs::read_to_string(path).unwrap_or_default(), name).unwrap_or(0u64) << 10
        };
        let (backlog, upload_lag) = self.catalog().backlog();
        let mut statistics = Statistics {
            warm_vmms: self.launcher().host.warm_count() as u64,
            shared_bytes: bytes_in("/proc/meminfo", "Mapped:"),
            cache_bytes: self.catalog().store().cache_bytes(),
            upload_backlog: backlog as u64,
            upload_lag,
            operations: aenv_common::lock(&self.0.drivers.latencies.totals).clone(),
            page_outs: self.0.drivers.page_outs.load(Ordering::Relaxed),
            memory_pauses: self.0.drivers.memory_pauses.load(Ordering::Relaxed),
            ..Statistics::default()
        };
        for sandbox in self.sandboxes() {
            let record = sandbox.record();
            if let State::Paused { .. } = record.lifecycle.state {
                statistics.paused += 1;
                continue;
            }
            statistics.running += 1;
            statistics.allocated_bytes += record.size.memory_bytes();
            statistics.private_bytes += sandbox.pid().map_or(0, private_bytes);
        }
        statistics
    }
}
