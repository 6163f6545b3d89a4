//! Putting what a guest has written to its exclusive volumes into them.
//!
//! That happens at each pause, snapshot and rewind, at the sandbox's end, and every [`SAVE_INTERVAL`], so
//! that it gets stored. A fork does not wait for it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aenv_catalog::Attachment;
use aenv_common::describe;
use aenv_guest_protocol::Request;
use aenv_store::{Scope, Snapshot, Stack};
use aenv_types::GuestSetup;

use super::Driver;
use crate::error::Result;
use crate::lifecycle::Cause;
use crate::machine::AfterCapture;
use crate::sandbox_log::Level;
use crate::starting_volumes::written;

pub(super) const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// The first version of the guest daemon that can let go of a drive.
const RELEASES_DRIVES_SINCE: u32 = 2;

impl Driver {
    pub(super) fn is_writing_volumes(&self) -> bool {
        self.instance.is_some() && self.attachments.iter().any(Attachment::writes)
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
    pub(super) async fn capture_with_volumes(
        &mut self,
        scope: Scope,
        after: AfterCapture,
    ) -> Result<Snapshot> {
        let snapshot = self.running()?.capture(scope, after).await?;
        aenv_common::failpoint::reach("capture.done");
        if let Err(error) = self.commit_volumes(&snapshot.disks).await {
            self.running()?.machine.resume().await?;
            return Err(error);
        }
        Ok(snapshot)
    }

    async fn commit_volumes(&mut self, disks: &[Stack]) -> Result<()> {
        for (attachment, place) in written(&self.attachments, &self.record.guest) {
            let open_upper =
                self.instance.as_ref().and_then(|instance| instance.machine.chain_position(place));
            if let Some(disk) = disks.get(place) {
                attachment.commit(disk, open_upper).await?;
            }
        }
        self.save_volumes_at = Instant::now() + SAVE_INTERVAL;
        Ok(())
    }

    pub(super) async fn flush_and_save_volumes(&mut self, after: AfterCapture) -> Result<()> {
        if self.is_writing_volumes() {
            self.flush_volumes().await;
            self.capture_with_volumes(Scope::DiskOnly, after).await?;
        }
        Ok(())
    }

    /// Without `flush`, it saves only what the guest has synced by itself, and does not wake it.
    pub(super) async fn save_volumes(&mut self, flush: bool) -> Result<()> {
        self.save_volumes_at = Instant::now() + SAVE_INTERVAL;
        if flush {
            self.flush_and_save_volumes(AfterCapture::Resume).await?;
        } else if self.is_writing_volumes() {
            self.capture_with_volumes(Scope::DiskOnly, AfterCapture::Resume).await?;
        }
        Ok(())
    }

    /// The sandbox keeps a copy of each volume that another node has taken.
    pub(super) async fn detach_lost_volumes(&mut self) -> Result<()> {
        let mut next = self.draft();
        for lost in Vec::from_iter(self.attachments.extract_if(.., |attachment| attachment.is_lost())) {
            if let Some(volume) =
                next.guest.position_of(lost.id()).and_then(|at| next.guest.drives[at].volume.take())
            {
                self.log(
                    Level::Warn,
                    &format!("another node has taken volume '{}'; it keeps a copy", volume.name),
                );
            }
        }
        self.persist(next).await
    }

    /// Saves the volumes of a running sandbox that is about to end. Only a crash goes ahead without that.
    pub(super) async fn leave_volumes(&mut self, cause: &Cause) -> Result<()> {
        if !matches!(cause, Cause::Crashed(_)) {
            return self
                .flush_and_save_volumes(AfterCapture::StayFrozen)
                .await
                .map(|()| self.release_uppers());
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
        let volumes = written(&self.attachments, &self.record.guest);
        let Some(machine) = self.instance.as_mut().map(|instance| &mut instance.machine) else {
            return Ok(());
        };
        // The VMMs of the first release keep no log.
        let unlogged =
            Vec::from_iter(volumes.iter().filter(|(_, place)| machine.chain_position(*place).is_none()));
        let disks = if unlogged.is_empty() { Vec::new() } else { machine.last_disks().await? };
        for (attachment, disk) in
            unlogged.iter().filter_map(|(attachment, place)| Some((attachment, disks.get(*place)?)))
        {
            attachment.commit(disk, None).await?;
        }
        for (attachment, _) in &volumes {
            attachment.recover().await?;
        }
        Ok(())
    }

    /// For a guest that was frozen for good as its volumes were saved.
    pub(super) fn release_uppers(&self) {
        self.attachments.iter().filter(|attachment| attachment.writes()).for_each(Attachment::release_uppers);
    }

    /// Gives the guest of a rewind the sandbox's volumes, which have been saved. `guest` and `from` are the
    /// snapshot's. Unless `rewinds` is set, they are to stay as they are: gives those that the guest must swap.
    pub(super) async fn carry_volumes_over(
        &self,
        guest: &mut GuestSetup,
        from: &mut Snapshot,
        rewinds: bool,
    ) -> Result<BTreeMap<usize, Stack>> {
        let (mut added, mut replacements, scope) = (Vec::new(), BTreeMap::new(), from.scope());
        for attachment in &self.attachments {
            let Some(present) = self.record.guest.position_of(attachment.id()) else { continue };
            let disk = attachment.disk().await?;
            let Some((at, old)) =
                guest.position_of(attachment.id()).and_then(|at| Some((at, from.disks.get_mut(at + 1)?)))
            else {
                added.push((self.record.guest.drives[present].clone(), disk));
                continue;
            };
            if rewinds || !attachment.writes() || *old == disk {
                continue;
            }
            if scope == Scope::DiskOnly {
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
