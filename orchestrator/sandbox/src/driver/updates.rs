//! Changes that leave a sandbox running or paused as it was.

use aenv_common::describe;
use aenv_types::{Egress, ExtensionParams, now};

use super::{Driver, unless_killed};
use crate::egress::policy;
use crate::error::{Error, Result};
use crate::lifecycle::Step;
use crate::operation::Connect;
use crate::record::Record;
use crate::sandbox_log::Level;

impl Driver {
    /// Has `next` outlive this server, and then publishes it.
    pub(super) async fn persist(&mut self, next: Record) -> Result<()> {
        match &mut self.instance {
            Some(instance) => instance.make_adoptable(&next)?,
            None => self.node.catalog.paused.update(&next.id, &next).await?,
        }
        self.publish(next);
        Ok(())
    }

    pub(super) async fn update_lifecycle(&mut self, step: &Step) -> Result<()> {
        let next = Record { lifecycle: step.finish(now()), ..self.draft() };
        if next.lifecycle == self.record.lifecycle {
            return Ok(());
        }
        match self.persist(next.clone()).await {
            // A full disk must not keep a client from saving a sandbox from its deadline.
            Err(error) if self.instance.is_some() => {
                self.log(Level::Warn, &format!("a restart would undo this change: {}", describe(&error)));
                self.publish(next);
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub(super) async fn connect_to_running(&mut self, step: &Step, connect: Connect) -> Result<()> {
        if connect.size.resolve(self.record.size, self.node.launcher.max_size)? != self.record.size {
            return Err(Error::Conflict("a running sandbox cannot change its size: pause it first".into()));
        }
        self.update_lifecycle(step).await
    }

    /// The SDKs' updates know nothing of recordings, and must not end a replay.
    pub(super) async fn set_egress(&mut self, mut egress: Egress) -> Result<()> {
        egress.recording = egress.recording.or(self.record.egress.recording.clone());
        if let Some(instance) = &mut self.instance {
            let trust = async {
                instance.require_authority(&egress).await?;
                instance.offer_authority(&egress).await;
                Ok(())
            };
            unless_killed(&self.shared, trust).await?;
        }
        self.enforce(&egress)?;
        let former = self.record.egress.clone();
        let outcome = self.persist(Record { egress, ..self.draft() }).await;
        outcome.or_else(|error| self.enforce(&former).and(Err(error)))
    }

    fn enforce(&mut self, egress: &Egress) -> Result<()> {
        let uplink = self.instance.as_mut().and_then(|instance| instance.uplink.as_mut());
        uplink.map_or(Ok(()), |uplink| Ok(uplink.set_policy(&policy(egress)?)?))
    }

    pub(super) async fn patch_params(&mut self, patch: ExtensionParams) -> Result<()> {
        let patched = self.node.launcher.hooks()?.patch(&self.record.id, patch);
        let extension_params = unless_killed(&self.shared, patched).await?;
        self.persist(Record { extension_params, ..self.draft() }).await
    }

    pub(super) async fn reparent(&mut self, removed: &str) -> Result<()> {
        let mut next = self.draft();
        let Some(ancestors) = self.node.catalog.snapshots.ancestors_without(&next.lineage, removed) else {
            return Ok(());
        };
        next.lineage.ancestors = ancestors;
        self.persist(next).await
    }

    pub(super) async fn adopt(&mut self, thaw: bool) -> Result<()> {
        self.log(Level::Info, "adopted by a new server");
        if thaw {
            // Only a guest that has ended fails to resume, and the driver sees that next.
            let _ = self.running()?.machine.resume().await;
        }
        self.save_volumes(false).await
    }
}
