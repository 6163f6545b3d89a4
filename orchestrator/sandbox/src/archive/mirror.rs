//! Making the repository match one record, and taking records from it.
//!
//! A *receipt* is durable before its record is first sent, and is removed after the record has been
//! withdrawn. So after any crash the files alone say what is left to do: a record without a confirmed
//! receipt is sent, and a receipt without a record is withdrawn, and meanwhile hides the repository's copy.

use aenv_failpoint::reach;
use aenv_repo::{Manifest, is_name};
use aenv_store::in_parallel;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Filing, Head, Inner};
use crate::error::{Error, Result, describe};

const RECORDS_AT_ONCE: usize = 16;
/// A receipt that says that the repository has been searched. No ID has a dot.
const RESTORED: &str = ".restored";

#[derive(Serialize, Deserialize)]
struct Receipt {
    revision: u64,
    is_confirmed: bool,
}

impl Inner {
    /// Queues what an earlier process left undone.
    pub(super) fn resume_uploads(&self) -> Result<()> {
        let mut heads = crate::lock(&self.heads).clone();
        for id in self.receipts.keys()?.into_iter().filter(|id| id != RESTORED) {
            let receipt = self.receipts.load::<Receipt>(&id).ok();
            let revision = receipt.as_ref().map_or(0, |receipt| receipt.revision);
            self.last_revision.fetch_max(revision, std::sync::atomic::Ordering::SeqCst);
            match heads.get(&id) {
                Some(head)
                    if head.revision == revision && receipt.is_some_and(|receipt| receipt.is_confirmed) =>
                {
                    heads.remove(&id);
                }
                None if !self.records.contains(&id) => self.removed(&id),
                _ => {}
            }
        }
        heads.keys().for_each(|id| self.changed(id));
        Ok(())
    }

    /// Sends a record, or withdraws it if it is gone.
    pub(super) fn mirror(&self, id: &str) -> Result<()> {
        let present = self.in_turn(id, || {
            self.settle_removal(id)?;
            let load = |_| Ok::<_, Error>((self.records.load_with::<Head, _>(id)?, self.saved(id)?));
            self.head(id).filter(|head| head.filing != Filing::LocalOnly).map(load).transpose()
        })?;
        let Some(((Head { revision, filing, .. }, record), snapshot)) = present else {
            return self.withdraw(id);
        };
        self.receipts.save_durably(id, &Receipt { revision, is_confirmed: false })?;
        reach("upload.begun");
        let label = if let Filing::Labelled(label) = filing { Some(label) } else { None };
        self.store.publish(
            self.kind,
            id,
            Manifest { revision, label, record, ..Manifest::default() },
            &snapshot,
        )?;
        self.confirm(id, revision)?;
        self.store.evict();
        Ok(())
    }

    /// What is called stored must come back after a power cut, so the local files are synced first.
    fn confirm(&self, id: &str, revision: u64) -> Result<()> {
        self.store.sync()?;
        self.records.sync(id)?;
        self.receipts.save_durably(id, &Receipt { revision, is_confirmed: true })
    }

    fn withdraw(&self, id: &str) -> Result<()> {
        if !self.receipts.contains(id) {
            return Ok(());
        }
        let Receipt { revision, .. } = self.receipts.load(id)?;
        reach("withdraw.begun");
        if let Some(repository) = self.store.repository()? {
            repository.withdraw(self.kind, id, revision)?;
        }
        self.receipts.remove(id)
    }

    /// The caller has the ID's turn.
    pub(super) fn find<T: DeserializeOwned>(&self, id: &str) -> Result<Option<T>> {
        if !is_name(id) {
            return Ok(None);
        }
        if !self.records.contains(id) && (self.receipts.contains(id) || !self.take_up(id)?) {
            return Ok(None);
        }
        self.records.load(id).map(Some)
    }

    fn take_up(&self, id: &str) -> Result<bool> {
        let Some((manifest, snapshot)) = self.store.take_up(self.kind, id)? else { return Ok(false) };
        let (revision, filing) = (manifest.revision, manifest.label.map_or(Filing::Stored, Filing::Labelled));
        self.write(id, Head { revision, generation: 0, filing }, &manifest.record, &snapshot)?;
        // A receipt that outlived its record would withdraw what nobody deleted.
        self.confirm(id, revision).inspect_err(|_| self.changed(id))?;
        Ok(true)
    }

    pub(super) fn find_labelled<T: DeserializeOwned + Send>(&self, label: &str) -> Result<Vec<T>> {
        if !is_name(label) {
            return Ok(Vec::new());
        }
        let Some(repository) = self.store.repository()? else { return Ok(Vec::new()) };
        let find = |id: String| self.in_turn(&id, || self.find(&id));
        let found = in_parallel(repository.ids(self.kind, Some(label))?, RECORDS_AT_ONCE, find)?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Takes up what a node of this name stored, once. Other nodes' records are taken only when asked for.
    pub(super) fn restore(&self) {
        let Some(config) = self.store.remote_config().filter(|_| !self.receipts.contains(RESTORED)) else {
            return;
        };
        let restore_all = || {
            if let Some(repository) = self.store.repository()? {
                let restore = |id: String| {
                    match repository.manifest(self.kind, &id) {
                        Ok(Some(manifest)) if manifest.node == config.node => {
                            self.find::<serde::de::IgnoredAny>(&id)?;
                        }
                        Err(error @ aenv_repo::Error::Unreadable { .. }) => tracing::error!("{error}"),
                        other => drop(other?),
                    }
                    Ok::<_, Error>(())
                };
                in_parallel(repository.ids(self.kind, None)?, RECORDS_AT_ONCE, restore)?;
            }
            self.receipts.save(RESTORED, &())
        };
        if let Err(error) = restore_all() {
            tracing::warn!("the next start looks again for this node's {}: {}", self.kind, describe(&error));
        }
    }
}
