//! Rewinding: in place where the target is part of the guest's own history, and else by starting another guest.
//!
//! Once a rewind in place has begun to change the guest, there is no way back. If it fails, that guest is killed and
//! another is started on the target. If that fails too, the sandbox is lost, but the target stays.

use std::collections::BTreeMap;

use aenv_catalog::Entry;
use aenv_common::describe;
use aenv_store::{Snapshot, Stack};
use aenv_types::now;

use super::{Driver, unless_killed};
use crate::error::{Error, Result};
use crate::guest_client::Ending;
use crate::lifecycle::Step;
use crate::machine::AfterCapture;
use crate::record::Record;
use crate::rewind::{Rewind, UnfinishedRewind};
use crate::sandbox_log::Level;
use crate::starting_volumes::{StartingVolumes, written};
use crate::timings::Timings;

impl Driver {
    pub(super) async fn rewind(
        &mut self,
        step: &Step,
        entry: &Entry,
        how: Rewind,
        timings: &mut Timings,
    ) -> Result<()> {
        let outcome = self.replace_guest(step, entry, how, timings).await;
        let id = &entry.record.id;
        match &outcome {
            Ok(()) => self.log(Level::Info, &format!("rewound to {id}")),
            Err(Error::CutShort) => {}
            Err(_) if self.is_stranded() => {
                let snapshots = &self.node.catalog.snapshots;
                if !entry.record.kind.is_checkpoint() || snapshots.promote(entry, None).await.is_ok() {
                    self.log(
                        Level::Error,
                        &format!("its guest is gone, and snapshot {id} has what it was to become"),
                    );
                }
            }
            Err(_) => {}
        }
        self.prune_checkpoints().await;
        outcome
    }

    async fn replace_guest(
        &mut self,
        step: &Step,
        entry: &Entry,
        how: Rewind,
        timings: &mut Timings,
    ) -> Result<()> {
        let (node, target) = (self.node.clone(), &entry.record);
        node.launcher.admission.disk.check()?;
        let (snapshots, is_own) = (&node.catalog.snapshots, self.has_in_its_history(entry));
        // A rewind in place maps nothing.
        let mut from = if is_own {
            snapshots.snapshot(entry).await?
        } else {
            snapshots.snapshot_to_start(entry).await?
        };
        timings.lap("load");
        let mut next = self.draft();
        (next.size, next.disk_bytes) = (target.size, target.disk_bytes);
        next.guest = snapshots.setup_with(target, next.guest.env);
        next.egress = next.egress.with_addresses_or(&target.egress);
        next.lineage = target.child_lineage();
        let shared = node.catalog.volumes.inherit(&next.id, &mut next.guest.drives, &self.attachments);
        // The old guest must flush nothing that the new one does not get.
        self.flush_and_save_volumes(AfterCapture::StayFrozen).await?;
        let mut former = Vec::new();
        let started = async {
            for (attachment, _) in written(&self.attachments, &self.record.guest) {
                former.push((attachment.id().to_owned(), attachment.disk().await?));
            }
            let replacements = self.carry_volumes_over(&mut next.guest, &mut from, how.volumes).await?;
            let (from, rewind) = ((from, replacements), UnfinishedRewind { target: target.id.clone(), how });
            if is_own && self.rewind_in_place(step, next.clone(), &from, rewind, timings).await? {
                return Ok(());
            }
            self.start(step, next, from, timings).await
        };
        if let Err(error) = started.await {
            self.undo_rewind(&former).await?;
            return Err(error);
        }
        self.attachments.extend(shared);
        Ok(())
    }

    /// Whether the guest descends from `entry`, or was captured as it before an earlier rewind. Any other target would
    /// share few pages with it. An extension is promised a new network for each run, so with one nothing counts.
    fn has_in_its_history(&self, entry: &Entry) -> bool {
        self.instance.is_some()
            && self.node.launcher.hooks().is_err()
            && (entry.record.kind.sandbox_id() == Some(&self.record.id)
                || self.node.catalog.snapshots.descends_from(&self.record.lineage, &entry.record.id))
    }

    /// False if another guest must be started. The old one may be frozen by then, or gone.
    async fn rewind_in_place(
        &mut self,
        step: &Step,
        mut next: Record,
        (from, replacements): &(Snapshot, BTreeMap<usize, Stack>),
        rewind: UnfinishedRewind,
        timings: &mut Timings,
    ) -> Result<bool> {
        let (node, shared, record) = (self.node.clone(), self.shared.clone(), self.record.clone());
        self.hold_traffic();
        let _turn = node.launcher.turn().await?;
        let volumes =
            StartingVolumes::begin(&self.attachments, &next.guest, &from.disks, replacements.clone()).await?;
        let plan = match self.running()?.plan_rewind(from, &volumes, &record.egress, &next.egress).await {
            Ok(Some(plan)) => plan,
            Ok(None) => return Ok(false),
            Err(error) => {
                self.log(Level::Warn, &format!("it cannot be rewound in place: {}", describe(&error)));
                return Ok(false);
            }
        };
        timings.lap("plan");
        let instance = self.running()?;
        let rewound =
            unless_killed(&shared, instance.rewind(plan, (&record, rewind), &next, &volumes, timings)).await;
        next.lifecycle = step.finish(now());
        if let Err(error) = rewound.and_then(|()| instance.make_adoptable(&next)) {
            self.read_console();
            if let Some(torn) = self.instance.take() {
                self.reserved_permit = Some(torn.permit.clone());
                torn.stop(Ending::Rewound).await;
            }
            if matches!(error, Error::CutShort) {
                return Err(error);
            }
            self.log(
                Level::Warn,
                &format!("its rewind in place failed, so it starts anew: {}", describe(&error)),
            );
            return Ok(false);
        }
        volumes.keep();
        self.idle_watch = None;
        self.publish(next);
        Ok(true)
    }

    async fn undo_rewind(&mut self, volumes: &[(String, Stack)]) -> Result<()> {
        let mut outcome = Ok(());
        for attachment in self.attachments.iter().filter(|attachment| attachment.writes()) {
            if let Some((_, disk)) = volumes.iter().find(|(id, _)| id == attachment.id()) {
                outcome = outcome.and(attachment.commit(disk, None).await);
            }
        }
        if self.is_stranded() {
            self.release_uppers();
        } else if let Some(instance) = &mut self.instance {
            instance.machine.resume().await?;
        }
        Ok(outcome?)
    }
}
