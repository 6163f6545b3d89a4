//! Finding a sandbox that this node has no driver for: one in the repository, or one from another node.

use aenv_catalog::Attachment;
use aenv_cluster::{Ownership, Workload};
use aenv_common::to_the_end;

use super::Node;
use crate::error::{Error, Result};
use crate::lifecycle::{Cause, Event};
use crate::operation::Operation;
use crate::record::Record;
use crate::sandbox::Sandbox;

impl Node {
    /// The sandbox with this ID, even if it is only in the repository: it is then this node's.
    pub async fn find_sandbox(&self, id: &str) -> Result<Sandbox> {
        match self.sandbox(id) {
            Err(Error::NoSandbox { cause: None | Some(Cause::Moved), .. }) if aenv_repo::is_name(id) => {}
            known => return known,
        }
        let (node, id) = (self.clone(), id.to_owned());
        to_the_end(async move { node.take_sandbox(&id).await }).await
    }

    /// Must run to its end.
    async fn take_sandbox(&self, id: &str) -> Result<Sandbox> {
        let _held = self.0.lookups.of(id.to_owned()).lock_owned().await;
        match (self.sandbox(id), self.ownership()) {
            (Err(_), Some(ownership)) => {
                let mut record = ownership.take_sandbox(id).await?;
                let attachments = self.attach_volumes(ownership, &mut record).await?;
                let sandbox = self.0.drivers.spawn_paused(record, attachments)?;
                let arriving = sandbox.clone();
                // A failure is logged, and traffic tries again.
                tokio::spawn(async move { arriving.arrive().await });
                Ok(sandbox)
            }
            (Err(unknown @ Error::NoSandbox { cause: None, .. }), None) => {
                let record: Record = self.catalog().paused.find(id).await?.ok_or(unknown)?;
                let attachments = self.catalog().volumes.reattach(id, &record.guest.drives);
                self.0.drivers.spawn_paused(record, attachments)
            }
            (known, _) => known,
        }
    }

    /// Attaches the volumes of a sandbox that has come from another node. Of one that somebody else has had
    /// since, it keeps a copy.
    async fn attach_volumes(&self, ownership: &Ownership, record: &mut Record) -> Result<Vec<Attachment>> {
        let (catalog, written, mut attachments) =
            (self.catalog(), record.guest.written_volumes(), Vec::new());
        let disks =
            if written.is_empty() { Vec::new() } else { catalog.paused.snapshot(&record.id).await?.disks };
        for (at, volume) in &written {
            let user = aenv_catalog::VolumeUser::Sandbox(record.id.clone());
            let attachment =
                ownership.refresh_volume(volume).await?.and_then(|volume| volume.attach(user).ok());
            match attachment.zip(disks.get(at + 1)) {
                Some((attachment, disk)) if attachment.is_included_in(disk).await? => {
                    attachments.push(attachment)
                }
                _ => record.guest.drives[*at].volume = None,
            }
        }
        if attachments.len() < written.len() {
            tracing::warn!(sandbox = record.id, "it keeps a copy of a volume that another has had meanwhile");
            catalog.paused.update(&record.id, record).await?;
        }
        let shared = catalog.volumes.inherit(&record.id, &mut record.guest.drives, &attachments);
        Ok(attachments.into_iter().chain(shared).collect())
    }

    /// Waits until a paused sandbox is in the repository, with the volumes that it writes.
    pub async fn wait_paused_stored(&self, record: &Record) -> Result<()> {
        let volumes = Vec::from_iter(record.guest.written_volumes().into_iter().map(|(_, id)| id));
        Ok(self.catalog().wait_paused_stored(&record.id, volumes).await?)
    }

    /// Destroys the sandbox with this ID. Of one that is unreadable or lost, what is left is removed.
    pub async fn kill(&self, id: &str) -> Result<()> {
        let paused = &self.catalog().paused;
        match (self.find_sandbox(id).await, self.ownership()) {
            (Ok(sandbox), _) => sandbox.kill().await.map(drop),
            (
                Err(Error::Catalog(aenv_catalog::Error::File { .. }) | Error::NoSandbox { cause: None, .. }),
                _,
            ) if paused.is_unreadable(id) => Ok(paused.remove(id).await?),
            (Err(error @ Error::NoSandbox { cause: None | Some(Cause::Crashed(_)), .. }), _) => {
                self.remove_entries(vec![paused.recovery_snapshot(id).await.ok_or(error)?]).await
            }
            // It may be running still, so the answer is not that nothing is left.
            (Err(lost @ Error::NoSandbox { cause: Some(Cause::Lost), .. }), Some(ownership)) => {
                ownership.forget_sandbox(id).await?;
                Err(lost)
            }
            (Err(error), _) => Err(error),
        }
    }
}

impl Workload for Node {
    fn sandbox_ids(&self) -> Vec<String> {
        self.sandboxes().iter().map(|sandbox| sandbox.record().id.clone()).collect()
    }

    fn has_sandbox(&self, id: &str) -> bool {
        self.sandbox(id).is_ok()
    }

    fn is_draining(&self) -> bool {
        Node::is_draining(self)
    }

    async fn reconcile(&self, id: &str) -> Result<(), crate::http::BoxError> {
        let (node, id) = (self.clone(), id.to_owned());
        let outcome = match self.sandbox(&id) {
            // If it has to leave, that queues it again.
            Ok(sandbox) => sandbox.run(Operation::Plain(Event::VerifyOwner)).await.map(drop),
            Err(_) => to_the_end(async move { node.take_sandbox(&id).await.map(drop) }).await,
        };
        match outcome {
            Ok(()) | Err(Error::NoSandbox { .. }) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
