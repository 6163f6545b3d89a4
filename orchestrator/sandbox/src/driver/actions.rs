//! How the driver carries out each [`Action`].

use std::sync::Arc;

use aenv_common::describe;
use aenv_guest_protocol::Request;
use aenv_store::Snapshot;

use super::{Driver, Operation};
use crate::catalog::{Entry, SnapshotRecord};
use crate::cluster::Subject;
use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::journal::Level;
use crate::launcher::{Instance, Source};
use crate::lifecycle::{Action, Cause, Kept, State, Step};
use crate::link::Ending;
use crate::machine::AfterCapture;
use crate::name::Name;
use crate::node::Services;
use crate::record::{Record, now};
use crate::sandbox::{Connect, Outcome, Shared};
use crate::templates::BASE;
use crate::timings::Timings;

/// Waits for something that is safe to drop, unless a kill arrives first.
pub(super) async fn unless_killed<T>(shared: &Shared, work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut doomed = shared.doomed.subscribe();
    tokio::select! {
        result = work => result,
        _ = doomed.wait_for(|doomed| *doomed) => Err(Error::CutShort),
    }
}

/// Has a sandbox offered again if it is still paused when this is dropped.
pub(super) struct Reclaimed(Arc<Services>, String);

impl Drop for Reclaimed {
    fn drop(&mut self) {
        self.0.paused.let_be(&self.1);
        self.0.doubts.raise(Subject::Sandbox(self.1.clone()));
    }
}

impl Driver {
    pub(super) async fn act(
        &mut self,
        step: &Step,
        operation: Operation,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let timings = &mut outcome.timings;
        match (&step.action, operation) {
            (Action::Destroy(cause), _) => self.destroy(step, cause.clone()).await,
            (Action::Suspend(kept), operation) => {
                if let (Operation::Pause { require_healthy: true, .. }, Some(instance)) =
                    (operation, &self.instance)
                {
                    unless_killed(&self.shared, instance.link.get("/health", None)).await?;
                    timings.lap("health");
                }
                self.suspend(step, *kept, timings).await
            }
            (Action::Resume { reboot }, operation) => {
                let connect =
                    if let Operation::Connect(connect) = operation { connect } else { Connect::default() };
                self.resume(step, Connect { reboot: *reboot, ..connect }, timings).await
            }
            (_, Operation::Rewind { entry, how }) => self.rewind(step, &entry, how, timings).await,
            (_, Operation::Capture { children }) => {
                outcome.source = Some(self.fork_point(children, timings).await?);
                Ok(())
            }
            (_, Operation::Snapshot { name, .. }) => {
                outcome.entry = Some(self.snapshot(step, name, timings).await?);
                Ok(())
            }
            (_, operation) => self.note(step, operation).await,
        }
    }

    pub(super) fn draft(&self) -> Record {
        (*self.record).clone()
    }

    pub(super) fn running(&mut self) -> Result<&mut Instance> {
        self.instance.as_mut().ok_or_else(|| Error::Paused(self.record.id.clone()))
    }

    pub(super) async fn saved(&self) -> Result<Snapshot> {
        match &self.saved {
            Some(snapshot) => Ok(snapshot.clone()),
            None => self.services.paused.snapshot(&self.record.id).await,
        }
    }

    pub(super) async fn forget_saved(&mut self) -> Result<()> {
        if matches!(self.record.lifecycle.state, State::Paused { .. }) {
            self.services.paused.remove(&self.record.id).await?;
            self.saved = None;
            // Or a power cut would bring it back, to be resumed in the place of what came later.
            if let Err(error) = self.services.paused.sync(&self.record.id).await {
                self.log(
                    Level::Error,
                    &format!("a power cut may bring its last pause back: {}", describe(&error)),
                );
            }
        }
        Ok(())
    }

    /// Keeps every other node from a paused sandbox that is about to run or to end.
    pub(super) async fn reclaim(&self) -> Result<Option<Reclaimed>> {
        if self.instance.is_some() {
            return Ok(None);
        }
        let reclaimed = Reclaimed(self.services.clone(), self.record.id.clone());
        self.services.paused.reclaim(&self.record.id).await.map(|()| Some(reclaimed))
    }

