//! How long each stage of an operation took, and how long all operations have taken.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aenv_common::lock;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

/// A stopwatch with named laps. It displays as the value of a `Server-Timing` header.
#[derive(Clone, Debug)]
pub struct Timings {
    started: Instant,
    lap_started: Instant,
    stages: Vec<(&'static str, Duration)>,
}

impl Timings {
    /// Starts the first stage.
    pub fn start() -> Timings {
        let now = Instant::now();
        Timings { started: now, lap_started: now, stages: Vec::new() }
    }

    /// Ends the present stage under this name, and starts the next.
    pub fn lap(&mut self, stage: &'static str) {
        let now = Instant::now();
        let took = now - std::mem::replace(&mut self.lap_started, now);
        match self.stages.iter_mut().find(|(name, _)| *name == stage) {
            Some((_, sum)) => *sum += took,
            None => self.stages.push((stage, took)),
        }
    }

    /// The stages so far, and then the total.
    pub(crate) fn stages(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        self.stages.iter().copied().chain([("total", self.started.elapsed())])
    }
}

impl fmt::Display for Timings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stages =
            self.stages().map(|(stage, took)| format!("{stage};dur={:.3}", took.as_secs_f64() * 1e3));
        f.write_str(&stages.collect::<Vec<_>>().join(", "))
    }
}

/// Seconds taken, by operation and stage.
pub type StageHistograms = Family<[(&'static str, &'static str); 2], Histogram>;

/// How often each operation has succeeded, and how long all of those took.
pub type Totals = BTreeMap<&'static str, (u64, Duration)>;

pub(crate) struct Latencies {
    pub histograms: StageHistograms,
    pub totals: Mutex<Totals>,
}

impl Default for Latencies {
    /// From half a millisecond to a minute.
    fn default() -> Self {
        Latencies {
            histograms: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.0005, 2.0, 18))),
            totals: Mutex::default(),
        }
    }
}

impl Latencies {
    /// Takes note of an operation that has just succeeded.
    pub fn observe(&self, operation: &'static str, timings: &Timings) {
        for (stage, took) in timings.stages() {
            let labels = [("operation", operation), ("stage", stage)];
            self.histograms.get_or_create(&labels).observe(took.as_secs_f64());
        }
        let mut totals = lock(&self.totals);
        let (count, took) = totals.entry(operation).or_default();
        (*count, *took) = (*count + 1, *took + timings.started.elapsed());
    }
}
