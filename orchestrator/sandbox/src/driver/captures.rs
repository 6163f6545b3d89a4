//! Capturing a sandbox: for a pause, a snapshot or a fork.

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Entry, SnapshotRecord};
use aenv_common::describe;
use aenv_guest_protocol::Request;
use aenv_store::{Scope, Snapshot};
use aenv_types::{Name, now};
use tokio::time::timeout;

use super::{Driver, unless_killed};
use crate::error::{Error, Result};
use crate::guest_client::Ending;
use crate::launcher::Source;
use crate::lifecycle::{Action, State, Step};
use crate::machine::AfterCapture;
use crate::record::Record;
use crate::sandbox_log::Level;
use crate::timings::Timings;

/// A guest that hangs delays a capture by no more.
const WRITE_BACK_TIMEOUT: Duration = Duration::from_secs(30);

impl Driver {
    pub(super) async fn saved(&self) -> Result<Snapshot> {
        match &self.saved {
            Some(snapshot) => Ok(snapshot.clone()),
            None => Ok(self.node.catalog.paused.snapshot(&self.record.id).await?),
        }
    }

    pub(super) async fn forget_saved(&mut self) -> Result<()> {
        if matches!(self.record.lifecycle.state, State::Paused { .. }) {
            self.node.catalog.paused.remove(&self.record.id).await?;
            self.saved = None;
            // Or a power cut would bring it back, to be resumed in the place of what came later.
            if let Err(error) = self.node.catalog.paused.sync(&self.record.id).await {
                self.log(
                    Level::Error,
                    &format!("a power cut may bring its last pause back: {}", describe(&error)),
                );
            }
        }
        Ok(())
    }

    /// Has the guest write its files to its disks, where they can be read without running it. If it does not, a capture
    /// still has them in its memory.
    pub(super) async fn write_back(&mut self, timings: &mut Timings) -> Result<()> {
        let (shared, node) = (self.shared.clone(), self.node.clone());
        let instance = self.running()?;
        let sync = async {
            // On a full disk its writes would wait.
            node.launcher.admission.disk.check()?;
            let late = |_| Error::Unresponsive(WRITE_BACK_TIMEOUT.as_secs());
            timeout(WRITE_BACK_TIMEOUT, instance.ask(&Request::Sync)).await.map_err(late)?
        };
        let synced = unless_killed(&shared, sync).await;
        Arc::make_mut(&mut self.record).wrote_back = synced.is_ok();
        match synced {
            Ok(()) => timings.lap("sync"),
            Err(Error::CutShort) => return Err(Error::CutShort),
            Err(error) => self
                .log(Level::Warn, &format!("its latest files are only in its memory: {}", describe(&error))),
        }
        Ok(())
    }

    async fn capture(
        &mut self,
        step: &Step,
        scope: Scope,
        after: AfterCapture,
        timings: &mut Timings,
    ) -> Result<Snapshot> {
        let shared = self.shared.clone();
        if scope == Scope::DiskOnly {
            unless_killed(&shared, self.running()?.ask(&Request::Sync)).await?;
            timings.lap("sync");
        } else if step.finish(now()).waits_for_memory() {
            // For as long as it ran, it would take more memory.
            Arc::make_mut(&mut self.record).wrote_back = false;
            self.flush_volumes().await;
        } else {
            self.write_back(timings).await?;
            if !self.record.wrote_back {
                self.flush_volumes().await;
            }
        }
        let snapshot = self.capture_with_volumes(scope, after).await?;
        timings.lap("capture");
        Ok(snapshot)
    }

