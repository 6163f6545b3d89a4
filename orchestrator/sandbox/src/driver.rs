//! The task that owns one sandbox.
//!
//! It alone holds the sandbox's machine or saved snapshot, and runs one operation at a time, each to its
//! end whether or not its caller still waits. Every operation works on a copy of the record, which is
//! published only when the last thing that can fail has succeeded.

mod actions;
mod moving;
mod starting;
mod volumes;

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_cluster::wire::HandOver;
use aenv_common::describe;
use aenv_store::Snapshot;
use tokio::sync::{mpsc, oneshot};

use crate::admission::Seat;
use crate::catalog::Entry;
use crate::disk_reserve::Draw;
use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::hooks::ExtensionParams;
use crate::idle;
use crate::journal::Level;
use crate::launcher::Instance;
use crate::lifecycle::{Action, Cause, Event, Kept, Refusal, State};
use crate::name::Name;
use crate::node::Services;
use crate::record::{Record, Time, now};
use crate::sandbox::{Access, Connect, Outcome, Rewind, Sandbox, Shared, Status};
use crate::timings::Timings;
use crate::volume::Hold;

/// An [`Event`] with what it takes to carry it out.
pub(crate) enum Operation {
    Plain(Event),
    Pause {
        kept: Kept,
        require_healthy: bool,
    },
    Connect(Connect),
    /// Capture for a fork.
    Capture {
        children: usize,
    },
    Snapshot {
        name: Option<Name>,
        kept: Kept,
    },
    Rewind {
        entry: Arc<Entry>,
        how: Rewind,
    },
    SetEgress(Egress),
    PatchParams(ExtensionParams),
    ReadConsole,
    /// Put what the guest has written to its volumes into them.
    SaveVolumes,
    /// Keep a copy of the volume with this ID, which has become another node's.
    LoseVolume(String),
    /// Become another node's.
    HandOver(HandOver),
    /// Compare a paused sandbox with its title.
    CheckTitle,
    /// Have these ancestors, if the first is among those that it has.
    Reparent(Vec<String>),
}

impl Operation {
    fn event(&self) -> Event {
        match self {
            Operation::Plain(event) => event.clone(),
            Operation::Pause { kept, .. } => Event::Pause(*kept),
            Operation::Connect(connect) => Event::Connect { ttl: connect.ttl, reboot: connect.reboot },
            Operation::Capture { .. } => Event::Capture(Kept::Everything),
            Operation::Snapshot { kept, .. } => Event::Capture(*kept),
            Operation::Rewind { how, .. } => Event::Rewind { ttl: how.ttl },
            Operation::SetEgress(_)
            | Operation::PatchParams(_)
            | Operation::ReadConsole
            | Operation::SaveVolumes
            | Operation::LoseVolume(_)
            | Operation::HandOver(_)
            | Operation::Reparent(_)
            | Operation::CheckTitle => Event::Amend,
        }
    }
}

pub(crate) struct Command {
    pub operation: Operation,
    pub timings: Timings,
    pub reply: oneshot::Sender<Result<Outcome>>,
}

struct Driver {
    services: Arc<Services>,
    shared: Arc<Shared>,
    record: Arc<Record>,
    /// Present exactly while the sandbox runs.
    instance: Option<Instance>,
    /// A paused sandbox's snapshot, unless the node has restarted since and not yet needed it.
    saved: Option<Snapshot>,
    /// Present while a sandbox runs that is paused when idle.
    idle_watch: Option<idle::Watch>,
    /// The volumes that it has mounted, running or paused.
    holds: Vec<Hold>,
    checkpoint_at: Instant,
    /// The seat for its next start, while a move is being undone.
    kept_seat: Option<Seat>,
    /// The callers whose operations gave way to a kill. They hear that the sandbox is gone once it is.
    cut_short: Vec<oneshot::Sender<Result<Outcome>>>,
}

/// Makes a sandbox known to the node, and gives it its task. Without an instance it is paused.
pub(crate) fn spawn(
    services: &Arc<Services>,
    record: Record,
    instance: Option<Instance>,
    holds: Vec<Hold>,
) -> Result<Sandbox> {
    let record = Arc::new(record);
    let (sandbox, mailbox) =
        Sandbox::new(Status { record: record.clone(), access: access(instance.as_ref()) });
    services.registry.add(&sandbox)?;
    services.catalog.set_hidden(&record.id, true);
    let is_adopted = instance.as_ref().is_some_and(|instance| instance.is_adopted);
    let driver = Driver {
        services: services.clone(),
        shared: sandbox.shared.clone(),
        record,
        instance,
        saved: None,
        idle_watch: None,
        holds,
        // The server before may have died between a capture and its commit.
        checkpoint_at: Instant::now()
            + if is_adopted { Duration::ZERO } else { volumes::CHECKPOINT_INTERVAL },
        kept_seat: None,
        cut_short: Vec::new(),
    };
    if is_adopted {
        driver.log(Level::Info, "adopted by a new server");
    } else if driver.instance.is_some() {
        let record = &driver.record;
        driver.log(
            Level::Info,
            &match &record.lineage.forked_from {
                Some(parent) => format!("forked from {parent}"),
                None => format!(
                    "created from {} ({})",
                    record.alias.as_ref().unwrap_or(&record.template_id),
                    record.size
                ),
            },
        );
    }
    tokio::spawn(driver.run(mailbox));
    Ok(sandbox)
}

