//! The sandbox state machine. It does no I/O and reads no clock.
//!
//! ```text
//!   create, fork, adoption
//!            |
//!            v       Pause, Alarm, Shutdown, NetworkLost
//!         Running  ------------------------------------------>  Paused: Requested  <--+
//!          |  ^    ---- Idle ---------------------------------> Paused: Idle       ---+ Pause, Alarm
//!          |  |    ---- Migrate ------------------------------> Paused: Migration  ---+
//!          |  |    ---- MemoryShort --------------------------> Paused: Memory     ---+
//!          |  +-------- Connect, Wake, Arrive, MemoryFree, Rewind ----+   |
//!          |                                                              |
//!          +---- Kill, Alarm, Crash ---->  Gone  <---- Kill, Alarm, Moved +
//! ```
//!
//! A sandbox that is paused for any reason but a request still has its deadline. To its client it runs.
//!
//! Every operation is an [`Event`], and takes two moves. [`Lifecycle::plan`] says what must be done; once that has
//! succeeded, [`Step::finish`] gives the next state. A step that fails is dropped, so nothing needs undoing.

mod stored;
#[cfg(test)]
mod tests;
mod transitions;

use aenv_store::Scope;
use aenv_types::Time;
use chrono::TimeDelta;
use serde::{Deserialize, Serialize};

pub(crate) use self::transitions::{Action, Event, Refusal, Step, Survivor};

/// A span of time, as the API gives it.
pub type Seconds = u32;

/// The least lifetime of a sandbox that was resumed without being given one.
const MIN_IMPLIED_TTL: Seconds = 300;
/// How long a failed expiry waits for its next attempt.
const EXPIRY_RETRY: Seconds = 10;

/// What happens when a sandbox's lifetime ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    /// It is destroyed.
    Kill,
    /// It is paused.
    Pause(Scope),
}

impl OnTimeout {
    /// What it is once a client has said whether the sandbox is to be paused.
    pub(crate) fn changed_by(self, auto_pause: Option<bool>) -> OnTimeout {
        match (auto_pause, self) {
            (Some(false), _) => OnTimeout::Kill,
            (Some(true), OnTimeout::Kill) => OnTimeout::Pause(Scope::Full),
            _ => self,
        }
    }
}

/// Why a sandbox is gone.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    /// A client asked.
    #[error("it was killed")]
    Killed,
    /// Its deadline passed.
    #[error("its timeout ran out")]
    Expired,
    /// It stayed paused for too long.
    #[error("its paused retention ran out")]
    RetentionEnded,
    /// Its guest or VMM ended.
    #[error("it died: {0}")]
    Crashed(String),
    /// It lives on, on another node.
    #[error("it is on another node")]
    Moved,
    /// Its node is no member of the cluster any more.
    #[error("its node is gone, and had not stored it: unless it had ended, it is lost")]
    Lost,
}

/// Why a sandbox is paused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseReason {
    /// Its client asked, its lifetime ended, or its node stopped.
    Requested,
    /// It was idle. Traffic resumes it.
    Idle {
        /// When its lifetime ends.
        deadline: Time,
    },
    /// Its node ran short of memory. Traffic resumes it, and so does room.
    Memory {
        /// When its lifetime ends.
        deadline: Time,
    },
    /// It is on its way to another node.
    Migration {
        /// When its lifetime ends.
        deadline: Time,
    },
}

/// Where a sandbox is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It has a VMM.
    Running {
        /// When its lifetime ends.
        deadline: Time,
    },
    /// It is a snapshot in the catalog.
    Paused {
        /// When it was paused.
        since: Time,
        /// What the snapshot holds.
        scope: Scope,
        /// Why.
        reason: PauseReason,
    },
    /// Nothing is left of it.
    Gone,
}

/// A sandbox's state, and the policy that moves it on by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "stored::Stored", into = "stored::Stored")]
pub struct Lifecycle {
    /// The present state.
    pub state: State,
    /// What the deadline brings.
    pub on_timeout: OnTimeout,
    /// Whether traffic resumes it.
    pub auto_resume: bool,
    /// How long it may stay paused; for ever if absent.
    pub retention: Option<Seconds>,
    /// How long it may be idle before it is paused until traffic comes; for ever if absent.
    pub idle_timeout: Option<Seconds>,
    /// The lifetime that it was created with.
    ttl: Seconds,
    /// What was left of its lifetime when a request paused it.
    unused: Seconds,
    retry_at: Option<Time>,
}

