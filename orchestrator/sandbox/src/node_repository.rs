//! What a node does with its repository, beyond the uploads that its archives make by themselves.

use aenv_store::Store;

use crate::archive::{Archive, Durability};
use crate::error::{Error, Result};
use crate::lifecycle::Cause;
use crate::node::Services;
use crate::record::Record;
use crate::{Node, Sandbox, driver};

impl Services {
    pub async fn wait_paused_stored(&self, record: &Record) -> Result<()> {
        for (_, id) in record.guest.written_volumes().iter().filter(|(_, id)| self.volumes.get(id).is_ok()) {
            self.volumes.archive.wait_stored(id).await?;
        }
        self.paused.wait_stored(&record.id).await
    }
}

impl Node {
    /// The node's layers, and through them its repository.
    pub fn layer_store(&self) -> &Store {
        self.0.paused.store()
    }

    /// The sandbox with this ID, even if it is only in the repository: it is then this node's.
    pub async fn find_sandbox(&self, id: &str) -> Result<Sandbox> {
        match self.sandbox(id) {
            Err(Error::NoSandbox { cause: None | Some(Cause::Moved), .. }) if aenv_repo::is_name(id) => {}
            known => return known,
        }
        let (node, id) = (self.clone(), id.to_owned());
        if let Some(member) = self.0.paused.member().cloned() {
            return crate::to_the_end(async move { node.claim(&member, &id).await }).await;
        }
        crate::to_the_end(async move {
            let record = node.0.paused.find::<Record>(&id).await?;
            let _turn = node.0.claims.of(id.clone()).lock_owned().await;
            match (node.sandbox(&id), record) {
                (Err(Error::NoSandbox { cause: None, .. }), Some(record)) => {
                    let holds = node.0.volumes.hold_again(&record);
                    driver::spawn(&node.0, record, None, holds)
                }
                (known, _) => known,
            }
        })
        .await
    }

    /// Destroys the sandbox with this ID. Of one that is unreadable or lost, what is left is removed.
    pub async fn kill(&self, id: &str) -> Result<()> {
        match self.find_sandbox(id).await {
            Ok(sandbox) => sandbox.kill().await.map(drop),
            Err(Error::File { .. } | Error::NoSandbox { cause: None, .. })
                if self.0.paused.is_unreadable(id) =>
            {
                self.0.paused.remove(id).await
            }
            Err(error @ Error::NoSandbox { cause: None | Some(Cause::Crashed(_)), .. }) => {
                self.remove_entries(vec![self.remains_of(id).await.ok_or(error)?]).await
            }
            // It may be running still, so the answer is not that nothing is left.
            Err(lost @ Error::NoSandbox { cause: Some(Cause::Lost), .. }) => {
                self.write_off(id).await.and(Err(lost))
            }
            Err(error) => Err(error),
        }
    }

    /// What a paused sandbox would survive.
    pub fn durability_of_paused(&self, id: &str) -> Durability {
        self.0.paused.durability(id)
    }

    /// Waits until a paused sandbox would survive a power cut. Its volumes would already.
    pub async fn sync_paused(&self, id: &str) -> Result<()> {
        self.0.paused.sync(id).await
    }

    /// Waits until a paused sandbox is in the repository, with the volumes that it writes.
    pub async fn wait_paused_stored(&self, record: &Record) -> Result<()> {
        self.0.wait_paused_stored(record).await
    }

    pub(crate) fn archives(&self) -> [&Archive; 3] {
        [&self.0.paused, self.0.catalog.archive(), &self.0.volumes.archive]
    }

    /// Waits until the repository has every change so far.
    pub async fn wait_all_stored(&self) -> Result<()> {
        let [paused, catalog, volumes] = self.archives();
        tokio::try_join!(paused.wait_all_stored(), catalog.wait_all_stored(), volumes.wait_all_stored())
            .map(drop)
    }
}
