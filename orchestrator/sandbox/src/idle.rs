//! Whether a running sandbox is idle: no request or stream is open, none has been for a while, and its
//! guest has hardly computed meanwhile.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_common::lock;

use crate::error::{Error, Result};

/// A VMM takes a few streams more, which stay for the server's own requests.
const MAX_VISITS: usize = 4000;
/// A guest that uses more than one part in this many of a core is at work.
const BUSY_SHARE: u32 = 10;
/// The unit of the times in `/proc`, on every architecture that we run on.
const TICK: Duration = Duration::from_millis(10);

/// A sandbox's open requests, and when the last one closed.
#[derive(Default)]
pub(crate) struct Traffic(Mutex<(usize, Option<Instant>)>);

/// One open request.
pub(crate) struct Visit(Arc<Traffic>);

impl Traffic {
    pub fn visit(self: &Arc<Self>) -> Result<Visit> {
        let (open, _) = &mut *lock(&self.0);
        if *open == MAX_VISITS {
            return Err(Error::Busy(format!("the sandbox has its limit of {MAX_VISITS} open requests")));
        }
        *open += 1;
        Ok(Visit(self.clone()))
    }

    /// When there last was traffic.
    fn latest(&self) -> Option<Instant> {
        match *lock(&self.0) {
            (0, closed) => closed,
            _ => Some(Instant::now()),
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut traffic = lock(&self.0.0);
        *traffic = (traffic.0 - 1, Some(Instant::now()));
    }
}

/// A stretch of time in which a VMM may turn out to have been idle.
pub(crate) struct Watch {
    pid: u32,
    since: Instant,
    computed: Duration,
    pub due: Instant,
}

fn processor_time(pid: u32) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    // After the name come eleven other fields, then the user and the system time.
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    fields.skip(11).take(2).map(|ticks| TICK * ticks.parse().unwrap_or(0u32)).sum()
}

impl Watch {
    pub fn begin(pid: u32, timeout: Duration) -> Watch {
        let since = Instant::now();
        Watch { pid, since, computed: processor_time(pid), due: since + timeout }
    }

    /// Once due: whether the sandbox has been idle for `timeout`. Either way the next stretch begins.
    pub fn conclude(&mut self, traffic: &Traffic, timeout: Duration) -> bool {
        let ended = std::mem::replace(self, Watch::begin(self.pid, timeout));
        if self.computed.saturating_sub(ended.computed) * BUSY_SHARE > self.since - ended.since {
            return false;
        }
        let quiet_from = traffic.latest().map(|latest| latest + timeout).filter(|due| *due > self.since);
        self.due = quiet_from.unwrap_or(self.due);
        quiet_from.is_none()
    }
}