    /// Publishes a change that leaves the sandbox running or paused as it was.
    async fn amend(&mut self, next: Record) -> Result<()> {
        match &mut self.instance {
            Some(instance) => instance.entrust(&next)?,
            None => self.services.paused.update(&next.id, next.clone()).await?,
        }
        self.publish(next);
        Ok(())
    }

    async fn note(&mut self, step: &Step, operation: Operation) -> Result<()> {
        let mut next = self.draft();
        next.lifecycle = step.finish(now());
        if let Operation::Connect(connect) = &operation {
            next.lifecycle.on_timeout = next.lifecycle.on_timeout.changed_by(connect.auto_pause);
        }
        match operation {
            Operation::SetEgress(egress) => {
                self.enforce(&egress)?;
                let former = std::mem::replace(&mut next.egress, egress);
                return self.amend(next).await.or_else(|error| self.enforce(&former).and(Err(error)));
            }
            Operation::PatchParams(patch) => {
                self.running()?;
                next.extension_params =
                    unless_killed(&self.shared, self.services.hooks()?.patch(&next.id, patch)).await?;
            }
            Operation::Connect(connect)
                if connect.size.resolve(next.size, self.services.max_size)? != next.size =>
            {
                return Err(Error::Conflict(
                    "a running sandbox cannot change its size: pause it first".into(),
                ));
            }
            Operation::ReadConsole => {
                self.read_console();
                return Ok(());
            }
            Operation::CheckTitle => return self.check_title().await,
            Operation::Reparent(line)
                if line.first().is_some_and(|first| next.lineage.ancestors.contains(first)) =>
            {
                next.lineage.ancestors = line;
            }
            Operation::LoseVolume(id) => {
                self.holds.retain(|hold| hold.id() != id);
                let lost = next.guest.position_of(&id).and_then(|at| next.guest.drives[at].volume.take());
                let Some(volume) = lost else { return Ok(()) };
                self.log(
                    Level::Warn,
                    &format!("another node has taken volume '{}'; it keeps a copy", volume.name),
                );
            }
            Operation::SaveVolumes => return self.save_volumes(AfterCapture::Resume).await,
            _ if next.lifecycle == self.record.lifecycle => return Ok(()),
            // A full disk must not keep a client from saving a sandbox from its deadline.
            _ if self.instance.is_some() => {
                if let Err(error) = self.amend(next.clone()).await {
                    self.log(Level::Warn, &format!("a restart would undo this change: {}", describe(&error)));
                    self.publish(next);
                }
                return Ok(());
            }
            _ => {}
        }
        self.amend(next).await
    }

    fn enforce(&mut self, egress: &Egress) -> Result<()> {
        let uplink = self.instance.as_mut().and_then(|instance| instance.uplink.as_mut());
        uplink.map_or(Ok(()), |uplink| Ok(uplink.set_policy(&egress.policy()?)?))
    }

    fn read_console(&self) {
        if let Some(instance) = &self.instance {
            self.shared.journal.add_console(&instance.machine.console_tail());
        }
    }

    async fn capture(&mut self, kept: Kept, after: AfterCapture, timings: &mut Timings) -> Result<Snapshot> {
        let shared = self.shared.clone();
        if kept == Kept::Disks {
            unless_killed(&shared, self.running()?.ask(&Request::Sync)).await?;
            timings.lap("sync");
        } else {
            self.flush_volumes().await;
        }
        let snapshot = self.capture_with_volumes(kept, after).await?;
        timings.lap("capture");
        Ok(snapshot)
    }

    async fn suspend(&mut self, step: &Step, kept: Kept, timings: &mut Timings) -> Result<()> {
        self.hold_traffic();
        let snapshot = self.capture(kept, AfterCapture::StayFrozen, timings).await?;
        let mut next = self.draft();
        next.lifecycle = step.finish(now());
        next.lineage.captured(&snapshot);
        if let Err(error) = self.services.paused.add(&next.id, next.clone(), snapshot.clone()).await {
            // Only a VMM that has died fails to resume, and its exit is the next thing that the driver sees.
            self.running()?.machine.resume().await?;
            return Err(error);
        }
        aenv_failpoint::reach("pause.saved");
        timings.lap("save");
        // A handle would keep a remote layer's device.
        self.saved = Some(snapshot).filter(|saved| saved.layers().all(|layer| !layer.is_remote()));
        self.log(
            Level::Info,
            match kept {
                Kept::Disks => "paused, keeping only the disk",
                Kept::Everything if next.lifecycle.idle_deadline.is_some() => "paused while idle",
                Kept::Everything => "paused",
            },
        );
        self.switch(next, None, Ending::Paused).await;
        self.release_uppers();
        timings.lap("stop");
        Ok(())
    }