fn after(time: Time, seconds: Seconds) -> Time {
    time + TimeDelta::seconds(seconds.into())
}

fn seconds_until(deadline: Time, now: Time) -> Seconds {
    (deadline - now).num_seconds().max(0).try_into().unwrap_or(Seconds::MAX)
}

impl Lifecycle {
    /// A sandbox whose guest became ready at `now`.
    pub(crate) fn new(
        now: Time,
        ttl: Seconds,
        on_timeout: OnTimeout,
        auto_resume: bool,
        retention: Option<Seconds>,
        idle_timeout: Option<Seconds>,
    ) -> Self {
        let state = State::Running { deadline: after(now, ttl) };
        // Nothing else would end a pause that the client never asked for.
        let auto_resume = auto_resume || idle_timeout.is_some();
        Lifecycle { state, on_timeout, auto_resume, retention, idle_timeout, ttl, unused: 0, retry_at: None }
    }

    /// The same policy for a sandbox that became ready at `now`.
    pub(crate) fn restarted(&self, now: Time, ttl: Seconds) -> Self {
        Lifecycle::new(now, ttl, self.on_timeout, self.auto_resume, self.retention, self.idle_timeout)
    }

    /// The same for one that has yet to find a node with room.
    pub(crate) fn migrating(&self, now: Time, ttl: Seconds) -> Self {
        let reason = PauseReason::Migration { deadline: after(now, ttl) };
        Lifecycle {
            state: State::Paused { since: now, scope: Scope::Full, reason },
            ..self.restarted(now, ttl)
        }
    }

    /// Whether it is paused only on its way to another node.
    pub fn is_migrating(&self) -> bool {
        matches!(self.state, State::Paused { reason: PauseReason::Migration { .. }, .. })
    }

    pub(crate) fn waits_for_memory(&self) -> bool {
        matches!(self.state, State::Paused { reason: PauseReason::Memory { .. }, .. })
    }

    /// Whether it is paused, though to its client it runs.
    fn is_dormant(&self) -> bool {
        matches!(self.state, State::Paused { reason, .. } if reason != PauseReason::Requested)
    }

    /// When its lifetime ends, if that is running.
    pub fn deadline(&self) -> Option<Time> {
        match self.state {
            State::Running { deadline }
            | State::Paused {
                reason:
                    PauseReason::Idle { deadline }
                    | PauseReason::Memory { deadline }
                    | PauseReason::Migration { deadline },
                ..
            } => Some(deadline),
            _ => None,
        }
    }

    /// For a sandbox without a deadline, what was left of its lifetime when it was paused. If nothing was, the lifetime
    /// that it was created with.
    pub fn time_left(&self) -> Option<Seconds> {
        self.deadline().is_none().then_some(if self.unused > 0 { self.unused } else { self.ttl })
    }

    /// When a paused sandbox will be deleted.
    pub fn expires_at(&self) -> Option<Time> {
        let State::Paused { since, reason: PauseReason::Requested, .. } = self.state else { return None };
        self.retention.map(|seconds| after(since, seconds))
    }

    /// Whether traffic would resume the sandbox now. It never causes a reboot.
    pub(crate) fn wakes_on_traffic(&self) -> bool {
        (self.auto_resume || self.is_dormant())
            && matches!(self.state, State::Paused { scope: Scope::Full, .. })
    }

    /// When [`Event::Alarm`] next has something to do.
    pub(crate) fn alarm(&self) -> Option<Time> {
        let due = self.deadline().or(self.expires_at())?;
        Some(self.retry_at.map_or(due, |retry_at| retry_at.max(due)))
    }

    fn is_due(&self, now: Time) -> bool {
        self.alarm().is_some_and(|due| due <= now)
    }

    /// Puts off an alarm whose step failed. A sandbox that cannot be paused runs on: it is not lost.
    pub(crate) fn snooze(&mut self, now: Time) {
        self.retry_at = Some(after(now, EXPIRY_RETRY));
    }
}
