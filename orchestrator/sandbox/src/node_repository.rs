//! What a node does with its repository, beyond the uploads that its archives make by themselves.

use std::sync::Mutex;

use aenv_store::Store;

use crate::archive::{Archive, Durability};
use crate::error::{Error, Result};
use crate::lifecycle::Cause;
use crate::node::Services;
use crate::record::Record;
use crate::{Node, Sandbox, driver, lock};

/// Two requests for one sandbox must not both give it a driver.
static TAKING_UP: Mutex<()> = Mutex::new(());

impl Services {
    pub async fn wait_paused_stored(&self, record: &Record) -> Result<()> {
        let written = record.guest.drives.iter().filter(|drive| !drive.read_only);
        for volume in written.filter_map(|drive| self.volumes.get(&drive.volume.as_ref()?.id).ok()) {
            self.volumes.archive.wait_stored(&volume.record.id).await?;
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
            let _turn = lock(&TAKING_UP);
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

    /// What a paused sandbox would survive.
    pub fn durability_of_paused(&self, id: &str) -> Durability {
        self.0.paused.durability(id)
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
