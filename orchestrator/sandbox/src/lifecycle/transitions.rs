//! The events, what each asks of the driver in each state, and the state that follows.

use aenv_store::Scope;
use aenv_types::Time;

use super::{Cause, Lifecycle, MIN_IMPLIED_TTL, OnTimeout, PauseReason, Seconds, State, after};

/// Something that a sandbox is asked to do, or that happens to it.
#[derive(Clone, Debug)]
pub(crate) enum Event {
    Pause(Scope),
    /// Run for at least `ttl`. If it is paused, `reboot` ignores the saved memory.
    Connect {
        ttl: Seconds,
        reboot: bool,
        auto_pause: Option<bool>,
    },
    /// Traffic has arrived.
    Wake,
    SetTimeout(Seconds),
    Extend(Seconds),
    SetRetention(Option<Seconds>),
    SetEgress,
    SetCheckpointPolicy,
    /// Nothing but a wait for the checkpoints that are due.
    ListCheckpoints,
    PatchParams,
    /// One of its ancestors is being deleted.
    Reparent,
    ReadConsole,
    /// For a snapshot, a checkpoint or a fork.
    Capture(Scope),
    Rewind {
        ttl: Option<Seconds>,
    },
    /// Put what the guest has written into its volumes. With `flush`, it first writes back its files.
    SaveVolumes {
        flush: bool,
    },
    /// Another node has taken one of its volumes.
    VolumeLost,
    Kill,
    Crash(String),
    /// Its deadline or the end of its retention may have come.
    Alarm,
    /// It has been idle for its `idle_timeout`.
    Idle,
    /// Give back what memory the guest need not hold. If it is urgent, the guest stands still meanwhile.
    PageOut {
        is_urgent: bool,
    },
    /// Paging out has not freed enough of the node's memory.
    MemoryShort,
    /// The node has room for it again.
    MemoryFree,
    Shutdown,
    /// A new server has taken over its guest.
    Adopt {
        is_frozen: bool,
    },
    /// That server cannot enforce its network policy.
    NetworkLost,
    /// Get ready to go to another node.
    Migrate,
    /// Go there.
    Transfer,
    /// It has come from another node, or could not go.
    Arrive,
    /// Compare it with its ownership record.
    VerifyOwner,
    /// Another node owns it now.
    Moved,
}

/// What the driver must do for an event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Keep the next lifecycle, if it differs.
    Update,
    ApplyEgress,
    ApplyCheckpointPolicy,
    PatchParams,
    Reparent,
    ReadConsole,
    SaveVolumes {
        flush: bool,
    },
    PageOut {
        is_urgent: bool,
    },
    /// Make each lost volume a disk of the sandbox's own.
    DetachVolumes,
    /// Let the guest run, and save its volumes, since the server before may have died between a capture and its commit.
    Adopt {
        thaw: bool,
    },
    /// Capture, save, and stop the machine.
    Suspend(Scope),
    /// Start a machine on the saved snapshot.
    Resume {
        reboot: bool,
    },
    /// Capture the machine, which runs on.
    Capture(Scope),
    /// Hand out the saved snapshot.
    ShareSaved,
    /// Run another snapshot in place of whatever there is.
    Replace,
    Transfer,
    VerifyOwner,
    Destroy(Cause),
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Action::SaveVolumes { .. } | Action::Adopt { .. } => "save its volumes",
            Action::PageOut { .. } => "page its memory out",
            Action::Suspend(_) => "pause",
            Action::Resume { .. } => "resume",
            Action::Capture(_) | Action::ShareSaved => "capture",
            Action::Replace => "rewind",
            Action::Transfer => "move",
            Action::Destroy(_) => "delete",
            _ => "update",
        })
    }
}

/// Why an event does not apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Gone,
    Paused,
    Running,
    /// The disks of a pause that kept memory lack whatever the guest had not written back.
    DisksNotSynced,
}

/// A guest that has outlived its server. That may have died during an operation, and left two states of one sandbox.
pub(crate) struct Survivor {
    pub is_frozen: bool,
    /// Whether the catalog has the sandbox as a paused one.
    pub is_saved: bool,
    /// Whether a rewind had made another guest ready.
    pub is_replaced: bool,
}

impl Survivor {
    /// The later state counts. A pause saves its record beside a frozen guest; a resume removes it beside a running one.
    pub fn counts(&self) -> bool {
        !(self.is_replaced || self.is_frozen && self.is_saved)
    }
}

/// A planned change.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub action: Action,
    event: Event,
    from: Lifecycle,
}

impl Lifecycle {
    /// Whether [`Event::Wake`] must come first, since the event needs the guest that its client takes to be running.
    pub(crate) fn must_wake_for(&self, event: &Event) -> bool {
        self.is_dormant()
            && matches!(
                event,
                Event::PatchParams | Event::Pause(Scope::DiskOnly) | Event::Capture(Scope::DiskOnly)
            )
    }

    pub(crate) fn plan(&self, event: Event, now: Time) -> Result<Step, Refusal> {
        let action = match (self.state, &event) {
            (State::Gone, _) => return Err(Refusal::Gone),
            (_, Event::Kill) => Action::Destroy(Cause::Killed),
            (_, Event::Rewind { .. }) => Action::Replace,
            (_, Event::SetRetention(_) | Event::ListCheckpoints) => Action::Update,
            (_, Event::SetCheckpointPolicy) => Action::ApplyCheckpointPolicy,
            (_, Event::SetEgress) => Action::ApplyEgress,
            (_, Event::Reparent) => Action::Reparent,
            (_, Event::VolumeLost) => Action::DetachVolumes,
            (_, Event::Alarm) if !self.is_due(now) => Action::Update,
            (State::Running { .. }, event) => self.plan_running(event)?,
            (State::Paused { scope, .. }, event) => self.plan_paused(event, scope)?,
        };
        Ok(Step { action, event, from: *self })
    }

