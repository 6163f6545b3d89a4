//! The node's recent readings, for the console's charts. They are bounded, and kept in memory only.
//!
//! Intervals end at multiples of their length, so that a gateway can add up those of its nodes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, Weak};
use std::time::Duration;

use aenv_common::{blocking, lock};
use aenv_sandbox::{Statistics, Totals};
use aenv_types::now;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Context;

const INTERVAL: Duration = Duration::from_secs(10);
const MAX_INTERVALS: usize = 180;

/// The operations of one kind that succeeded in an interval.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Operations {
    count: u64,
    /// What they took together.
    seconds: f64,
}

/// Ten seconds of a node. Sizes and numbers are those at its end.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Interval {
    /// In seconds since the Unix epoch.
    pub end: i64,
    running: u64,
    paused: u64,
    warm_vmms: u64,
    private_bytes: u64,
    shared_bytes: u64,
    cache_bytes: u64,
    upload_backlog: u64,
    /// By their names, such as `create`.
    operations: BTreeMap<String, Operations>,
}

impl Interval {
    /// Adds another node's.
    pub fn add(&mut self, other: &Interval) {
        self.running += other.running;
        self.paused += other.paused;
        self.warm_vmms += other.warm_vmms;
        self.private_bytes += other.private_bytes;
        self.shared_bytes += other.shared_bytes;
        self.cache_bytes += other.cache_bytes;
        self.upload_backlog += other.upload_backlog;
        for (name, more) in &other.operations {
            let sum = self.operations.entry(name.clone()).or_default();
            (sum.count, sum.seconds) = (sum.count + more.count, sum.seconds + more.seconds);
        }
    }
}

#[derive(Default)]
struct Past {
    intervals: VecDeque<Interval>,
    /// At the end of the last.
    totals: Totals,
}

impl Past {
    /// The interval that follows the last one, as far as it has come.
    fn next(&self, end: i64, reading: &Statistics) -> Interval {
        let operations = reading.operations.iter().filter_map(|(name, (count, took))| {
            let (old_count, old_took) = self.totals.get(name).copied().unwrap_or_default();
            let seconds = took.saturating_sub(old_took).as_secs_f64();
            (*count > old_count)
                .then(|| ((*name).to_owned(), Operations { count: count - old_count, seconds }))
        });
        Interval {
            end,
            running: reading.running,
            paused: reading.paused,
            warm_vmms: reading.warm_vmms,
            private_bytes: reading.private_bytes,
            shared_bytes: reading.shared_bytes,
            cache_bytes: reading.cache_bytes,
            upload_backlog: reading.upload_backlog,
            operations: operations.collect(),
        }
    }
}

#[derive(Default)]
pub(crate) struct History(Mutex<Past>);

/// The end of the interval that is under way.
fn next_end() -> i64 {
    let length = INTERVAL.as_secs() as i64;
    (now().timestamp() / length + 1) * length
}

impl History {
    /// Ends an interval. If the clock has gone back, it takes the place of those that seem later.
    fn close(&self, end: i64, reading: Statistics) {
        let mut past = lock(&self.0);
        let interval = past.next(end, &reading);
        past.intervals.retain(|earlier| earlier.end < end);
        if past.intervals.len() == MAX_INTERVALS {
            past.intervals.pop_front();
        }
        past.intervals.push_back(interval);
        past.totals = reading.operations;
    }

    /// The intervals that end at `since` or later. The last is still under way.
    pub fn since(&self, since: i64, reading: &Statistics) -> Vec<Interval> {
        let (past, end) = (lock(&self.0), next_end());
        let ended = past.intervals.iter().filter(|interval| (since..end).contains(&interval.end));
        ended.cloned().chain([past.next(end, reading)]).collect()
    }
}

/// Reads the node at the end of each interval, for as long as the API is there.
pub(crate) async fn record(context: Weak<Context>) {
    loop {
        let end = next_end();
        // A little late, so that the next round does not find the same end.
        let wait = Duration::from_millis((end * 1000 - now().timestamp_millis()).max(0) as u64 + 20);
        tokio::time::sleep(wait).await;
        let Some(context) = context.upgrade() else { return };
        blocking(move || context.history.close(end, context.node.statistics())).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(creates: u64) -> Statistics {
        let operations = [("create", (creates, Duration::from_secs(2 * creates)))].into();
        Statistics { running: creates, operations, ..Statistics::default() }
    }

    #[test]
    fn each_operation_counts_in_one_interval_and_the_oldest_are_forgotten() {
        let history = History::default();
        (1..=1000).for_each(|round| history.close(round * 10, reading(3 * round as u64)));
        let all = history.since(0, &reading(3001));
        assert_eq!((all.len(), all[0].end), (MAX_INTERVALS + 1, 8210));
        let [ended, current] = &mut history.since(10_000, &reading(3001))[..] else { panic!() };
        assert_eq!(ended.operations["create"], Operations { count: 3, seconds: 6.0 });
        ended.add(current);
        assert_eq!(
            (ended.running, &ended.operations["create"]),
            (6001, &Operations { count: 4, seconds: 8.0 })
        );
        assert!(history.since(i64::MAX, &reading(3000))[0].operations.is_empty());
    }
}
