//! Passing a sandbox to another node, keeping other nodes from it, and noticing that one has taken it.

use std::sync::Arc;

use aenv_cluster::Ownership;
use aenv_cluster::wire::HandOver;
use aenv_store::Scope;

use super::{Driver, Drivers};
use crate::error::{Error, Result};
use crate::launcher::check_host;
use crate::lifecycle::{Cause, Event, State};
use crate::operation::{Operation, Outcome};
use crate::timings::Timings;

/// Has a sandbox released again if it is still paused when this is dropped.
pub(super) struct Acquired(Arc<Drivers>, String);

impl Drop for Acquired {
    fn drop(&mut self) {
        self.0.catalog.paused.allow_release(&self.1);
        self.0.ownership.iter().for_each(|ownership| ownership.reconcile_soon(&self.1));
    }
}

impl Driver {
    pub(super) fn ownership(&self) -> Result<&Ownership> {
        Ok(self.node.ownership.as_ref().ok_or(aenv_cluster::Error::NotEnrolled)?)
    }

    /// Keeps every other node from a paused sandbox that is about to run or to end.
    pub(super) async fn acquire(&self) -> Result<Option<Acquired>> {
        if self.is_running() {
            return Ok(None);
        }
        let acquired = Acquired(self.node.clone(), self.record.id.clone());
        match self.node.catalog.paused.acquire(&self.record.id).await {
            Ok(()) => Ok(Some(acquired)),
            Err(aenv_catalog::Error::NotOwner(id)) => Err(Error::gone(&id, Cause::Moved)),
            Err(error) => Err(error.into()),
        }
    }

    /// Drops this node's copy if `error` says that it no longer counts.
    pub(super) async fn leave_if_moved(&mut self, error: &Error) {
        if error.is_moved() {
            // A failure is logged, and the copy can still not run.
            let _ = self.step(Event::Moved).await;
        }
    }

    /// A migration is three events. If the second fails, a sandbox that ran runs on here.
    pub(super) async fn hand_over(&mut self, to: HandOver) -> Result<Outcome> {
        if !matches!(self.record.lifecycle.state, State::Paused { scope: Scope::DiskOnly, .. }) {
            check_host(&self.record.guest, &to.cpu)?;
        }
        let permit = self.instance.as_ref().map(|instance| instance.permit.clone());
        self.step(Event::Migrate).await?;
        if let Err(error) = self.perform(Operation::Transfer(to), Timings::start()).await {
            // Its old permit lets it run on even on a node that is draining.
            self.reserved_permit = permit;
            if self.reserved_permit.is_some()
                && let Err(error) = self.step(Event::Wake).await
            {
                self.leave_if_moved(&error).await;
            }
            self.reserved_permit = None;
            return Err(error);
        }
        self.step(Event::Moved).await
    }

    pub(super) async fn transfer(&self, to: &HandOver) -> Result<()> {
        let written = self.attachments.iter().filter(|attachment| attachment.writes());
        let volumes = written.map(|attachment| attachment.id().to_owned()).collect();
        Ok(self.ownership()?.transfer_sandbox(&self.record.id, volumes, to.node).await?)
    }
}
