//! The task that owns one sandbox.
//!
//! It alone holds the sandbox's machine or saved snapshot, and runs one operation at a time, each to its
//! end whether or not its caller still waits. Every operation works on a copy of the record, which is
//! published only when the last thing that can fail has succeeded.

mod captures;
mod checkpoints;
mod moving;
pub(crate) mod paging;
mod rewinding;
mod starting;
mod updates;
mod volumes;

use std::future::{pending, ready};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use aenv_catalog::{Attachment, Catalog};
use aenv_cluster::Ownership;
use aenv_common::describe;
use aenv_store::{Scope, Snapshot};
use aenv_types::{Time, now};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use crate::admission::Permit;
use crate::disk_reserve::Draw;
use crate::error::{Error, Result};
use crate::guest_client::Ending;
use crate::idle;
use crate::instance::Instance;
use crate::launcher::Launcher;
use crate::lifecycle::{Action, Cause, Event, Refusal, State, Step};
use crate::operation::{Command, Connect, Operation, Outcome};
use crate::record::{Ids, Record};
use crate::registry::Registry;
use crate::sandbox::{Access, Sandbox, Shared, Status};
use crate::sandbox_log::Level;
use crate::timings::{Latencies, Timings};

/// Starts drivers, and holds what they work with.
pub(crate) struct Drivers {
    pub launcher: Arc<Launcher>,
    pub catalog: Arc<Catalog>,
    pub ownership: Option<Ownership>,
    pub ids: Ids,
    pub registry: Registry,
    pub latencies: Latencies,
    pub page_outs: AtomicU64,
    pub memory_pauses: AtomicU64,
    /// Guests that go quiet together take turns, which leaves the disk to those at work.
    quiet_page_outs: Semaphore,
}

struct Driver {
    node: Arc<Drivers>,
    shared: Arc<Shared>,
    record: Arc<Record>,
    /// Present while the sandbox runs, unless a rewind in place has failed.
    instance: Option<Instance>,
    /// A paused sandbox's snapshot, unless the node has restarted since and not yet needed it.
    saved: Option<Snapshot>,
    /// Present while a sandbox runs that is paused when idle.
    idle_watch: Option<idle::Watch>,
    /// Present while it runs.
    paging: Option<paging::Paging>,
    /// The volumes that it has mounted, running or paused.
    attachments: Vec<Attachment>,
    save_volumes_at: Instant,
    /// The permit for its next start, while a move is being undone or a rewind begun anew.
    reserved_permit: Option<Permit>,
    /// The callers whose operations gave way to a kill. They hear that the sandbox is gone once it is.
    cut_short: Vec<oneshot::Sender<Result<Outcome>>>,
}

impl Drivers {
    pub fn new(
        launcher: Arc<Launcher>,
        catalog: Arc<Catalog>,
        ownership: Option<Ownership>,
        ids: Ids,
    ) -> Arc<Drivers> {
        let (registry, latencies, page_outs, memory_pauses) = Default::default();
        let quiet_page_outs = Semaphore::new(aenv_common::processors().div_ceil(4));
        Arc::new(Drivers {
            launcher,
            catalog,
            ownership,
            ids,
            registry,
            latencies,
            page_outs,
            memory_pauses,
            quiet_page_outs,
        })
    }

    pub fn spawn_paused(self: &Arc<Self>, record: Record, attachments: Vec<Attachment>) -> Result<Sandbox> {
        self.spawn(record, None, attachments, None)
    }