    /// Publishes `next`, and only then stops the old guest: whoever sees a stream break finds the new state.
    pub(super) async fn switch(&mut self, next: Record, instance: Option<Instance>, ending: Ending) {
        self.read_console();
        self.idle_watch = None;
        let old = std::mem::replace(&mut self.instance, instance);
        self.publish(next);
        if let Some(old) = old {
            old.stop(ending).await;
        }
    }

    /// The sandbox's present state, as soon as children can start from it.
    async fn fork_point(&mut self, children: usize, timings: &mut Timings) -> Result<Source> {
        let Some(instance) = &mut self.instance else { return Ok(self.saved().await?.into()) };
        let point = instance.machine.fork_point(children).await?;
        timings.lap("capture");
        let (mut next, unfinished) = (self.draft(), point.clone());
        next.lineage.will_capture(async move { unfinished.snapshot().await.ok() });
        self.publish(next);
        Ok(Source::Memory(point))
    }

    /// The sandbox's present state, whole.
    async fn share(&mut self, step: &Step, timings: &mut Timings) -> Result<Snapshot> {
        let Action::Capture(kept) = step.action else { return self.saved().await };
        let snapshot = self.capture(kept, AfterCapture::Resume, timings).await?;
        let mut next = self.draft();
        next.lineage.captured(&snapshot);
        self.publish(next);
        Ok(snapshot)
    }

    async fn snapshot(
        &mut self,
        step: &Step,
        name: Option<Name>,
        timings: &mut Timings,
    ) -> Result<Arc<Entry>> {
        if let Some(Name { stem, .. }) = &name
            && (stem == BASE || self.services.catalog.get(stem).is_some())
        {
            return Err(Error::Conflict(format!("'{stem}' is taken by the node's own template or by an ID")));
        }
        let snapshot = self.share(step, timings).await?;
        let mut next = self.draft();
        let record = SnapshotRecord { name, ..SnapshotRecord::of(self.services.new_id(), &next, &snapshot) };
        let catalog = &self.services.catalog;
        let entry = catalog.add(record, snapshot).await?;
        if let Err(error) = catalog.supersede_namesakes(std::slice::from_ref(&entry)).await {
            return catalog.remove(entry).await.and(Err(error));
        }
        aenv_failpoint::reach("snapshot.saved");
        self.log(Level::Info, &format!("captured as snapshot {}", entry.record.id));
        next.lineage = entry.record.lineage.child_of(&entry.record.id);
        if let Err(error) = self.amend(next).await {
            // The snapshot is whole; the sandbox only stays where it was in the tree.
            self.log(Level::Warn, &describe(&error));
        }
        timings.lap("save");
        Ok(entry)
    }

    async fn destroy(&mut self, step: &Step, cause: Cause) -> Result<()> {
        let left = async {
            if self.instance.is_some() {
                return self.leave_volumes(&cause).await;
            }
            let _reclaimed = if cause == Cause::Moved { None } else { self.reclaim().await? };
            self.forget_saved().await
        };
        if let Err(error) = left.await {
            self.shared.doomed.send_replace(false);
            return Err(error);
        }
        self.services.settle_recovery(&self.record.id, &cause).await;
        self.read_console();
        self.log(
            if matches!(cause, Cause::Crashed(_)) { Level::Error } else { Level::Info },
            &cause.to_string(),
        );
        self.shared.cause.get_or_init(|| cause.clone());
        self.services.registry.bury(&self.record.id, &self.shared, cause.clone());
        self.services.doubts.raise(Subject::Sandbox(self.record.id.clone()));
        let next = Record { lifecycle: step.finish(now()), ..self.draft() };
        self.holds.clear();
        self.switch(next, None, Ending::Gone(cause)).await;
        Ok(())
    }
}
