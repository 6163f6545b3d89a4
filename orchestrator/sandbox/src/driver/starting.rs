//! Starting a guest beside whatever the sandbox holds, which is given up only once the guest is ready.

use std::collections::BTreeMap;

use aenv_common::describe;
use aenv_store::{Scope, Snapshot, Stack};
use aenv_types::now;

use super::{Driver, unless_killed};
use crate::error::{Error, Result};
use crate::guest_client::Ending;
use crate::lifecycle::{State, Step};
use crate::operation::Connect;
use crate::record::{Record, disk_only};
use crate::sandbox_log::Level;
use crate::starting_volumes::StartingVolumes;
use crate::templates::written_back;
use crate::timings::Timings;

impl Driver {
    /// `replacements` are the volumes that the guest is to have in place of those in `from`.
    pub(super) async fn start(
        &mut self,
        step: &Step,
        mut next: Record,
        (from, replacements): (Snapshot, BTreeMap<usize, Stack>),
        timings: &mut Timings,
    ) -> Result<()> {
        let node = self.node.clone();
        node.launcher.fit(&mut next.guest, from.scope() == Scope::DiskOnly)?;
        let own_permit = self.instance.as_ref().map(|old| old.permit.clone()).or(self.reserved_permit.take());
        let permit = own_permit.map_or_else(|| node.launcher.admission.acquire(), Ok)?;
        self.hold_traffic();
        let _acquired = self.acquire().await?;
        let volumes =
            StartingVolumes::begin(&self.attachments, &next.guest, &from.disks, replacements).await?;
        let start =
            node.launcher.start(from.into(), &next, &volumes, &self.shared.log.network, permit, timings);
        let (started, kept) = tokio::join!(unless_killed(&self.shared, start), self.keep_for_recovery());
        next.lifecycle = step.finish(now());
        let (has_recovery, run) =
            (!matches!(kept, Ok(false)), self.instance.as_ref().map_or(0, |old| old.run + 1));
        let adoptable = kept.and(started).and_then(|mut instance| {
            instance.run = run;
            instance.make_adoptable(&next).map(|()| instance)
        });
        let instance = match adoptable {
            Ok(instance) => instance,
            Err(error) => {
                if has_recovery {
                    self.stay_paused().await;
                }
                return Err(error);
            }
        };
        aenv_common::failpoint::reach("start.adoptable");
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
        if self.is_running() || self.node.catalog.paused.is_unsynced(&self.record.id) {
            return Ok(false);
        }
        // A rewind can replace a pause that is damaged.
        let Ok(saved) = self.saved().await else { return Ok(false) };
        let mut record = self.record.captured_as(self.record.id.clone(), &saved);
        if let State::Paused { since, .. } = self.record.lifecycle.state {
            record.created_at = since;
        }
        self.node.catalog.paused.keep_for_recovery(&record, saved).await?;
        Ok(true)
    }

    /// Makes the paused record later than what was kept of it, so that it counts again.
    async fn stay_paused(&self) {
        if let Err(error) = self.node.catalog.paused.update(&self.record.id, &*self.record).await {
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
        next.size = connect.size.resolve(next.size, self.node.launcher.max_size)?;
        if next.size != self.record.size && !connect.reboot {
            return Err(Error::Invalid(
                "only a reboot can change cpuCount or memoryMB: add \"memory\": false".into(),
            ));
        }
        let saved = self.saved().await?;
        let from = if connect.reboot { disk_only(self.for_reboot(saved).await?, next.size) } else { saved };
        next.lineage.captured(&from);
        timings.lap("load");
        self.start(step, next, (from, BTreeMap::new()), timings).await?;
        self.log(Level::Info, if connect.reboot { "resumed by a reboot" } else { "resumed" });
        Ok(())
    }

    /// Has a paused guest write back its files before its memory is dropped. A reboot is also the way out for a
    /// guest that cannot do that, which then boots as after a power cut.
    async fn for_reboot(&self, saved: Snapshot) -> Result<Snapshot> {
        if saved.scope() == Scope::DiskOnly {
            return Ok(saved);
        }
        let permit = self.node.launcher.admission.acquire()?;
        match unless_killed(
            &self.shared,
            written_back(&self.node.launcher, saved.clone(), &self.record.guest, permit),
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
}
