//! Making the repository match one record, and taking records from it.
//!
//! A *receipt* is durable before its record is first sent, and is removed after the record has been
//! withdrawn. So after any crash the files alone say what is left to do: a record without a confirmed
//! receipt is sent, and a receipt without a record is withdrawn, and meanwhile hides the repository's copy.

use aenv_cluster::Title;
use aenv_common::{describe, in_parallel, lock};
use aenv_failpoint::reach;
use aenv_repo::{Manifest, is_name};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::custody::covers;
use super::{Durability, Filing, Head, Inner, LAST_REVISION};
use crate::error::{Error, Result};

const RECORDS_AT_ONCE: usize = 16;
/// A receipt that says that the repository has been searched. No ID has a dot.
const RESTORED: &str = ".restored";

#[derive(PartialEq, Serialize, Deserialize)]
struct Receipt {
    #[serde(default)]
    epoch: u64,
    revision: u64,
    is_confirmed: bool,
}

impl Receipt {
    fn of(head: &Head, is_confirmed: bool) -> Receipt {
        Receipt { epoch: head.epoch, revision: head.revision, is_confirmed }
    }
}

impl Inner {
    /// Queues what an earlier process left undone.
    pub(super) fn resume_uploads(&self) -> Result<()> {
        let mut heads = lock(&self.heads).clone();
        for id in self.receipts.keys()?.into_iter().filter(|id| id != RESTORED) {
            let receipt = self.receipts.load::<Receipt>(&id).ok();
            let revision = receipt.as_ref().map_or(0, |receipt| receipt.revision);
            LAST_REVISION.fetch_max(revision, std::sync::atomic::Ordering::SeqCst);
            match heads.get(&id) {
                Some(head)
                    if receipt == Some(Receipt::of(head, true))
                        && (head.epoch > 0 || self.titled().is_none()) =>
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
            self.offer(id)?;
            let load = |_| Ok::<_, Error>((self.records.load_with::<Head, _>(id)?, self.saved(id)?));
            self.head(id).filter(|head| head.filing != Filing::LocalOnly).map(load).transpose()
        })?;
        let Some(((mut head, record), snapshot)) = present else { return self.withdraw(id) };
        // A node that has left its cluster must still be able to replace what it stored there.
        head.epoch = head.epoch.max(self.receipts.load(id).map_or(0, |old: Receipt| old.epoch));
        self.receipts.save_durably(id, &Receipt::of(&head, false))?;
        reach("upload.begun");
        let label = if let Filing::Labelled(label) = &head.filing { Some(label.clone()) } else { None };
        let (epoch, revision) = (head.epoch, head.revision);
        let manifest = Manifest { epoch, revision, label: label.clone(), record, ..Manifest::default() };
        self.store.publish(self.kind, id, manifest, &snapshot)?;
        label.map_or(Ok(()), |label| self.announce(label))?;
        self.confirm(id, &head)?;
        self.retire_heir(id, &head, Durability::Stored);
        self.store.evict();
        Ok(())
    }

    /// What is called stored must come back after a power cut, so the local files are synced first.
    fn confirm(&self, id: &str, head: &Head) -> Result<()> {
        self.sync(id)?;
        self.receipts.save_durably(id, &Receipt::of(head, true))
    }

    fn withdraw(&self, id: &str) -> Result<()> {
        if !self.receipts.contains(id) {
            return Ok(());
        }
        let receipt: Receipt = self.receipts.load(id)?;
        reach("withdraw.begun");
        if !self.is_on_offer(id, receipt.epoch)?
            && let Some(repository) = self.store.repository()?
        {
            repository.withdraw(self.kind, id, (receipt.epoch, receipt.revision))?;
            self.announce(id.to_owned())?;
        }
        // The record may have come back from another node meanwhile.
        self.in_turn(id, || match self.receipts.load::<Receipt>(id) {
            Ok(later) if later != receipt => Ok(()),
            _ => self.receipts.remove(id),
        })
    }

    /// The caller has the ID's turn.
    pub(super) fn find<T: DeserializeOwned>(&self, id: &str) -> Result<Option<T>> {
        if !is_name(id) {
            return Ok(None);
        }
        if !self.records.contains(id) && (self.receipts.contains(id) || !self.take_up(id, None)?) {
            return Ok(None);
        }
        self.records.load(id).map(Some)
    }

    /// With a title, only a manifest that is on offer will do. The caller has the ID's turn.
    pub(super) fn take_up(&self, id: &str, title: Option<&Title>) -> Result<bool> {
        let Some((manifest, snapshot)) = self.store.take_up(self.kind, id)? else { return Ok(false) };
        let is_current = match title {
            Some(title) => covers(title, manifest.epoch),
            None => !self.has_stored_heir(id, manifest.revision)?,
        };
        if !is_current {
            return Ok(false);
        }
        let head = Head {
            revision: manifest.revision,
            generation: 0,
            filing: manifest.label.map_or(Filing::Stored, Filing::Labelled),
            epoch: title.map_or(manifest.epoch, |title| title.epoch),
        };
        self.write(id, head.clone(), &manifest.record, &snapshot)?;
        // A receipt that outlived its record would withdraw what nobody deleted.
        self.confirm(id, &head).inspect_err(|_| self.changed(id))?;
        Ok(true)
    }

    pub(super) fn find_labelled<T: DeserializeOwned + Send>(&self, label: &str) -> Result<Vec<T>> {
        let Some(repository) = self.store.repository()? else { return Ok(Vec::new()) };
        let find = |id: String| self.in_turn(&id, || self.find(&id));
        let found = in_parallel(repository.ids(self.kind, Some(label))?, RECORDS_AT_ONCE, find)?;
        Ok(found.into_iter().flatten().collect())
    }

    /// The IDs of the records that this node lacks, and that a node with a wanted name stored.
    pub(super) fn stored_by(&self, is_wanted: impl Fn(&str) -> bool + Sync) -> Result<Vec<String>> {
        let Some(repository) = self.store.repository()? else { return Ok(Vec::new()) };
        let mut ids = repository.ids(self.kind, None)?;
        ids.retain(|id| self.head(id).is_none());
        let examine = |id: String| match repository.manifest(self.kind, &id) {
            Err(error @ aenv_repo::Error::Unreadable { .. }) => {
                tracing::error!("{error}");
                Ok(None)
            }
            manifest => manifest.map(|found| found.is_some_and(|found| is_wanted(&found.node)).then_some(id)),
        };
        Ok(in_parallel(ids, RECORDS_AT_ONCE, examine)?.into_iter().flatten().collect())
    }

    /// Takes up what a node of this name stored, once. Other nodes' records are taken only when asked for,
    /// and those with titles only by their owners.
    pub(super) fn restore(&self) {
        let is_due = self.titled().is_none() && !self.receipts.contains(RESTORED);
        let Some(config) = self.store.remote_config().filter(|_| is_due) else { return };
        let restore_all = || {
            let restore = |id: String| self.find::<serde::de::IgnoredAny>(&id);
            in_parallel(self.stored_by(|node| node == config.node)?, RECORDS_AT_ONCE, restore)?;
            self.receipts.save(RESTORED, &())
        };
        if let Err(error) = restore_all() {
            tracing::warn!("the next start looks again for this node's {}: {}", self.kind, describe(&error));
        }
    }
}
