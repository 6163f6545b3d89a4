//! Whether a running sandbox is idle: no request or stream is open, none has been for a while, and its
//! guest has hardly computed meanwhile.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_common::lock;
use tokio::sync::Notify;

use crate::error::{Error, Result};
use crate::usage::runnable_time;

/// A VMM takes a few streams more, which stay for the server's own requests.
const MAX_VISITS: usize = 4000;
/// A guest that uses more than one part in this many of a core is at work.
const BUSY_SHARE: u32 = 10;

/// A sandbox's requests.
pub(crate) struct Traffic {
    counts: Mutex<Counts>,
    /// Told of each new request.
    pub arrivals: Notify,
}

struct Counts {
    open: usize,
    closed_at: Option<Instant>,
    active_at: Instant,
}

impl Default for Traffic {
    fn default() -> Traffic {
        let counts = Counts { open: 0, closed_at: None, active_at: Instant::now() };
        Traffic { counts: counts.into(), arrivals: Notify::new() }
    }
}

/// One open request.
pub(crate) struct Visit(Arc<Traffic>);

impl Traffic {
    pub fn visit(self: &Arc<Self>) -> Result<Visit> {
        let mut counts = lock(&self.counts);
        if counts.open == MAX_VISITS {
            return Err(Error::Busy(format!("the sandbox has its limit of {MAX_VISITS} open requests")));
        }
        (counts.open, counts.active_at) = (counts.open + 1, Instant::now());
        self.arrivals.notify_waiters();
        Ok(Visit(self.clone()))
    }

    /// When there last was traffic.
    fn latest(&self) -> Option<Instant> {
        let counts = lock(&self.counts);
        if counts.open == 0 { counts.closed_at } else { Some(Instant::now()) }
    }

    /// When a request last began or ended, or the guest was last seen at work. A stream that is merely open does
    /// not count.
    pub fn active_at(&self) -> Instant {
        lock(&self.counts).active_at
    }

    pub fn note_work(&self) {
        lock(&self.counts).active_at = Instant::now();
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let (mut counts, now) = (lock(&self.0.counts), Instant::now());
        *counts = Counts { open: counts.open - 1, closed_at: Some(now), active_at: now };
    }
}

/// A stretch of time in which a VMM may turn out to have been idle.
pub(crate) struct Watch {
    pid: u32,
    since: Instant,
    computed: Duration,
    pub due: Instant,
}

impl Watch {
    pub fn begin(pid: u32, timeout: Duration) -> Watch {
        let since = Instant::now();
        Watch { pid, since, computed: runnable_time(pid), due: since + timeout }
    }

    /// Whether the guest was at work in this stretch. The next one begins, and lasts for `next`.
    pub fn has_worked(&mut self, next: Duration) -> bool {
        let ended = std::mem::replace(self, Watch::begin(self.pid, next));
        self.computed.saturating_sub(ended.computed) * BUSY_SHARE > self.since - ended.since
    }

    /// Once due: whether the sandbox has been idle for `timeout`. Either way the next stretch begins.
    pub fn conclude(&mut self, traffic: &Traffic, timeout: Duration) -> bool {
        if self.has_worked(timeout) {
            return false;
        }
        let quiet_from = traffic.latest().map(|latest| latest + timeout).filter(|due| *due > self.since);
        self.due = quiet_from.unwrap_or(self.due);
        quiet_from.is_none()
    }
}