    fn plan_running(&self, event: &Event) -> Result<Action, Refusal> {
        Ok(match (event, self.on_timeout) {
            (Event::Alarm, OnTimeout::Kill) => Action::Destroy(Cause::Expired),
            (Event::Alarm, OnTimeout::Pause(scope)) | (&Event::Pause(scope), _) => Action::Suspend(scope),
            (Event::Shutdown | Event::NetworkLost | Event::Idle | Event::MemoryShort | Event::Migrate, _) => {
                Action::Suspend(Scope::Full)
            }
            (&Event::Capture(scope), _) => Action::Capture(scope),
            (Event::Crash(why), _) => Action::Destroy(Cause::Crashed(why.clone())),
            (Event::PatchParams, _) => Action::PatchParams,
            (&Event::PageOut { is_urgent }, _) => Action::PageOut { is_urgent },
            (Event::ReadConsole, _) => Action::ReadConsole,
            (&Event::SaveVolumes { flush }, _) => Action::SaveVolumes { flush },
            (&Event::Adopt { is_frozen }, _) => Action::Adopt { thaw: is_frozen },
            (Event::Transfer | Event::Moved, _) => return Err(Refusal::Running),
            _ => Action::Update,
        })
    }

    fn plan_paused(&self, event: &Event, scope: Scope) -> Result<Action, Refusal> {
        let is_dormant = self.is_dormant();
        Ok(match event {
            Event::Alarm if !is_dormant => Action::Destroy(Cause::RetentionEnded),
            Event::Alarm if self.on_timeout == OnTimeout::Kill => Action::Destroy(Cause::Expired),
            Event::Connect { reboot, .. } => {
                Action::Resume { reboot: !is_dormant && (*reboot || scope == Scope::DiskOnly) }
            }
            Event::Wake if self.wakes_on_traffic() => Action::Resume { reboot: false },
            Event::MemoryFree if self.waits_for_memory() => Action::Resume { reboot: false },
            // One that pauses when idle waits for traffic.
            Event::Arrive if self.is_migrating() && self.idle_timeout.is_none() => {
                Action::Resume { reboot: false }
            }
            Event::Capture(Scope::DiskOnly) if scope == Scope::Full => return Err(Refusal::DisksNotSynced),
            Event::Capture(_) => Action::ShareSaved,
            Event::Transfer => Action::Transfer,
            Event::VerifyOwner => Action::VerifyOwner,
            Event::Moved => Action::Destroy(Cause::Moved),
            Event::Wake | Event::PatchParams => return Err(Refusal::Paused),
            Event::Pause(_) | Event::SetTimeout(_) | Event::Extend(_) if !is_dormant => {
                return Err(Refusal::Paused);
            }
            _ => Action::Update,
        })
    }
}

impl Step {
    /// The state after the action succeeded at `now`. Lifetimes count from then, not from the request.
    pub fn finish(&self, now: Time) -> Lifecycle {
        let (mut next, old) = (self.from, self.from.deadline());
        match self.event {
            Event::SetRetention(retention) => next.retention = retention,
            Event::Connect { auto_pause, .. } => next.on_timeout = next.on_timeout.changed_by(auto_pause),
            _ => {}
        }
        let deadline = match self.event {
            Event::Connect { ttl, .. } | Event::Extend(ttl) => old.max(Some(after(now, ttl))),
            Event::SetTimeout(ttl) | Event::Rewind { ttl: Some(ttl) } => Some(after(now, ttl)),
            _ => old,
        };
        let deadline = deadline.unwrap_or(after(now, next.ttl.max(MIN_IMPLIED_TTL)));
        let paused = |scope, reason| State::Paused { since: now, scope, reason };
        let has_expired =
            matches!(self.event, Event::Alarm) && self.from.is_due(now) && self.from.is_dormant();
        next.state = match (&self.action, self.from.state, &self.event) {
            (Action::Destroy(_), ..) => State::Gone,
            (&Action::Suspend(scope), _, Event::Idle) => paused(scope, PauseReason::Idle { deadline }),
            (&Action::Suspend(scope), _, Event::MemoryShort) => {
                paused(scope, PauseReason::Memory { deadline })
            }
            (&Action::Suspend(scope), _, Event::Migrate) => {
                paused(scope, PauseReason::Migration { deadline })
            }
            (&Action::Suspend(scope), ..) => paused(scope, PauseReason::Requested),
            (Action::Resume { .. } | Action::Replace, ..) | (_, State::Running { .. }, _) => {
                State::Running { deadline }
            }
            (_, State::Paused { scope, .. }, event) if has_expired || matches!(event, Event::Pause(_)) => {
                paused(scope, PauseReason::Requested)
            }
            (_, State::Paused { since, scope, reason }, _) => {
                let reason = match reason {
                    PauseReason::Requested => reason,
                    PauseReason::Idle { .. } => PauseReason::Idle { deadline },
                    PauseReason::Memory { .. } => PauseReason::Memory { deadline },
                    PauseReason::Migration { .. } => PauseReason::Migration { deadline },
                };
                State::Paused { since, scope, reason }
            }
            (_, State::Gone, _) => State::Gone,
        };
        match (old, next.deadline()) {
            (Some(deadline), None) => next.unused = super::seconds_until(deadline, now),
            (_, Some(_)) => next.unused = 0,
            (None, None) => {}
        }
        if next.state != self.from.state {
            next.retry_at = None;
        }
        next
    }
}
