//! Resuming and rewinding: a guest is started beside whatever the sandbox holds, and that is given up only once
//! the guest is ready.

use std::collections::BTreeMap;

use aenv_common::describe;
use aenv_store::{Snapshot, Stack};

use super::Driver;
use super::actions::unless_killed;
use crate::catalog::Entry;
use crate::error::{Error, Result};
use crate::journal::Level;
use crate::lifecycle::Step;
use crate::link::Ending;
use crate::machine::AfterCapture;
use crate::record::{Record, disks_only, now};
use crate::sandbox::{Connect, Rewind};
use crate::templates::written_back;
use crate::timings::Timings;
use crate::volume::{Attachment, written};

impl Driver {
    /// `replacements` are the volumes that the guest is to have in place of those in `from`.
    async fn start(
        &mut self,
        step: &Step,
        mut next: Record,
        (from, replacements): (Snapshot, BTreeMap<usize, Stack>),
        timings: &mut Timings,
    ) -> Result<()> {
        let services = self.services.clone();
        services.launcher.fit(&mut next.guest, from.machine_state.is_empty())?;
        let own_seat = self.instance.as_ref().map(|old| old.seat.clone()).or(self.kept_seat.take());
        let seat = own_seat.map_or_else(|| services.launcher.admission.take_seat(), Ok)?;
        self.hold_traffic();
        let _reclaimed = self.reclaim().await?;
        let volumes = Attachment::begin(&self.holds, &next.guest, &from.disks, replacements).await?;
        let start = services.launcher.start(from.into(), &next, &volumes, seat, timings);
        let (started, kept) = tokio::join!(unless_killed(&self.shared, start), self.keep_for_recovery());
        let on_timeout = next.lifecycle.on_timeout;
        next.lifecycle = step.finish(now());
        next.lifecycle.on_timeout = on_timeout;
        let (has_heir, run) =
            (!matches!(kept, Ok(false)), self.instance.as_ref().map_or(0, |old| old.run + 1));
        let entrusted = kept.and(started).and_then(|mut instance| {
            instance.run = run;
            instance.entrust(&next).map(|()| instance)
        });
        let instance = match entrusted {
            Ok(instance) => instance,
            Err(error) => {
                if has_heir {
                    self.stay_paused().await;
                }
                return Err(error);
            }
        };
        aenv_failpoint::reach("start.entrusted");
        if let Err(error) = self.forget_saved().await {
            instance.stop(Ending::Paused).await;
            return Err(error);
        }
        volumes.keep();
        self.switch(next, Some(instance), Ending::Rewound).await;
        timings.lap("release");
        Ok(())
    }

    /// Says whether there was anything to keep. A pause that has not reached the disk was promised to nobody,
    /// and is not waited for.
    async fn keep_for_recovery(&self) -> Result<bool> {
        if self.instance.is_some() || self.services.paused.is_unsynced(&self.record.id) {
            return Ok(false);
        }
        // A rewind can replace a pause that is damaged.
        let Ok(saved) = self.saved().await else { return Ok(false) };
        self.services.keep_for_recovery(&self.record, saved).await.map(|()| true)
    }

    /// Makes the paused record later than what was kept of it, so that it counts again.
    async fn stay_paused(&self) {
        if let Err(error) = self.services.paused.update(&self.record.id, self.draft()).await {
            self.log(
                Level::Warn,
                &format!("another node would offer it only as a snapshot: {}", describe(&error)),
            );
        }
    }

    pub(super) async fn resume(
        &mut self,
        step: &Step,
        connect: Connect,
        timings: &mut Timings,
    ) -> Result<()> {
        let mut next = self.draft();
        next.size = connect.size.resolve(next.size, self.services.max_size)?;
        if next.size != self.record.size && !connect.reboot {
            return Err(Error::Invalid(
                "only a reboot can change cpuCount or memoryMB: add \"memory\": false".into(),
            ));
        }
        next.lifecycle.on_timeout = next.lifecycle.on_timeout.changed_by(connect.auto_pause);
        let saved = self.saved().await?;
        let from = if connect.reboot { disks_only(self.for_reboot(saved).await?, next.size) } else { saved };
        next.lineage.captured(&from);
        timings.lap("load");
        self.start(step, next, (from, BTreeMap::new()), timings).await?;
        self.log(Level::Info, if connect.reboot { "resumed by a reboot" } else { "resumed" });
        Ok(())
    }

    /// Has a paused guest write back its files before its memory is dropped. A reboot is also the way out for a
    /// guest that cannot do that, which then boots as after a power cut.
    async fn for_reboot(&self, saved: Snapshot) -> Result<Snapshot> {
        if saved.machine_state.is_empty() {
            return Ok(saved);
        }
        let seat = self.services.launcher.admission.take_seat()?;
        match unless_killed(
            &self.shared,
            written_back(&self.services, saved.clone(), &self.record.guest, seat),
        )
        .await
        {
            Err(error) if !matches!(error, Error::CutShort | Error::Draining) => {
                self.log(Level::Warn, &format!("its disk may lack recent writes: {}", describe(&error)));
                Ok(saved)
            }
            outcome => outcome,
        }
    }

    pub(super) async fn rewind(
        &mut self,
        step: &Step,
        entry: &Entry,
        how: Rewind,
        timings: &mut Timings,
    ) -> Result<()> {
        let (services, target) = (self.services.clone(), &entry.record);
        services.launcher.admission.disk.check()?;
        let mut from = services.catalog.snapshot_to_start(entry).await?;
        timings.lap("load");
        let mut next = self.draft();
        (next.size, next.disk_bytes) = (target.size, target.disk_bytes);
        next.guest = services.catalog.setup_with(target, next.guest.env);
        next.egress = next.egress.or(&target.egress);
        next.lineage = target.lineage.child_of(&target.id);
        let shared = services.volumes.inherit(&next.id, &mut next.guest.drives, &self.holds);
        // The old guest must flush nothing that the new one does not get.
        let freezes = self.is_writing_volumes();
        self.save_volumes(AfterCapture::StayFrozen).await?;
        let mut former = Vec::new();
        let started = async {
            for (hold, _) in written(&self.holds, &self.record.guest) {
                former.push((hold.id().to_owned(), hold.disk().await?));
            }
            let replacements = self.carry_volumes_over(&mut next.guest, &mut from, how.volumes).await?;
            self.start(step, next, (from, replacements), timings).await
        };
        if let Err(error) = started.await {
            self.undo_rewind(&former, freezes).await?;
            return Err(error);
        }
        self.holds.extend(shared);
        self.log(Level::Info, &format!("rewound to {}", target.id));
        Ok(())
    }

    async fn undo_rewind(&mut self, volumes: &[(String, Stack)], is_frozen: bool) -> Result<()> {
        let mut outcome = Ok(());
        for hold in self.holds.iter().filter(|hold| hold.writes()) {
            if let Some((_, disk)) = volumes.iter().find(|(id, _)| id == hold.id()) {
                outcome = outcome.and(hold.commit(disk, None).await);
            }
        }
        if is_frozen {
            self.running()?.machine.resume().await?;
        }
        outcome
    }
}