    /// Makes a sandbox known to the node, and gives it its task. That begins with `first`, if there is one.
    pub fn spawn(
        self: &Arc<Self>,
        record: Record,
        instance: Option<Instance>,
        attachments: Vec<Attachment>,
        first: Option<Operation>,
    ) -> Result<Sandbox> {
        let record = Arc::new(record);
        let is_starting = matches!(first, Some(Operation::Rewind { .. }));
        let access = if is_starting { Access::Changing } else { access(instance.as_ref()) };
        let uplink = instance.as_ref().and_then(|instance| instance.uplink.as_ref());
        let network_log = uplink.map(|uplink| uplink.log().clone()).unwrap_or_default();
        let (sandbox, mailbox) = Sandbox::new(Status { record: record.clone(), access }, network_log);
        self.registry.add(&sandbox)?;
        self.catalog.paused.hide_recovery(&record.id);
        let driver = Driver {
            node: self.clone(),
            shared: sandbox.shared.clone(),
            record,
            instance,
            saved: None,
            idle_watch: None,
            paging: None,
            attachments,
            save_volumes_at: Instant::now() + volumes::SAVE_INTERVAL,
            reserved_permit: None,
            cut_short: Vec::new(),
        };
        if driver.instance.is_some() && first.is_none() {
            let Record { lineage, alias, template_id, size, .. } = &*driver.record;
            let created = || format!("created from {} ({size})", alias.as_ref().unwrap_or(template_id));
            let origin =
                lineage.forked_from.as_ref().map_or_else(created, |parent| format!("forked from {parent}"));
            driver.log(Level::Info, &origin);
        }
        driver.keep_checkpoints();
        tokio::spawn(driver.run(first, mailbox));
        Ok(sandbox)
    }
}

/// Waits for something that is safe to drop, unless a kill arrives first.
async fn unless_killed<T>(shared: &Shared, work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut kill_pending = shared.kill_pending.subscribe();
    tokio::select! {
        result = work => result,
        _ = kill_pending.wait_for(|is_pending| *is_pending) => Err(Error::CutShort),
    }
}

fn access(instance: Option<&Instance>) -> Access {
    instance.map_or(Access::Closed, |instance| Access::Open(instance.client.clone()))
}

async fn sleep_until(alarm: Option<Time>) {
    match alarm.map(|due| (due - now()).to_std()) {
        Some(Ok(wait)) => tokio::time::sleep(wait).await,
        Some(Err(_overdue)) => {}
        None => pending().await,
    }
}

async fn reach(due: Option<Instant>) {
    match due {
        Some(due) => tokio::time::sleep_until(due.into()).await,
        None => pending().await,
    }
}

async fn exit_of(instance: Option<&mut Instance>) -> String {
    match instance {
        Some(instance) => instance.machine.exited().await.to_string(),
        None => pending().await,
    }
}

async fn loss_of_volume(losses: &mut watch::Receiver<()>, attachments: &[Attachment]) {
    while !attachments.iter().any(Attachment::is_lost) {
        if attachments.is_empty() || losses.changed().await.is_err() {
            pending::<()>().await;
        }
    }
}

impl Driver {
    async fn run(mut self, first: Option<Operation>, mut mailbox: mpsc::UnboundedReceiver<Command>) {
        if let Some(operation) = first {
            // A failure is logged.
            let _ = self.perform(operation, Timings::start()).await;
        }
        let mut losses = self.node.catalog.volumes.losses();
        while self.record.lifecycle.state != State::Gone {
            let idle_due = self.idle_watch().map(|(watch, _)| watch.due);
            let pid = self.instance.as_ref().map(|instance| instance.machine.pid());
            self.paging = pid.map(|pid| self.paging.take().unwrap_or_else(|| paging::Paging::begin(pid)));
            let volumes_due = self.is_writing_volumes().then_some(self.save_volumes_at);
            let is_stranded = self.is_stranded() && !*self.shared.kill_pending.borrow();
            tokio::select! {
                biased;
                () = ready(()), if is_stranded => self.react(Event::Crash("its rewind failed".into())).await,
                why = exit_of(self.instance.as_mut()) => self.react(Event::Crash(why)).await,
                () = loss_of_volume(&mut losses, &self.attachments) => self.react(Event::VolumeLost).await,
                () = sleep_until(self.record.lifecycle.alarm()) => self.react(Event::Alarm).await,
                Some(command) = mailbox.recv() => self.serve(command).await,
                () = reach(idle_due) => self.pause_if_idle().await,
                () = paging::next_look(self.paging.as_ref(), &self.shared.traffic) => self.look_at_memory().await,
                () = reach(volumes_due) => self.react(Event::SaveVolumes { flush: false }).await,
            }
        }
    }

