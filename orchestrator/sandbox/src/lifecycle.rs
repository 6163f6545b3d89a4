//! The sandbox state machine. It does no I/O and reads no clock.
//!
//! ```text
//!          pause, expiry, idleness, shutdown
//!    Running ------------------------> Paused
//!       |    <------------------------    |
//!       |     connect, traffic, rewind    |
//!       | kill, expiry, crash             | kill, end of retention
//!       +------------> Gone <-------------+
//! ```
//!
//! A change takes two moves. [`Lifecycle::plan`] says what must be done; once that has succeeded,
//! [`Step::finish`] gives the next state. A step that fails is dropped, so nothing needs undoing.

use chrono::TimeDelta;
use serde::{Deserialize, Serialize};

use crate::record::Time;

/// A span of time, as the API gives it.
pub type Seconds = u32;

/// The least lifetime of a sandbox that was resumed without being given one.
const MIN_IMPLIED_TTL: Seconds = 300;
/// How long a failed expiry waits for its next attempt.
const EXPIRY_RETRY: Seconds = 10;

/// What a capture keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kept {
    /// Memory, devices and disks: the guest carries on where it was.
    Everything,
    /// The disks alone: the guest boots anew.
    Disks,
}

/// What happens when a sandbox's lifetime ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    /// It is destroyed.
    Kill,
    /// It is paused.
    Pause(Kept),
}

impl OnTimeout {
    /// What it is once a client has said whether the sandbox is to be paused.
    pub(crate) fn changed_by(self, auto_pause: Option<bool>) -> OnTimeout {
        match (auto_pause, self) {
            (Some(false), _) => OnTimeout::Kill,
            (Some(true), OnTimeout::Kill) => OnTimeout::Pause(Kept::Everything),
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

/// Where a sandbox is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It has a VMM.
    Running {
        /// When its lifetime ends.
        deadline: Time,
    },
    /// It is a saved snapshot.
    Paused {
        /// When it was paused.
        since: Time,
        /// What the snapshot holds.
        kept: Kept,
    },
    /// Nothing is left of it.
    Gone,
}

/// A sandbox's state, and the policy that moves it on by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    #[serde(default)]
    pub idle_timeout: Option<Seconds>,
    /// Its deadline, while it is paused only for being idle or moved. Its lifetime runs on through such a pause.
    #[serde(default)]
    pub idle_deadline: Option<Time>,
    /// The lifetime that it was created with.
    ttl: Seconds,
    #[serde(skip)]
    retry_at: Option<Time>,
}

/// Something that a sandbox is asked to do, or that happens to it.
#[derive(Clone, Debug)]
pub(crate) enum Event {
    Pause(Kept),
    /// Run for at least `ttl`; if paused, `reboot` ignores the saved memory.
    Connect {
        ttl: Seconds,
        reboot: bool,
    },
    /// Traffic has arrived.
    Wake,
    SetTimeout(Seconds),
    Extend(Seconds),
    SetRetention(Option<Seconds>),
    /// A change to something that the lifecycle does not hold.
    Amend,
    Capture(Kept),
    Rewind {
        ttl: Option<Seconds>,
    },
    Kill,
    Crash(String),
    Alarm,
    /// It has been idle for its `idle_timeout`, or is about to be moved.
    Idle,
    /// Another node owns it now.
    Leave,
    Shutdown,
}

/// What the driver must do for an event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// The machine is left alone.
    Note,
    /// Capture, save, and stop the machine.
    Suspend(Kept),
    /// Start a machine on the saved snapshot.
    Resume {
        reboot: bool,
    },
    /// Capture the machine, which runs on.
    Capture(Kept),
    /// Hand out the saved snapshot.
    ShareSaved,
    /// Start a machine on another snapshot, in place of whatever there is.
    Replace,
    Destroy(Cause),
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Action::Note => "update",
            Action::Suspend(_) => "pause",
            Action::Resume { .. } => "resume",
            Action::Capture(_) | Action::ShareSaved => "capture",
            Action::Replace => "rewind",
            Action::Destroy(_) => "delete",
        })
    }
}

/// Why an event does not apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Gone,
    Paused,
    /// The disks of a pause that kept memory lack whatever the guest had not written back.
    DisksNotSynced,
}

/// A planned change.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub action: Action,
    event: Event,
    from: Lifecycle,
}

