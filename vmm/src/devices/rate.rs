//! Rate limits: token buckets, and the timer that wakes a device when it may go on.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

/// Lets through a steady rate, and a burst of one second's worth. A request of any size passes when
/// the bucket is not in debt, so none can be too large ever to pass.
pub struct Bucket {
    per_second: Option<u64>,
    /// When all that was spent will have been earned.
    paid_until: Instant,
}

impl Bucket {
    pub fn new(per_second: Option<u64>) -> Self {
        Self { per_second, paid_until: Instant::now() }
    }

    pub fn spend(&mut self, tokens: u64, now: impl Fn() -> Instant) {
        if let Some(rate) = self.per_second {
            let cost = Duration::from_nanos(tokens.saturating_mul(1_000_000_000) / rate.max(1));
            self.paid_until = self.paid_until.max(now()) + cost;
        }
    }

    /// How long the next request must wait.
    pub fn debt(&self, now: impl Fn() -> Instant) -> Duration {
        const BURST: Duration = Duration::from_secs(1);
        self.per_second.map_or(Duration::ZERO, |_| self.paid_until.saturating_duration_since(now() + BURST))
    }
}

/// Armed only while a device is being held back, so an idle guest causes no wake-ups.
pub struct Timer(OwnedFd);

impl Timer {
    pub fn new() -> io::Result<Self> {
        Ok(Self(rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK)?))
    }

    /// Fires once after `delay`, if there is any.
    pub fn wake_after(&self, delay: Duration) -> io::Result<()> {
        if !delay.is_zero() {
            // Waking for each packet would cost more than it smooths.
            let it_value =
                Timespec::try_from(delay.max(Duration::from_millis(2))).map_err(io::Error::other)?;
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            rustix::time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting)?;
        }
        Ok(())
    }
}

impl AsRawFd for Timer {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_passes_one_burst_and_then_its_rate() {
        let mut bucket = Bucket::new(Some(1000));
        let start = Instant::now() + Duration::from_secs(60);
        let mut passed = 0;
        for millisecond in 0..=5000 {
            let now = || start + Duration::from_millis(millisecond);
            while bucket.debt(now).is_zero() {
                bucket.spend(10, now);
                passed += 10;
            }
        }
        assert_eq!(passed, 1000 + 5 * 1000 + 10);
    }
}
