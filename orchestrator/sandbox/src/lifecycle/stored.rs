//! A lifecycle as records hold it. Fields are never removed or renamed, and a new one has a default.

use aenv_store::Scope;
use aenv_types::Time;
use serde::{Deserialize, Serialize};

use super::{Lifecycle, OnTimeout, PauseReason, Seconds, State};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredState {
    Running { deadline: Time },
    Paused { since: Time, kept: Scope },
    Gone,
}

#[derive(Serialize, Deserialize)]
pub struct Stored {
    state: StoredState,
    on_timeout: OnTimeout,
    auto_resume: bool,
    retention: Option<Seconds>,
    #[serde(default)]
    idle_timeout: Option<Seconds>,
    /// The deadline of a sandbox that is paused, though to its client it runs.
    #[serde(default)]
    idle_deadline: Option<Time>,
    /// Why. With neither of these, it is idleness if it has an idle timeout, and else a migration.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_migrating: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    waits_for_memory: bool,
    ttl: Seconds,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unused: Option<Seconds>,
}

impl From<Stored> for Lifecycle {
    fn from(stored: Stored) -> Lifecycle {
        let Stored {
            state,
            on_timeout,
            auto_resume,
            retention,
            idle_timeout,
            idle_deadline,
            is_migrating,
            waits_for_memory,
            ttl,
            unused,
        } = stored;
        let reason = match idle_deadline {
            None => PauseReason::Requested,
            Some(deadline) if waits_for_memory => PauseReason::Memory { deadline },
            Some(deadline) if is_migrating || idle_timeout.is_none() => PauseReason::Migration { deadline },
            Some(deadline) => PauseReason::Idle { deadline },
        };
        let state = match state {
            StoredState::Running { deadline } => State::Running { deadline },
            StoredState::Paused { since, kept } => State::Paused { since, scope: kept, reason },
            StoredState::Gone => State::Gone,
        };
        let unused = unused.unwrap_or(0);
        Lifecycle { state, on_timeout, auto_resume, retention, idle_timeout, ttl, unused, retry_at: None }
    }
}

impl From<Lifecycle> for Stored {
    fn from(lifecycle: Lifecycle) -> Stored {
        let Lifecycle { state, on_timeout, auto_resume, retention, idle_timeout, ttl, .. } = lifecycle;
        let state = match state {
            State::Running { deadline } => StoredState::Running { deadline },
            State::Paused { since, scope, .. } => StoredState::Paused { since, kept: scope },
            State::Gone => StoredState::Gone,
        };
        let (idle_deadline, is_migrating) =
            (lifecycle.deadline().filter(|_| lifecycle.is_dormant()), lifecycle.is_migrating());
        Stored {
            state,
            on_timeout,
            auto_resume,
            retention,
            idle_timeout,
            idle_deadline,
            is_migrating,
            waits_for_memory: lifecycle.waits_for_memory(),
            ttl,
            unused: Some(lifecycle.unused).filter(|seconds| *seconds > 0),
        }
    }
}