    fn idle_watch(&mut self) -> Option<(&mut idle::Watch, Duration)> {
        let timeout = Duration::from_secs(self.record.lifecycle.idle_timeout?.into());
        let pid = self.instance.as_ref()?.machine.pid();
        Some((self.idle_watch.get_or_insert_with(|| idle::Watch::begin(pid, timeout)), timeout))
    }

    async fn pause_if_idle(&mut self) {
        // From here on a request either has been counted, or waits.
        self.hold_traffic();
        let traffic = self.shared.traffic.clone();
        if self.idle_watch().is_some_and(|(watch, timeout)| watch.conclude(&traffic, timeout)) {
            // A failure is logged, and the next stretch of idleness tries again.
            let _ = self.step(Event::Idle).await;
        } else {
            self.publish(self.record.clone());
        }
    }

    /// Handles what no client asked for.
    async fn react(&mut self, event: Event) {
        let is_alarm = matches!(event, Event::Alarm);
        if let Err(error) = self.step(event).await {
            self.leave_if_moved(&error).await;
            if is_alarm {
                Arc::make_mut(&mut self.record).lifecycle.snooze(now());
            }
        }
    }

    async fn step(&mut self, event: Event) -> Result<Outcome> {
        self.perform(Operation::Plain(event), Timings::start()).await
    }

    async fn serve(&mut self, Command { operation, timings, reply }: Command) {
        let result = async {
            if self.record.lifecycle.must_wake_for(&operation.event()) {
                self.step(Event::Wake).await?;
            }
            match operation {
                Operation::Transfer(to) => self.hand_over(to).await,
                operation => self.perform(operation, timings).await,
            }
        };
        let result = result.await;
        if let Err(error) = &result {
            self.leave_if_moved(error).await;
        }
        if !*self.shared.kill_pending.borrow() {
            self.cut_short.drain(..).for_each(|reply| drop(reply.send(Err(Error::CutShort))));
        } else if matches!(result, Err(Error::CutShort)) {
            return self.cut_short.push(reply);
        }
        // Nobody would ever learn the ID of a nameless snapshot whose caller has left.
        if let Err(Ok(Outcome { entry: Some(entry), .. })) = reply.send(result)
            && entry.record.name.is_none()
            && !entry.record.kind.is_checkpoint()
            && let Err(error) = self.node.catalog.snapshots.remove([entry]).await
        {
            self.log(Level::Warn, &format!("an abandoned snapshot stays: {}", describe(&error)));
        }
    }

    async fn perform(&mut self, operation: Operation, mut timings: Timings) -> Result<Outcome> {
        timings.lap("queue");
        let step = self.record.lifecycle.plan(operation.event(), now()).map_err(|refusal| match refusal {
            Refusal::Gone => self.shared.not_found(),
            Refusal::Paused => Error::Paused(self.record.id.clone()),
            Refusal::Running => Error::Conflict(format!("sandbox {} is running", self.record.id)),
            Refusal::DisksNotSynced => Error::Conflict(
                "the sandbox was paused with its memory, so its disk may lack recent writes: resume it first"
                    .into(),
            ),
        })?;
        if matches!(step.action, Action::Capture(_) | Action::Replace) {
            self.shared.traffic.note_work();
        }
        let mut outcome =
            Outcome { record: self.record.clone(), resumed: false, timings, source: None, entry: None };
        let draw = self.draw_on_reserve(&step.action).await;
        let acted = self.act(&step, operation, &mut outcome).await;
        if draw.is_some() {
            self.set_free_bytes(self.node.launcher.admission.disk.floor()).await;
        }
        if let Err(error) = acted {
            self.publish(self.record.clone());
            if !matches!(
                error,
                Error::Invalid(_)
                    | Error::Conflict(_)
                    | Error::Paused(_)
                    | Error::CutShort
                    | Error::Catalog(aenv_catalog::Error::NameReserved(_))
            ) && !error.is_moved()
            {
                self.log(Level::Warn, &format!("could not {}: {}", step.action, describe(&error)));
            }
            return Err(error);
        }
        let name = match step.action {
            Action::Suspend(_) => Some("pause"),
            Action::Resume { .. } => Some("resume"),
            Action::Replace => Some("rewind"),
            Action::PageOut { .. } => Some("page_out"),
            // A fork is timed to the start of its children.
            _ => outcome
                .entry
                .as_ref()
                .map(|entry| if entry.record.kind.is_checkpoint() { "checkpoint" } else { "snapshot" }),
        };
        name.inspect(|name| self.node.latencies.observe(name, &outcome.timings));
        let was_paused = matches!(outcome.record.lifecycle.state, State::Paused { .. });
        Ok(Outcome { record: self.record.clone(), resumed: was_paused && self.instance.is_some(), ..outcome })
    }