    pub(super) async fn suspend(
        &mut self,
        step: &Step,
        scope: Scope,
        require_healthy: bool,
        timings: &mut Timings,
    ) -> Result<()> {
        if let Some(instance) = self.instance.as_ref().filter(|_| require_healthy) {
            unless_killed(&self.shared, instance.client.get("/health", None)).await?;
            timings.lap("health");
        }
        self.hold_traffic();
        let snapshot = self.capture(step, scope, AfterCapture::StayFrozen, timings).await?;
        let mut next = self.draft();
        next.lifecycle = step.finish(now());
        next.lineage.captured(&snapshot);
        if let Err(error) = self.node.catalog.paused.put(&next.id, &next, snapshot.clone()).await {
            // Only a VMM that has died fails to resume, and its exit is the next thing that the driver sees.
            self.running()?.machine.resume().await?;
            return Err(error.into());
        }
        aenv_common::failpoint::reach("pause.saved");
        timings.lap("save");
        // A handle would keep a remote layer's device.
        self.saved = Some(snapshot).filter(|saved| saved.layers().all(|layer| !layer.is_remote()));
        let (level, message) = match scope {
            Scope::DiskOnly => (Level::Info, "paused, keeping only the disk"),
            Scope::Full if next.lifecycle.waits_for_memory() => {
                self.node.memory_pauses.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                (Level::Warn, "paused until traffic comes or there is room: the node is short of memory")
            }
            Scope::Full if next.lifecycle.is_migrating() => (Level::Info, "paused to be moved"),
            Scope::Full if next.lifecycle.deadline().is_some() => (Level::Info, "paused while idle"),
            Scope::Full => (Level::Info, "paused"),
        };
        self.log(level, message);
        self.switch(next, None, Ending::Paused).await;
        self.release_uppers();
        timings.lap("stop");
        Ok(())
    }

    /// The sandbox's present state, as soon as children can start from it.
    pub(super) async fn fork_point(&mut self, children: usize, timings: &mut Timings) -> Result<Source> {
        let Some(instance) = &mut self.instance else { return Ok(self.saved().await?.into()) };
        let point = instance.machine.fork_point(children).await?;
        timings.lap("capture");
        let (mut next, unfinished) = (self.draft(), point.clone());
        next.lineage.will_capture(async move { unfinished.snapshot().await.ok() });
        self.publish(next);
        Ok(Source::Restore(point))
    }

    /// The sandbox's present state, whole.
    async fn share(&mut self, step: &Step, timings: &mut Timings) -> Result<Snapshot> {
        let Action::Capture(scope) = step.action else { return self.saved().await };
        let snapshot = self.capture(step, scope, AfterCapture::Resume, timings).await?;
        let mut next = self.draft();
        next.lineage.captured(&snapshot);
        self.publish(next);
        Ok(snapshot)
    }

    pub(super) async fn snapshot(
        &mut self,
        step: &Step,
        name: Option<Name>,
        timings: &mut Timings,
    ) -> Result<Arc<Entry>> {
        name.iter().try_for_each(|name| self.node.catalog.snapshots.check_name(name))?;
        let snapshot = self.share(step, timings).await?;
        let record = SnapshotRecord { name, ..self.record.captured_as(self.node.ids.next(), &snapshot) };
        let snapshots = &self.node.catalog.snapshots;
        let entry = snapshots.add(record, snapshot).await?;
        if let Err(error) = snapshots.supersede_namesakes(std::slice::from_ref(&entry)).await {
            return Ok(snapshots.remove([entry]).await.and(Err(error))?);
        }
        aenv_common::failpoint::reach("snapshot.saved");
        self.log(Level::Info, &format!("captured as snapshot {}", entry.record.id));
        self.descend_from(&entry).await;
        timings.lap("save");
        Ok(entry)
    }

    /// Puts the sandbox under an entry that it has just been captured as.
    pub(super) async fn descend_from(&mut self, entry: &Entry) {
        if let Err(error) =
            self.persist(Record { lineage: entry.record.child_lineage(), ..self.draft() }).await
        {
            // The entry is whole; the sandbox only stays where it was in the tree.
            self.log(Level::Warn, &describe(&error));
        }
    }
}
