//! What a sandbox's handles ask of its driver, and what they get back.

use std::sync::Arc;

use aenv_catalog::{Entry, StepRecord};
use aenv_cluster::wire::HandOver;
use aenv_store::Scope;
use aenv_types::{Egress, ExtensionParams, Name, SizeRequest};
use tokio::sync::oneshot;

use crate::checkpoints::{CheckpointPolicy, Due};
use crate::error::Result;
use crate::guest_client::GuestClient;
use crate::launcher::Source;
use crate::lifecycle::{Event, Seconds};
use crate::record::Record;
use crate::rewind::Rewind;
use crate::timings::Timings;

/// How to connect to a sandbox.
#[derive(Clone, Copy, Debug, Default)]
pub struct Connect {
    /// The least time that it is to run on for.
    pub ttl: Seconds,
    /// If it is paused: boot its disks, and ignore any saved memory.
    pub reboot: bool,
    /// Its size from now on. Only a boot can change that.
    pub size: SizeRequest,
    /// Whether its deadline pauses it, where that is to change.
    pub auto_pause: Option<bool>,
}

/// What came of an operation.
pub struct Outcome {
    /// The sandbox just after it.
    pub record: Arc<Record>,
    /// Whether it was paused before, and now runs.
    pub resumed: bool,
    /// Its stages.
    pub timings: Timings,
    pub(crate) source: Option<Source>,
    pub(crate) entry: Option<Arc<Entry>>,
}

/// An [`Event`] with what it takes to carry it out.
pub(crate) enum Operation {
    Plain(Event),
    Pause {
        scope: Scope,
        require_healthy: bool,
    },
    Connect(Connect),
    Fork {
        children: usize,
    },
    Snapshot {
        name: Option<Name>,
        scope: Scope,
    },
    Checkpoint {
        /// Its number is the driver's to give.
        step: StepRecord,
        /// Unless a client asked for it: the guest that took the step, and the traffic that waits.
        after: Option<(GuestClient, Due)>,
    },
    SetCheckpointPolicy(CheckpointPolicy),
    Rewind {
        entry: Arc<Entry>,
        how: Rewind,
    },
    SetEgress(Egress),
    PatchParams(ExtensionParams),
    /// The snapshot with this ID is about to be deleted.
    Reparent(String),
    Transfer(HandOver),
}

impl Operation {
    pub fn event(&self) -> Event {
        match *self {
            Operation::Plain(ref event) => event.clone(),
            Operation::Pause { scope, .. } => Event::Pause(scope),
            Operation::Connect(Connect { ttl, reboot, auto_pause, .. }) => {
                Event::Connect { ttl, reboot, auto_pause }
            }
            Operation::Fork { .. } | Operation::Checkpoint { .. } => Event::Capture(Scope::Full),
            Operation::SetCheckpointPolicy(_) => Event::SetCheckpointPolicy,
            Operation::Snapshot { scope, .. } => Event::Capture(scope),
            Operation::Rewind { how, .. } => Event::Rewind { ttl: how.ttl },
            Operation::SetEgress(_) => Event::SetEgress,
            Operation::PatchParams(_) => Event::PatchParams,
            Operation::Reparent(_) => Event::Reparent,
            Operation::Transfer(_) => Event::Transfer,
        }
    }
}

pub(crate) struct Command {
    pub operation: Operation,
    pub timings: Timings,
    pub reply: oneshot::Sender<Result<Outcome>>,
}