    async fn act(&mut self, step: &Step, operation: Operation, outcome: &mut Outcome) -> Result<()> {
        let timings = &mut outcome.timings;
        match (&step.action, operation) {
            (Action::Destroy(cause), _) => self.destroy(step, cause.clone()).await,
            (&Action::Suspend(scope), operation) => {
                let require_healthy = matches!(operation, Operation::Pause { require_healthy: true, .. });
                self.suspend(step, scope, require_healthy, timings).await
            }
            (&Action::Resume { reboot }, operation) => {
                let connect =
                    if let Operation::Connect(connect) = operation { connect } else { Connect::default() };
                self.resume(step, Connect { reboot, ..connect }, timings).await
            }
            (Action::ReadConsole, _) => {
                self.read_console();
                Ok(())
            }
            (&Action::SaveVolumes { flush }, _) => self.save_volumes(flush).await,
            (&Action::PageOut { is_urgent }, _) => self.page_out(is_urgent, timings).await,
            (&Action::Adopt { thaw }, _) => self.adopt(thaw).await,
            (Action::DetachVolumes, _) => self.detach_lost_volumes().await,
            (Action::VerifyOwner, _) => Ok(self.ownership()?.verify_sandbox(&self.record.id).await?),
            (_, Operation::Transfer(to)) => self.transfer(&to).await,
            (_, Operation::Rewind { entry, how }) => self.rewind(step, &entry, how, timings).await,
            (_, Operation::Fork { children }) => {
                self.fork_point(children, timings).await.map(|source| outcome.source = Some(source))
            }
            (_, Operation::Snapshot { name, .. }) => {
                self.snapshot(step, name, timings).await.map(|entry| outcome.entry = Some(entry))
            }
            (_, Operation::Checkpoint { step, after }) => {
                self.checkpoint(step, after, timings).await.map(|entry| outcome.entry = entry)
            }
            (_, Operation::SetCheckpointPolicy(policy)) => self.set_checkpoint_policy(policy).await,
            (_, Operation::SetEgress(egress)) => self.set_egress(egress).await,
            (_, Operation::PatchParams(patch)) => self.patch_params(patch).await,
            (_, Operation::Reparent(removed)) => self.reparent(&removed).await,
            (_, Operation::Connect(connect)) => self.connect_to_running(step, connect).await,
            (_, Operation::Plain(_) | Operation::Pause { .. }) => self.update_lifecycle(step).await,
        }
    }