fn after(time: Time, seconds: Seconds) -> Time {
    time + TimeDelta::seconds(seconds.into())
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
        Lifecycle {
            state,
            on_timeout,
            auto_resume,
            retention,
            idle_timeout,
            idle_deadline: None,
            ttl,
            retry_at: None,
        }
    }

    /// The same policy for a sandbox that became ready at `now`.
    pub(crate) fn restarted(&self, now: Time, ttl: Seconds) -> Self {
        Lifecycle::new(now, ttl, self.on_timeout, self.auto_resume, self.retention, self.idle_timeout)
    }

    /// The same for one that has yet to find a node with room.
    pub(crate) fn parked(&self, now: Time, ttl: Seconds) -> Self {
        let state = State::Paused { since: now, kept: Kept::Everything };
        Lifecycle { state, idle_deadline: Some(after(now, ttl)), ..self.restarted(now, ttl) }
    }

    /// Whether it is paused only on its way to another node.
    pub fn is_in_transit(&self) -> bool {
        self.idle_deadline.is_some() && self.idle_timeout.is_none()
    }

    /// When its lifetime ends, if that is running.
    pub fn deadline(&self) -> Option<Time> {
        if let State::Running { deadline } = self.state { Some(deadline) } else { self.idle_deadline }
    }

    /// When a paused sandbox will be deleted.
    pub fn expires_at(&self) -> Option<Time> {
        match self.state {
            State::Paused { since, .. } if self.idle_deadline.is_none() => {
                self.retention.map(|seconds| after(since, seconds))
            }
            _ => None,
        }
    }

    /// Whether traffic would resume the sandbox now. It never causes a reboot.
    pub(crate) fn wakes_on_traffic(&self) -> bool {
        (self.auto_resume || self.idle_deadline.is_some())
            && matches!(self.state, State::Paused { kept: Kept::Everything, .. })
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

    pub(crate) fn plan(&self, event: Event, now: Time) -> Result<Step, Refusal> {
        use State::{Gone, Paused, Running};
        let is_idle = self.idle_deadline.is_some();
        let action = match (self.state, &event) {
            (Gone, _) => return Err(Refusal::Gone),
            (_, Event::Kill) => Action::Destroy(Cause::Killed),
            (_, Event::Leave) => Action::Destroy(Cause::Moved),
            (_, Event::Rewind { .. }) => Action::Replace,
            (_, Event::SetRetention(_) | Event::Amend) => Action::Note,
            (_, Event::Alarm) if !self.is_due(now) => Action::Note,

            (Running { .. }, Event::Alarm) => match self.on_timeout {
                OnTimeout::Kill => Action::Destroy(Cause::Expired),
                OnTimeout::Pause(kept) => Action::Suspend(kept),
            },
            (Running { .. }, Event::Pause(kept)) => Action::Suspend(*kept),
            (Running { .. }, Event::Shutdown | Event::Idle) => Action::Suspend(Kept::Everything),
            (Running { .. }, Event::Capture(kept)) => Action::Capture(*kept),
            (Running { .. }, Event::Crash(why)) => Action::Destroy(Cause::Crashed(why.clone())),
            (
                Running { .. },
                Event::Connect { .. } | Event::Wake | Event::SetTimeout(_) | Event::Extend(_),
            ) => Action::Note,

            (Paused { .. }, Event::Alarm) if is_idle => match self.on_timeout {
                OnTimeout::Kill => Action::Destroy(Cause::Expired),
                OnTimeout::Pause(_) => Action::Note,
            },
            (Paused { .. }, Event::Pause(_) | Event::SetTimeout(_) | Event::Extend(_)) if is_idle => {
                Action::Note
            }
            (Paused { .. }, Event::Connect { .. }) if is_idle => Action::Resume { reboot: false },
            (Paused { .. }, Event::Alarm) => Action::Destroy(Cause::RetentionEnded),
            (Paused { kept, .. }, Event::Connect { reboot, .. }) => {
                Action::Resume { reboot: *reboot || kept == Kept::Disks }
            }
            (Paused { .. }, Event::Wake) if self.wakes_on_traffic() => Action::Resume { reboot: false },
            (Paused { kept: Kept::Everything, .. }, Event::Capture(Kept::Disks)) => {
                return Err(Refusal::DisksNotSynced);
            }
            (Paused { .. }, Event::Capture(_)) => Action::ShareSaved,
            (Paused { .. }, Event::Shutdown | Event::Crash(_) | Event::Idle) => Action::Note,
            (Paused { .. }, Event::Wake | Event::Pause(_) | Event::SetTimeout(_) | Event::Extend(_)) => {
                return Err(Refusal::Paused);
            }
        };
        Ok(Step { action, event, from: *self })
    }
}

impl Step {
    /// The state after the action succeeded at `now`. Lifetimes count from then, not from the request.
    pub fn finish(&self, now: Time) -> Lifecycle {
        let mut next = self.from;
        if let Event::SetRetention(retention) = self.event {
            next.retention = retention;
        }
        let old = self.from.deadline();
        let deadline = match self.event {
            Event::Connect { ttl, .. } | Event::Extend(ttl) => old.max(Some(after(now, ttl))),
            Event::SetTimeout(ttl) | Event::Rewind { ttl: Some(ttl) } => Some(after(now, ttl)),
            _ => old,
        };
        let running =
            State::Running { deadline: deadline.unwrap_or(after(now, next.ttl.max(MIN_IMPLIED_TTL))) };
        (next.state, next.idle_deadline) = match (&self.action, self.from.state, &self.event) {
            (Action::Destroy(_), ..) => (State::Gone, None),
            (Action::Suspend(kept), _, event) => {
                (State::Paused { since: now, kept: *kept }, deadline.filter(|_| matches!(event, Event::Idle)))
            }
            (Action::Resume { .. } | Action::Replace, ..) | (_, State::Running { .. }, _) => (running, None),
            // A pause for idleness becomes an ordinary one.
            (_, State::Paused { kept, .. }, Event::Pause(_)) => (State::Paused { since: now, kept }, None),
            (_, State::Paused { kept, .. }, Event::Alarm) if old.is_some() && self.from.is_due(now) => {
                (State::Paused { since: now, kept }, None)
            }
            (_, unchanged, _) => (unchanged, deadline),
        };
        if (next.state, next.idle_deadline) != (self.from.state, self.from.idle_deadline) {
            next.retry_at = None;
        }
        next
    }
}

#[cfg(test)]
mod tests;
