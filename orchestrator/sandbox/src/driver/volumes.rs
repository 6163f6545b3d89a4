//! Putting what a guest has written to its exclusive volumes into them.
//!
//! That happens at each pause and snapshot, at the sandbox's end, and every [`CHECKPOINT_INTERVAL`]:
//! what a VMM's upper holds is lost if the VMM is killed. A fork does not wait for it.

use std::time::{Duration, Instant};

use aenv_common::describe;
use aenv_guest_protocol::Request;
use aenv_store::{Snapshot, Stack};

use super::Driver;
use crate::drive::Drive;
use crate::error::Result;
use crate::journal::Level;
use crate::lifecycle::{Cause, Kept};
use crate::machine::AfterCapture;
use crate::record::GuestSetup;
use crate::volume::Hold;

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);

impl Driver {
    fn is_writing_volumes(&self) -> bool {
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
        for hold in self.holds.iter().filter(|hold| hold.writes()) {
            if let Some(disk) = self.record.guest.position_of(hold.id()).and_then(|at| disks.get(at + 1)) {
                hold.commit(disk).await?;
            }
        }
        self.volumes_saved_at = Instant::now();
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
        self.is_writing_volumes().then(|| self.volumes_saved_at + CHECKPOINT_INTERVAL)
    }

    /// Saves what the guest has synced by itself, without waking it.
    pub(super) async fn checkpoint(&mut self) {
        self.volumes_saved_at = Instant::now();
        if let Err(error) = self.capture_with_volumes(Kept::Disks, AfterCapture::Resume).await {
            self.log(Level::Warn, &format!("could not save its volumes: {}", describe(&error)));
        }
    }

    /// Saves the volumes of a running sandbox that is about to end. Only a crash goes ahead without that.
    pub(super) async fn leave_volumes(&mut self, cause: &Cause) -> Result<()> {
        if !matches!(cause, Cause::Crashed(_)) {
            return self.save_volumes(AfterCapture::StayFrozen).await;
        }
        let rescue = async {
            if self.is_writing_volumes() {
                let disks = self.running()?.machine.last_disks().await?;
                self.commit_volumes(&disks).await?;
            }
            Result::<()>::Ok(())
        };
        if let Err(error) = rescue.await {
            self.log(Level::Error, &format!("its volumes stay as last saved: {}", describe(&error)));
        }
        Ok(())
    }

    /// The sandbox's volumes that a snapshot does not have, as they are now. A rewind mounts them again.
    pub(super) async fn volumes_missing_from(
        &mut self,
        snapshot: &GuestSetup,
    ) -> Result<Vec<(Drive, Stack)>> {
        let is_missing = |hold: &&Hold| snapshot.position_of(hold.id()).is_none();
        if self.holds.iter().any(|hold| is_missing(&hold)) {
            self.save_volumes(AfterCapture::Resume).await?;
        }
        let (mut missing, guest) = (Vec::new(), &self.record.guest);
        for hold in self.holds.iter().filter(is_missing) {
            if let Some(position) = guest.position_of(hold.id()) {
                missing.push((guest.drives[position].clone(), hold.disk().await?));
            }
        }
        Ok(missing)
    }
}