fn access(instance: Option<&Instance>) -> Access {
    instance.map_or(Access::Closed, |instance| Access::Open(instance.link.clone()))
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

impl Driver {
    async fn run(mut self, mut mailbox: mpsc::UnboundedReceiver<Command>) {
        while self.record.lifecycle.state != State::Gone {
            let idle_due = self.idle_watch().map(|(watch, _)| watch.due);
            let checkpoint_due = self.checkpoint_due();
            tokio::select! {
                biased;
                why = exit_of(self.instance.as_mut()) => self.react(Event::Crash(why)).await,
                () = sleep_until(self.record.lifecycle.alarm()) => self.react(Event::Alarm).await,
                Some(command) = mailbox.recv() => self.serve(command).await,
                () = reach(idle_due) => self.pause_if_idle().await,
                () = reach(checkpoint_due) => self.checkpoint().await,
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
            let _ = self.perform(Operation::Plain(Event::Idle), Timings::start()).await;
        } else {
            self.publish(self.record.clone());
        }
    }

    /// Handles what no client asked for.
    async fn react(&mut self, event: Event) {
        if let Err(error) = self.perform(Operation::Plain(event), Timings::start()).await {
            self.leave_if_moved(&error).await;
            Arc::make_mut(&mut self.record).lifecycle.snooze(now());
        }
    }

    async fn serve(&mut self, Command { operation, timings, reply }: Command) {
        let needs_guest = matches!(operation, Operation::PatchParams(_))
            || matches!(operation.event(), Event::Pause(Kept::Disks) | Event::Capture(Kept::Disks));
        let result = async {
            // The client takes a sandbox that was paused while idle for a running one.
            if needs_guest && self.record.lifecycle.idle_deadline.is_some() {
                self.perform(Operation::Plain(Event::Wake), Timings::start()).await?;
            }
            match &operation {
                Operation::HandOver(to) => self.hand_over(to).await,
                _ => self.perform(operation, timings).await,
            }
        };
        let result = result.await;
        if let Err(error) = &result {
            self.leave_if_moved(error).await;
        }
        if !*self.shared.doomed.borrow() {
            self.cut_short.drain(..).for_each(|reply| drop(reply.send(Err(Error::CutShort))));
        } else if matches!(result, Err(Error::CutShort)) {
            return self.cut_short.push(reply);
        }
        // Nobody would ever learn the ID of a nameless snapshot whose caller has left.
        if let Err(Ok(Outcome { entry: Some(entry), .. })) = reply.send(result)
            && entry.record.name.is_none()
            && let Err(error) = self.services.catalog.remove(entry).await
        {
            self.log(Level::Warn, &format!("an abandoned snapshot stays: {}", describe(&error)));
        }
    }

    async fn perform(&mut self, operation: Operation, mut timings: Timings) -> Result<Outcome> {
        timings.lap("queue");
        let step = self.record.lifecycle.plan(operation.event(), now()).map_err(|refusal| match refusal {
            Refusal::Gone => self.shared.not_found(),
            Refusal::Paused => Error::Paused(self.record.id.clone()),
            Refusal::DisksNotSynced => Error::Conflict(
                "the sandbox was paused with its memory, so its disk may lack recent writes: resume it first"
                    .into(),
            ),
        })?;
        let mut outcome =
            Outcome { record: self.record.clone(), resumed: false, timings, source: None, entry: None };
        let draw = self.draw_on_reserve(&step.action).await;
        let acted = self.act(&step, operation, &mut outcome).await;
        if draw.is_some() {
            self.set_free_bytes(self.services.launcher.admission.disk.floor()).await;
        }
        if let Err(error) = acted {
            self.publish(self.record.clone());
            if !matches!(error, Error::Invalid(_) | Error::Conflict(_) | Error::Paused(_) | Error::CutShort)
                && !error.is_moved()
            {
                self.log(Level::Warn, &format!("could not {}: {}", step.action, describe(&error)));
            }
            return Err(error);
        }
        let name = match step.action {
            Action::Suspend(_) => Some("pause"),
            Action::Resume { .. } => Some("resume"),
            Action::Replace => Some("rewind"),
            // A fork is timed to the start of its children.
            _ => outcome.entry.as_ref().map(|_| "snapshot"),
        };
        name.inspect(|name| self.services.latencies.observe(name, &outcome.timings));
        let was_paused = matches!(outcome.record.lifecycle.state, State::Paused { .. });
        Ok(Outcome { record: self.record.clone(), resumed: was_paused && self.instance.is_some(), ..outcome })
    }

    /// On a full disk, makes room for an action that ends the guest, and lets the guest finish its writes.
    async fn draw_on_reserve(&mut self, action: &Action) -> Option<Draw> {
        let needed = match action {
            Action::Suspend(Kept::Everything) => self.record.size.memory_bytes(),
            Action::Suspend(Kept::Disks) => 0,
            Action::Destroy(_) if self.is_writing_volumes() => 0,
            _ => return None,
        };
        let reserve = self.services.launcher.admission.disk.clone();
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

    fn publish(&mut self, record: impl Into<Arc<Record>>) {
        self.record = record.into();
        self.shared
            .status
            .send_replace(Status { record: self.record.clone(), access: access(self.instance.as_ref()) });
    }

    /// Makes new traffic wait for the next [`Self::publish`].
    fn hold_traffic(&self) {
        self.shared.status.send_modify(|status| status.access = Access::Changing);
    }

    fn log(&self, level: Level, message: &str) {
        self.shared.journal.add(level, message);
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
        self.services.registry.bury(&self.record.id, &self.shared, cause.clone());
        self.shared.status.send_modify(|status| {
            Arc::make_mut(&mut status.record).lifecycle.state = State::Gone;
            status.access = Access::Closed;
        });
    }
}
