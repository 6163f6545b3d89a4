//! How the node as a whole is doing. Nothing here wakes a guest, or walks its page tables.

use std::fs;
use std::time::Duration;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::host_memory::value;
use crate::{Node, State, Timings};

/// Seconds taken, by operation and stage.
pub type StageHistograms = Family<[(&'static str, &'static str); 2], Histogram>;

pub(crate) struct Latencies(StageHistograms);

impl Default for Latencies {
    /// From half a millisecond to a minute.
    fn default() -> Self {
        Self(Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.0005, 2.0, 18))))
    }
}

impl Latencies {
    /// Takes note of an operation that has just succeeded.
    pub fn observe(&self, operation: &'static str, timings: &Timings) {
        for (stage, took) in timings.stages() {
            self.0.get_or_create(&[("operation", operation), ("stage", stage)]).observe(took.as_secs_f64());
        }
    }
}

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
    /// Chunks of remote layers on the node's disk.
    pub cache_bytes: u64,
    /// Captures and deletions that the repository has yet to get.
    pub upload_backlog: u64,
    /// The age of the oldest of those.
    pub upload_lag: Duration,
}

impl Node {
    /// The time of every operation since the server started.
    pub fn latencies(&self) -> StageHistograms {
        self.0.latencies.0.clone()
    }

    /// Blocks.
    pub fn statistics(&self) -> Statistics {
        let bytes_in = |path: &str, name| {
            value(&fs::read_to_string(path).unwrap_or_default(), name).unwrap_or(0u64) << 10
        };
        let mut statistics = Statistics {
            warm_vmms: self.0.launcher.host.warm_count() as u64,
            shared_bytes: bytes_in("/proc/meminfo", "Mapped:"),
            cache_bytes: self.layer_store().cache_bytes(),
            upload_backlog: self.archives().iter().map(|archive| archive.backlog() as u64).sum(),
            upload_lag: self.archives().iter().map(|archive| archive.lag()).max().unwrap_or_default(),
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
            statistics.private_bytes +=
                sandbox.pid().map_or(0, |pid| bytes_in(&format!("/proc/{pid}/status"), "RssAnon:"));
        }
        statistics
    }
}
