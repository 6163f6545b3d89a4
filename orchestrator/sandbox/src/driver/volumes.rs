//! Putting what a guest has written to its exclusive volumes into them.
//!
//! That happens at each pause, snapshot and rewind, at the sandbox's end, and every [`CHECKPOINT_INTERVAL`], so
//! that it gets stored. A fork does not wait for it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aenv_common::describe;
use aenv_guest_protocol::Request;
use aenv_store::{Snapshot, Stack};

use super::Driver;
use crate::error::Result;
use crate::journal::Level;
use crate::lifecycle::{Cause, Kept};
use crate::machine::AfterCapture;
use crate::record::GuestSetup;
use crate::volume::{Hold, written};

pub(super) const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
/// The first version of the guest daemon that can let go of a drive.
const RELEASES_DRIVES_SINCE: u32 = 2;

impl Driver {
    pub(super) fn is_writing_volumes(&self) -> bool {
        self.instance.is_some() && self.holds.iter().any(Hold::writes)
    }

    /// Has the guest write back its volumes' files. If it will not, they are as after a power cut.
    pub(super) async fn flush_volumes(&mut self) {
        if self.is_writing_volumes()
            && let Some(instance) = &mut self.instance
            && let Err(error) = instance.ask(&Request::SyncDrives).await
        {
            self.log(Level::Warn, &format!("its volumes may lack recent writes: {}", describe(&error)));
        }
    }

    /// Captures the guest, and commits its volumes. If that fails, it runs on.
    pub(super) async fn capture_with_volumes(&mut self, kept: Kept, after: AfterCapture) -> Result<Snapshot> {
        let snapshot = self.running()?.capture(kept, after).await?;
        aenv_failpoint::reach("capture.done");
        if let Err(error) = self.commit_volumes(&snapshot.disks).await {
            self.running()?.machine.resume().await?;
            return Err(error);
        }
        Ok(snapshot)
    }

    async fn commit_volumes(&mut self, disks: &[Stack]) -> Result<()> {
        for (hold, place) in written(&self.holds, &self.record.guest) {
            let open_upper =
                self.instance.as_ref().and_then(|instance| instance.machine.chain_position(place));
            if let Some(disk) = disks.get(place) {
                hold.commit(disk, open_upper).await?;
            }
        }
        self.checkpoint_at = Instant::now() + CHECKPOINT_INTERVAL;
        Ok(())
    }

    pub(super) async fn save_volumes(&mut self, after: AfterCapture) -> Result<()> {
        if self.is_writing_volumes() {
            self.flush_volumes().await;
            self.capture_with_volumes(Kept::Disks, after).await?;
        }
        Ok(())
    }

    pub(super) fn checkpoint_due(&self) -> Option<Instant> {
        self.is_writing_volumes().then_some(self.checkpoint_at)
    }

    /// Saves what the guest has synced by itself, without waking it.
    pub(super) async fn checkpoint(&mut self) {
        self.checkpoint_at = Instant::now() + CHECKPOINT_INTERVAL;
        if let Err(error) = self.capture_with_volumes(Kept::Disks, AfterCapture::Resume).await {
            self.log(Level::Warn, &format!("could not save its volumes: {}", describe(&error)));
        }
    }

    /// Saves the volumes of a running sandbox that is about to end. Only a crash goes ahead without that.
    pub(super) async fn leave_volumes(&mut self, cause: &Cause) -> Result<()> {
        if !matches!(cause, Cause::Crashed(_)) {
            return self.save_volumes(AfterCapture::StayFrozen).await.map(|()| self.release_uppers());
        }
        if let Err(error) = self.rescue_volumes().await {
            self.log(
                Level::Error,
                &format!("its volumes are recovered at their next use: {}", describe(&error)),
            );
        }
        Ok(())
    }

    async fn rescue_volumes(&mut self) -> Result<()> {
        let volumes = written(&self.holds, &self.record.guest);
        let Some(machine) = self.instance.as_mut().map(|instance| &mut instance.machine) else {
            return Ok(());
        };
        // The VMMs of the first release keep no log.
        let unlogged =
            Vec::from_iter(volumes.iter().filter(|(_, place)| machine.chain_position(*place).is_none()));
        let disks = if unlogged.is_empty() { Vec::new() } else { machine.last_disks().await? };
        for (hold, disk) in unlogged.iter().filter_map(|(hold, place)| Some((hold, disks.get(*place)?))) {
            hold.commit(disk, None).await?;
        }
        for (hold, _) in &volumes {
            hold.recover().await?;
        }
        Ok(())
    }

    /// For a guest that was frozen for good as its volumes were saved.
    pub(super) fn release_uppers(&self) {
        self.holds.iter().filter(|hold| hold.writes()).for_each(Hold::release_uppers);
    }

    /// Gives the guest of a rewind the sandbox's volumes, which have been saved. `guest` and `from` are the
    /// snapshot's. Unless `rewinds` is set, they are to stay as they are: gives those that the guest must swap.
    pub(super) async fn carry_volumes_over(
        &self,
        guest: &mut GuestSetup,
        from: &mut Snapshot,
        rewinds: bool,
    ) -> Result<BTreeMap<usize, Stack>> {
        let (mut added, mut replacements) = (Vec::new(), BTreeMap::new());
        for hold in &self.holds {
            let Some(present) = self.record.guest.position_of(hold.id()) else { continue };
            let disk = hold.disk().await?;
            let Some((at, old)) =
                guest.position_of(hold.id()).and_then(|at| Some((at, from.disks.get_mut(at + 1)?)))
            else {
                added.push((self.record.guest.drives[present].clone(), disk));
                continue;
            };
            if rewinds || !hold.writes() || *old == disk {
                continue;
            }
            if from.machine_state.is_empty() {
                *old = disk;
            } else if guest.daemon_version >= RELEASES_DRIVES_SINCE {
                replacements.insert(at + 1, disk);
            } else {
                // It keeps what it knows as a disk of its own, and gets the volume on top.
                added.push((guest.drives[at].clone(), disk));
                guest.drives[at].volume = None;
            }
        }
        from.disks.extend(guest.add_drives(added)?);
        Ok(replacements)
    }
}
