//! Taking a sandbox's checkpoints, and telling the catalog which of them to keep.

use std::sync::Arc;

use aenv_catalog::{Entry, Kind, SnapshotRecord, StepRecord};
use aenv_common::describe;

use super::Driver;
use crate::checkpoints::{CheckpointPolicy, Due};
use crate::error::Result;
use crate::guest_client::GuestClient;
use crate::lifecycle::State;
use crate::record::Record;
use crate::sandbox_log::Level;
use crate::timings::Timings;

impl Driver {
    /// Gives nothing if the guest that took the step has been replaced, or is about to be killed.
    pub(super) async fn checkpoint(
        &mut self,
        mut step: StepRecord,
        after: Option<(GuestClient, Due)>,
        timings: &mut Timings,
    ) -> Result<Option<Arc<Entry>>> {
        if after.as_ref().is_some_and(|(guest, _)| guest.has_ended() || *self.shared.kill_pending.borrow()) {
            return Ok(None);
        }
        let node = self.node.clone();
        // A checkpoint that fails leaves a gap, so that the later ones still count the steps.
        step.number = self.record.last_step.max(node.catalog.snapshots.last_step_of(&self.record.id)) + 1;
        Arc::make_mut(&mut self.record).last_step = step.number;
        node.launcher.admission.disk.check()?;
        if self.instance.is_some() {
            self.write_back(timings).await?;
        }
        let snapshot = match &mut self.instance {
            Some(instance) => {
                let capture = instance.machine.begin_capture().await?;
                drop(after);
                timings.lap("capture");
                capture.snapshot().await?
            }
            None => self.saved().await?,
        };
        timings.lap("copy");
        let kind = Kind::Checkpoint { sandbox_id: self.record.id.clone() };
        let record =
            SnapshotRecord { kind, step: Some(step), ..self.record.captured_as(node.ids.next(), &snapshot) };
        let entry = node.catalog.snapshots.add(record, snapshot).await?;
        aenv_common::failpoint::reach("checkpoint.saved");
        self.descend_from(&entry).await;
        self.prune_checkpoints().await;
        timings.lap("save");
        Ok(Some(entry))
    }

    pub(super) async fn set_checkpoint_policy(&mut self, checkpoints: CheckpointPolicy) -> Result<()> {
        self.persist(Record { checkpoints, ..self.draft() }).await?;
        self.prune_checkpoints().await;
        Ok(())
    }

    /// Comes after every change of the record.
    pub(super) fn keep_checkpoints(&self) {
        let (snapshots, record) = (&self.node.catalog.snapshots, &self.record);
        if record.lifecycle.state == State::Gone {
            return snapshots.release_checkpoints(&record.id);
        }
        let parents = [&record.template_id[..], record.lineage.checkpoint.as_deref().unwrap_or_default()];
        snapshots.keep_checkpoints(&record.id, record.checkpoints.keep as usize, &parents);
    }

    pub(super) async fn prune_checkpoints(&self) {
        if let Err(error) = self.node.catalog.snapshots.prune_checkpoints().await {
            self.log(Level::Warn, &format!("an old checkpoint stays for now: {}", describe(&error)));
        }
    }
}
