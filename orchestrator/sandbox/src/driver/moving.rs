//! Passing a sandbox to another node, and noticing that one has taken it.

use aenv_cluster::Kind;
use aenv_cluster::wire::HandOver;
use aenv_common::describe;

use super::{Driver, Operation};
use crate::error::{Error, Result};
use crate::journal::Level;
use crate::lifecycle::{Cause, Event, Kept, State};
use crate::sandbox::Outcome;
use crate::timings::Timings;
use crate::volume::Volumes;

impl Driver {
    async fn step(&mut self, event: Event) -> Result<Outcome> {
        self.perform(Operation::Plain(event), Timings::start()).await
    }

    /// Drops this node's copy if `error` says that it no longer counts.
    pub(super) async fn leave_if_moved(&mut self, error: &Error) {
        if error.is_moved() && self.instance.is_none() {
            // A failure is logged, and the copy can still not run.
            let _ = self.step(Event::Leave).await;
        }
    }

    /// One that runs is paused as if it were idle, so its lifetime goes on and its new node wakes it.
    pub(super) async fn hand_over(&mut self, to: &HandOver) -> Result<Outcome> {
        if !matches!(self.record.lifecycle.state, State::Paused { kept: Kept::Disks, .. }) {
            self.record.guest.check_host(&to.cpu)?;
        }
        let was_running = self.instance.is_some();
        let seat = self.instance.as_ref().map(|instance| instance.seat.clone());
        if was_running {
            self.step(Event::Idle).await?;
        }
        if let Err(error) = self.convey(to).await {
            // Its old seat lets it run on even on a node that is draining.
            self.kept_seat = seat;
            if was_running && let Err(error) = self.step(Event::Wake).await {
                self.leave_if_moved(&error).await;
            }
            self.kept_seat = None;
            return Err(error);
        }
        self.step(Event::Leave).await
    }

    /// Stores the paused sandbox and the volumes that it writes, and then conveys all their titles at once.
    async fn convey(&mut self, to: &HandOver) -> Result<()> {
        let (id, paused, volumes) = (&self.record.id, &self.services.paused, Volumes(self.services.clone()));
        let member = paused.member().ok_or(aenv_cluster::Error::NotEnrolled)?;
        self.check_title().await?;
        self.services.wait_paused_stored(&self.record).await?;
        let deed = member.read(Kind::Sandbox, id).await?;
        if !deed.belongs_to(member.tag, paused.epoch(id)) {
            return Err(Error::gone(id, Cause::Moved));
        }
        let (mut transfers, mut conveyed) = (vec![deed.conveyed_to(to.node)], Vec::new());
        for hold in self.holds.iter().filter(|hold| hold.writes()) {
            let deed = member.read(Kind::Volume, hold.id()).await?;
            if deed.belongs_to(member.tag, self.services.volumes.archive.epoch(hold.id())) {
                transfers.push(deed.conveyed_to(to.node));
                conveyed.push(volumes.get(hold.id())?);
            }
        }
        if !member.change(transfers, None).await? {
            return Err(Error::Conflict(format!("sandbox {id} changed hands meanwhile; try again")));
        }
        aenv_failpoint::reach("move.conveyed");
        for volume in conveyed {
            if let Err(error) = volumes.forfeit(&volume).await {
                self.log(Level::Warn, &format!("a copy of its volume stays for now: {}", describe(&error)));
            }
        }
        Ok(())
    }

    /// Fails if a paused sandbox is another node's. Has it offered again if it is not on offer.
    pub(super) async fn check_title(&self) -> Result<()> {
        let (id, paused) = (&self.record.id, &self.services.paused);
        let (Some(member), epoch @ 1..) = (paused.member(), paused.epoch(id)) else { return Ok(()) };
        match member.read(Kind::Sandbox, id).await? {
            deed if !deed.belongs_to(member.tag, epoch) => Err(Error::gone(id, Cause::Moved)),
            deed if deed.title.as_ref().is_some_and(|title| title.since.is_some()) => Ok(()),
            _ => paused.offer_again(id).await,
        }
    }
}
