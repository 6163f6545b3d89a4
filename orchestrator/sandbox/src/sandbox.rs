//! A handle to one sandbox. Reading never waits; each operation goes to the task that owns it.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use aenv_catalog::{Entry, StepRecord};
use aenv_cluster::wire::HandOver;
use aenv_common::lock;
use aenv_network::NetworkLog;
use aenv_store::Scope;
use aenv_types::{Egress, ExtensionParams, Name};
use tokio::sync::{mpsc, oneshot, watch};

use crate::checkpoints::{Barrier, CheckpointPolicy};
use crate::egress::policy;
use crate::error::{Error, Result};
use crate::guest_client::GuestClient;
use crate::idle::Traffic;
use crate::lifecycle::{Cause, Event, Seconds, State};
use crate::machine::MemoryCheck;
use crate::metrics::{History, Sample};
use crate::operation::{Command, Connect, Operation, Outcome};
use crate::record::Record;
use crate::rewind::Rewind;
use crate::sandbox_log::SandboxLog;
use crate::timings::Timings;

/// Whether traffic can reach the guest.
#[derive(Clone)]
pub(crate) enum Access {
    Open(GuestClient),
    /// It is being paused or replaced; traffic waits to see how that ends.
    Changing,
    Closed,
}

#[derive(Clone)]
pub(crate) struct Status {
    pub record: Arc<Record>,
    pub access: Access,
}

/// What the handles and the driver share.
pub(crate) struct Shared {
    pub status: watch::Sender<Status>,
    /// Set while a kill waits its turn, to cut short any wait for the guest.
    pub kill_pending: watch::Sender<bool>,
    pub cause: OnceLock<Cause>,
    pub log: Arc<SandboxLog>,
    pub traffic: Arc<Traffic>,
    /// That of the running guest's last page-out.
    pub memory_check: Mutex<Weak<MemoryCheck>>,
    metrics: History,
    barrier: Barrier,
}

impl Shared {
    pub async fn check_memory(&self) {
        let check = lock(&self.memory_check).upgrade();
        if let Some(check) = check {
            check.pass().await;
        }
    }

    pub fn not_found(&self) -> Error {
        Error::NoSandbox { id: self.status.borrow().record.id.clone(), cause: self.cause.get().cloned() }
    }
}

/// A handle to a sandbox.
#[derive(Clone)]
pub struct Sandbox {
    pub(crate) shared: Arc<Shared>,
    commands: mpsc::UnboundedSender<Command>,
}

impl Sandbox {
    pub(crate) fn new(
        status: Status,
        network_log: Arc<NetworkLog>,
    ) -> (Sandbox, mpsc::UnboundedReceiver<Command>) {
        let (commands, mailbox) = mpsc::unbounded_channel();
        let shared = Shared {
            status: watch::Sender::new(status),
            kill_pending: watch::Sender::new(false),
            cause: OnceLock::new(),
            log: Arc::new(SandboxLog::with(network_log)),
            traffic: Arc::default(),
            memory_check: Mutex::default(),
            metrics: History::default(),
            barrier: Barrier::default(),
        };
        (Sandbox { shared: Arc::new(shared), commands }, mailbox)
    }

    /// The sandbox as its last finished operation left it.
    pub fn record(&self) -> Arc<Record> {
        self.shared.status.borrow().record.clone()
    }

    /// Its VMM's process, unless it is paused or changing.
    pub(crate) fn pid(&self) -> Option<u32> {
        if let Access::Open(client) = &self.shared.status.borrow().access { Some(client.pid) } else { None }
    }

    pub(crate) async fn run(&self, operation: Operation) -> Result<Outcome> {
        self.send(operation).await.unwrap_or_else(|_| Err(self.shared.not_found()))
    }

    fn send(&self, operation: Operation) -> oneshot::Receiver<Result<Outcome>> {
        let (reply, answer) = oneshot::channel();
        // If the driver has ended, the reply's sender is dropped with the command.
        let _ = self.commands.send(Command { operation, timings: Timings::start(), reply });
        answer
    }

    /// The way into the guest. With `wake`, a paused sandbox that opted in is resumed first.
    /// The sandbox is not idle while the client, or a clone of it, is held.
    pub async fn client(&self, wake: bool) -> Result<GuestClient> {
        let visit = self.shared.traffic.visit()?;
        self.shared.barrier.pass().await;
        self.shared.check_memory().await;
        let mut statuses = self.shared.status.subscribe();
        loop {
            let settled = statuses.wait_for(|status| !matches!(status.access, Access::Changing)).await;
            let Status { record, access } = settled.map_err(|_| self.shared.not_found())?.clone();
            match (access, record.lifecycle.state) {
                (Access::Open(client), _) => {
                    return Ok(GuestClient { _visit: Some(Arc::new(visit)), ..client });
                }
                (_, State::Paused { .. }) if wake && record.lifecycle.wakes_on_traffic() => {
                    self.run(Operation::Plain(Event::Wake)).await?;
                }
                (_, State::Paused { .. }) => return Err(Error::Paused(record.id.clone())),
                _ => return Err(self.shared.not_found()),
            }
        }
    }