    async fn destroy(&mut self, step: &Step, cause: Cause) -> Result<()> {
        let left = async {
            if self.instance.is_some() {
                return self.leave_volumes(&cause).await;
            }
            let _acquired = if cause == Cause::Moved { None } else { self.acquire().await? };
            self.forget_saved().await
        };
        if let Err(error) = left.await {
            self.shared.kill_pending.send_replace(false);
            return Err(error);
        }
        let (id, is_lost) = (&self.record.id, matches!(cause, Cause::Crashed(_)));
        if let Err(error) = self.node.catalog.paused.end_recovery(id, is_lost).await {
            tracing::warn!(sandbox = id, "the next start offers its last paused state: {}", describe(&error));
        }
        self.read_console();
        self.log(if is_lost { Level::Error } else { Level::Info }, &cause.to_string());
        self.shared.cause.get_or_init(|| cause.clone());
        self.node.registry.retire(id, &self.shared, cause.clone());
        self.node.ownership.iter().for_each(|ownership| ownership.reconcile_soon(id));
        let next = Record { lifecycle: step.finish(now()), ..self.draft() };
        self.attachments.clear();
        self.switch(next, None, Ending::Gone(cause)).await;
        self.prune_checkpoints().await;
        Ok(())
    }

    /// On a full disk, makes room for an action that ends the guest, and lets the guest finish its writes.
    async fn draw_on_reserve(&mut self, action: &Action) -> Option<Draw> {
        let needed = match action {
            Action::Suspend(Scope::Full) => self.record.size.memory_bytes(),
            Action::Suspend(Scope::DiskOnly) => 0,
            Action::Destroy(_) if self.is_writing_volumes() => 0,
            _ => return None,
        };
        let reserve = self.node.launcher.admission.disk.clone();
        let draw = reserve.draw(needed).await?;
        self.set_free_bytes(reserve.floor() / 2).await;
        Some(draw)
    }

    async fn set_free_bytes(&mut self, bytes: u64) {
        if let Some(instance) = &mut self.instance {
            // Only a VMM that has ended fails, and the driver sees that next.
            let _ = instance.machine.set_free_bytes(bytes).await;
        }
    }

    fn is_running(&self) -> bool {
        matches!(self.record.lifecycle.state, State::Running { .. })
    }

    /// Whether a rewind has given up its guest, and has none in its place.
    fn is_stranded(&self) -> bool {
        self.is_running() && self.instance.is_none()
    }

    fn draft(&self) -> Record {
        (*self.record).clone()
    }

    fn running(&mut self) -> Result<&mut Instance> {
        self.instance.as_mut().ok_or_else(|| Error::Paused(self.record.id.clone()))
    }

    fn read_console(&self) {
        if let Some(instance) = &self.instance {
            self.shared.log.add_console(&instance.machine.console_tail());
        }
    }

    /// Publishes `next`, and only then stops the old guest: whoever sees a stream break finds the new state.
    async fn switch(&mut self, next: Record, instance: Option<Instance>, ending: Ending) {
        self.read_console();
        (self.idle_watch, self.paging) = (None, None);
        self.shared.traffic.note_work();
        let old = std::mem::replace(&mut self.instance, instance);
        self.publish(next);
        if let Some(old) = old {
            old.stop(ending).await;
        }
    }

    fn publish(&mut self, record: impl Into<Arc<Record>>) {
        self.record = record.into();
        self.keep_checkpoints();
        self.shared
            .status
            .send_replace(Status { record: self.record.clone(), access: access(self.instance.as_ref()) });
    }

    /// Makes new traffic wait for the next [`Self::publish`].
    fn hold_traffic(&self) {
        self.shared.status.send_modify(|status| status.access = Access::Changing);
    }

    fn log(&self, level: Level, message: &str) {
        self.shared.log.add(level, message);
        // The text may come from the guest, so it is escaped.
        let (sandbox, message) = (&self.record.id, message.escape_debug());
        if level >= Level::Warn {
            tracing::warn!(sandbox, "{message}");
        } else {
            tracing::debug!(sandbox, "{message}");
        }
    }
}

impl Drop for Driver {
    /// A driver that panicked has taken its machine with it, so nobody may go on waiting for it.
    fn drop(&mut self) {
        let cause = self.shared.cause.get_or_init(|| Cause::Crashed("the server failed".into()));
        self.node.registry.retire(&self.record.id, &self.shared, cause.clone());
        self.shared.status.send_modify(|status| {
            Arc::make_mut(&mut status.record).lifecycle.state = State::Gone;
            status.access = Access::Closed;
        });
    }
}