    /// Saves the sandbox and stops its VMM. With `require_healthy`, only if its guest answers.
    pub async fn pause(&self, scope: Scope, require_healthy: bool) -> Result<Outcome> {
        self.run(Operation::Pause { scope, require_healthy }).await
    }

    /// Resumes the sandbox if it is paused. It never shortens a lifetime.
    pub async fn connect(&self, connect: Connect) -> Result<Outcome> {
        self.run(Operation::Connect(connect)).await
    }

    /// Makes the lifetime end `ttl` from now.
    pub async fn set_timeout(&self, ttl: Seconds) -> Result<Outcome> {
        self.run(Operation::Plain(Event::SetTimeout(ttl))).await
    }

    /// Makes the lifetime end no sooner than `ttl` from now.
    pub async fn extend(&self, ttl: Seconds) -> Result<Outcome> {
        self.run(Operation::Plain(Event::Extend(ttl))).await
    }

    /// Sets how long the sandbox may stay paused.
    pub async fn set_retention(&self, retention: Option<Seconds>) -> Result<Outcome> {
        self.run(Operation::Plain(Event::SetRetention(retention))).await
    }

    /// Replaces the outbound policy. Without a recording, it keeps the one that it has.
    pub async fn set_egress(&self, egress: Egress) -> Result<Outcome> {
        policy(&egress)?;
        self.run(Operation::SetEgress(egress)).await
    }

    /// Has the operator's extension apply a patch to the sandbox's parameters.
    pub async fn patch_extension_params(&self, patch: ExtensionParams) -> Result<Outcome> {
        self.run(Operation::PatchParams(patch)).await
    }

    /// Adds the sandbox's present state to the catalog.
    pub(crate) async fn snapshot(&self, name: Option<Name>, scope: Scope) -> Result<(Arc<Entry>, Timings)> {
        let outcome = self.run(Operation::Snapshot { name, scope }).await?;
        Ok((outcome.entry.ok_or_else(|| self.shared.not_found())?, outcome.timings))
    }

    /// Takes a checkpoint now.
    pub async fn checkpoint(&self) -> Result<(Arc<Entry>, Timings)> {
        let outcome = self.run(Operation::Checkpoint { step: StepRecord::default(), after: None }).await?;
        Ok((outcome.entry.ok_or_else(|| self.shared.not_found())?, outcome.timings))
    }

    /// Has a checkpoint taken of the step that `guest` has just finished, and returns at once. Nothing that is asked
    /// of the sandbox from now on gets into it.
    pub fn checkpoint_after(&self, guest: &GuestClient, command: String, exit_code: Option<i32>) {
        let step = StepRecord { number: 0, command: Some(command), exit_code };
        self.send(Operation::Checkpoint { step, after: Some((guest.clone(), self.shared.barrier.raise())) });
    }

    /// Changes when it takes checkpoints, and how many it keeps.
    pub async fn set_checkpoint_policy(&self, policy: CheckpointPolicy) -> Result<Outcome> {
        self.run(Operation::SetCheckpointPolicy(policy)).await
    }

    /// Runs `entry` under this sandbox's ID, tokens and policies. Without a policy of its own it gets the entry's.
    pub async fn rewind(&self, entry: Arc<Entry>, how: Rewind) -> Result<Outcome> {
        self.run(Operation::Rewind { entry, how }).await
    }

    /// Makes the sandbox another node's. One that runs goes on there.
    pub async fn hand_over(&self, to: HandOver) -> Result<()> {
        self.run(Operation::Transfer(to)).await.map(drop)
    }

    /// Resumes the sandbox if it was paused only to be moved. One that pauses when idle waits for traffic.
    pub async fn arrive(&self) -> Result<()> {
        self.run(Operation::Plain(Event::Arrive)).await.map(drop)
    }

    /// Destroys the sandbox, and returns once nothing is left of it.
    pub async fn kill(&self) -> Result<Outcome> {
        self.shared.kill_pending.send_replace(true);
        self.run(Operation::Plain(Event::Kill)).await
    }

    /// The samples taken so far, oldest first, after taking one if the guest runs.
    pub async fn metrics(&self) -> Vec<Sample> {
        let Status { record, access } = self.shared.status.borrow().clone();
        if let Access::Open(client) = access
            && let Err(error) =
                self.shared.metrics.refresh(&client, record.ingress.access_token.as_ref()).await
        {
            tracing::debug!(sandbox = record.id, "no metrics: {error}");
        }
        self.shared.metrics.samples()
    }
}
