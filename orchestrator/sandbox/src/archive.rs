//! Records that each pin one snapshot in the layer store, and that follow it into the repository.
//!
//! The record is what counts: it is written after its snapshot and removed before it, and a snapshot
//! that a crash left without a record is swept at the next start. No change waits for the repository.
//!
//! A new record reaches the disk in the background, or when it is [synced](Archive::sync). One that is changed or
//! replaced does so at once, since a power cut must leave one of the two whole.

mod custody;
mod heir;
mod mirror;
#[cfg(test)]
mod tests;
mod uploads;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use aenv_cluster::Member;
use aenv_common::{describe, lock};
use aenv_store::{Snapshot, Store};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use self::uploads::Uploads;
use crate::blocking;
use crate::error::Result;
use crate::record_dir::RecordDir;
use crate::turns::Turns;

pub(crate) const PAUSED: &str = "paused";
pub(crate) const SNAPSHOTS: &str = "snapshots";
pub(crate) const VOLUMES: &str = "volumes";

/// Shared by all archives, so that the revisions of a record and its heir can be compared.
static LAST_REVISION: AtomicU64 = AtomicU64::new(0);
static BACKGROUND_SYNCS: Semaphore = Semaphore::const_new(1);

/// Whether a record goes to the repository.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Filing {
    #[default]
    Stored,
    /// It does, and is found there by this label too.
    Labelled(String),
    LocalOnly,
}

/// What a capture would survive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// The death of any process.
    Local,
    /// The loss of the node.
    Stored,
}

/// What is kept beside a record.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Head {
    /// The time of its last change in microseconds, or later if need be: it only ever grows.
    revision: u64,
    /// Counts its snapshots. Each has its own key, so that replacing the record replaces both at once.
    generation: u64,
    filing: Filing,
    /// That of its title in a cluster; 0 until it has been offered.
    epoch: u64,
}

#[derive(Clone)]
pub(crate) struct Archive(Arc<Inner>);

struct Inner {
    kind: &'static str,
    records: RecordDir,
    /// What the repository has, or may have, of each record.
    receipts: RecordDir,
    store: Store,
    heads: Mutex<HashMap<String, Head>>,
    turns: Turns<String, Mutex<()>>,
    /// The revisions that this process has added, and that may not be on the disk yet.
    unsynced: Mutex<HashMap<String, u64>>,
    heir: OnceLock<Archive>,
    uploads: Uploads,
    member: Option<Arc<Member>>,
    /// The sandboxes that must not be offered, since they may be running.
    withheld: Mutex<HashSet<String>>,
}

impl Archive {
    /// Opens `data_dir/kind`, and reads its records. The first time, it adds those that a node of the same
    /// name left in the repository. Blocks.
    pub fn open<T: DeserializeOwned>(
        data_dir: &Path,
        kind: &'static str,
        store: Store,
        member: Option<Arc<Member>>,
    ) -> Result<(Self, Vec<T>)> {
        let records = RecordDir::open(data_dir.join(kind))?;
        let receipts = RecordDir::open(data_dir.join("stored").join(kind))?;
        let archive = Archive(Arc::new_cyclic(|this| Inner {
            kind,
            records,
            receipts,
            store,
            heads: Mutex::default(),
            turns: Turns::new(),
            unsynced: Mutex::default(),
            heir: OnceLock::new(),
            uploads: Uploads::new(this.clone()),
            member,
            withheld: Mutex::default(),
        }));
        let inner = &*archive.0;
        inner.restore();
        let mut records = Vec::new();
        for id in inner.records.keys()? {
            match inner.records.load_with::<Head, T>(&id) {
                Ok((head, record)) => {
                    inner.file(&id, head);
                    records.push(record);
                }
                Err(error) => tracing::error!("skipping an unreadable record: {error}"),
            }
        }
        inner.sweep(|_| true)?;
        inner.withhold_all();
        inner.resume_uploads()?;
        Ok((archive, records))
    }

    pub fn store(&self) -> &Store {
        &self.0.store
    }

    pub fn contains(&self, id: &str) -> bool {
        self.0.head(id).is_some()
    }

    /// Whether there is a record that could not be read when the node started.
    pub fn is_unreadable(&self, id: &str) -> bool {
        aenv_repo::is_name(id) && !self.contains(id) && self.0.records.contains(id)
    }

    async fn run<T: Send + 'static>(
        &self,
        id: &str,
        work: impl FnOnce(&Inner, &str) -> T + Send + 'static,
    ) -> T {
        let (inner, id) = (self.0.clone(), id.to_owned());
        blocking(move || inner.in_turn(&id, || work(&inner, &id))).await
    }

    pub async fn add(
        &self,
        id: &str,
        record: impl Serialize + Send + 'static,
        snapshot: Snapshot,
    ) -> Result<()> {
        self.add_as(id, record, snapshot, Filing::Stored).await
    }

    /// Adds a record and its snapshot, or replaces both. On an error the old ones stay.
    pub async fn add_as(
        &self,
        id: &str,
        record: impl Serialize + Send + 'static,
        snapshot: Snapshot,
        filing: Filing,
    ) -> Result<()> {
        let add = move |inner: &Inner, id: &str| {
            inner.settle_removal(id)?;
            let (generation, epoch) = inner.head(id).map_or((0, 0), |old| (old.generation + 1, old.epoch));
            let head = Head { revision: inner.next_revision(), generation, filing, epoch };
            inner.will_change(id, &head);
            inner.write(id, head, &record, &snapshot)
        };
        self.run(id, add).await?;
        // It holds the archive only while it syncs, so that a node can close.
        let (archive, id) = (Arc::downgrade(&self.0), id.to_owned());
        tokio::spawn(async move {
            let _turn = BACKGROUND_SYNCS.acquire().await;
            if let Some(archive) = archive.upgrade().map(Archive).filter(|archive| archive.is_unsynced(&id))
                && let Err(error) = archive.sync(&id).await
            {
                tracing::error!("{id} would not survive a power cut: {}", describe(&error));
            }
        });
        Ok(())
    }

    /// Waits until a record and its snapshot would survive a power cut, or until its removal would.
    pub async fn sync(&self, id: &str) -> Result<()> {
        let (inner, id) = (self.0.clone(), id.to_owned());
        blocking(move || inner.sync(&id)).await
    }

    /// Whether a record is so new that nobody can have been told that it is on the disk.
    pub fn is_unsynced(&self, id: &str) -> bool {
        lock(&self.0.unsynced).contains_key(id)
    }

    pub async fn update(&self, id: &str, record: impl Serialize + Send + 'static) -> Result<()> {
        self.run(id, move |inner, id| inner.update(id, &record)).await
    }

    /// Changes a record, unless it is gone, and gives it as it then is. With `is_news` the repository gets it;
    /// without, the change has come from there.
    pub async fn edit<T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        id: &str,
        is_news: bool,
        change: impl FnOnce(&mut T) + Send + 'static,
    ) -> Result<Option<T>> {
        self.run(id, move |inner, id| {
            let Some(head) = inner.head(id) else { return Ok(None) };
            let mut record = inner.records.load(id)?;
            change(&mut record);
            if is_news {
                inner.update(id, &record)
            } else {
                inner.records.save_durably_with(id, &head, &record)
            }?;
            Ok(Some(record))
        })
        .await
    }

    /// A record's snapshot, ready to start from.
    pub async fn snapshot(&self, id: &str) -> Result<Snapshot> {
        let inner = self.0.clone();
        let snapshot = self.run(id, |inner, id| inner.saved(id)).await?;
        blocking(move || Ok(inner.store.prepare(&snapshot).map(|()| snapshot)?)).await
    }

    pub async fn remove(&self, id: &str) -> Result<()> {
        self.run(id, Inner::remove).await
    }

    /// Removes a stored record that another node has withdrawn already.
    pub async fn forget(&self, id: &str) -> Result<()> {
        self.run(id, |inner, id| inner.discard(id).and_then(|_| inner.receipts.remove(id))).await
    }

    /// The record with this ID: the node's own, or else the repository's, which becomes the node's own.
    pub async fn find<T: DeserializeOwned + Send + 'static>(&self, id: &str) -> Result<Option<T>> {
        self.run(id, |inner, id| inner.find(id)).await
    }

    /// The same for each record that the repository has under `label`.
    pub async fn find_labelled<T: DeserializeOwned + Send + 'static>(&self, label: &str) -> Result<Vec<T>> {
        let (inner, label) = (self.0.clone(), label.to_owned());
        blocking(move || inner.find_labelled(&label)).await
    }
}

impl Inner {
    fn key(&self, id: &str, head: &Head) -> String {
        match head.generation {
            0 => format!("{}-{id}", self.kind),
            generation => format!("{}-{id}.{generation}", self.kind),
        }
    }

    fn head(&self, id: &str) -> Option<Head> {
        lock(&self.heads).get(id).cloned()
    }

    fn file(&self, id: &str, head: Head) -> Option<Head> {
        LAST_REVISION.fetch_max(head.revision, Ordering::SeqCst);
        lock(&self.heads).insert(id.to_owned(), head)
    }

    fn next_revision(&self) -> u64 {
        LAST_REVISION.fetch_max(crate::now().timestamp_micros().unsigned_abs(), Ordering::SeqCst);
        LAST_REVISION.fetch_add(1, Ordering::SeqCst) + 1
    }

    fn in_turn<T>(&self, id: &str, work: impl FnOnce() -> T) -> T {
        let turn = self.turns.of(id.to_owned());
        let _held = lock(&turn);
        work()
    }

    fn write(&self, id: &str, head: Head, record: &impl Serialize, snapshot: &Snapshot) -> Result<()> {
        self.store.save(&self.key(id, &head), snapshot)?;
        aenv_failpoint::reach("archive.pinned");
        let saved = match head.generation {
            0 => self.records.save_with(id, &head, record),
            _ => self.replace(id, &head, record),
        };
        saved.inspect_err(|_| self.unpin(id, &head))?;
        match self.file(id, head.clone()) {
            None => drop(lock(&self.unsynced).insert(id.to_owned(), head.revision)),
            Some(replaced) => {
                self.records.sync_names()?;
                lock(&self.unsynced).remove(id);
                self.unpin(id, &replaced);
            }
        }
        Ok(())
    }

    /// The new record takes the old one's name only when all that it needs is on the disk.
    fn replace(&self, id: &str, head: &Head, record: &impl Serialize) -> Result<()> {
        self.store.sync_saved(&self.key(id, head))?;
        self.records.save_whole_with(id, head, record)
    }

    fn update(&self, id: &str, record: &impl Serialize) -> Result<()> {
        let head = Head { revision: self.next_revision(), ..self.head(id).unwrap_or_default() };
        self.will_change(id, &head);
        self.records.save_whole_with(id, &head, record)?;
        self.file(id, head);
        self.records.sync_names()
    }

    fn sync(&self, id: &str) -> Result<()> {
        let Some(head) = self.head(id) else { return self.records.sync_names() };
        self.store.sync_saved(&self.key(id, &head))?;
        self.records.sync(id)?;
        let mut unsynced = lock(&self.unsynced);
        if unsynced.get(id).is_some_and(|added| *added <= head.revision) {
            unsynced.remove(id);
        }
        drop(unsynced);
        self.retire_heir(id, &head, Durability::Local);
        Ok(())
    }

    fn remove(&self, id: &str) -> Result<()> {
        if self.discard(id)?.filing != Filing::LocalOnly {
            self.removed(id);
        }
        Ok(())
    }

    fn discard(&self, id: &str) -> Result<Head> {
        self.records.remove(id)?;
        lock(&self.withheld).remove(id);
        lock(&self.unsynced).remove(id);
        let Some(head) = lock(&self.heads).remove(id) else {
            // An unreadable record does not say which snapshot is its own.
            return self.sweep(|other| other == id).map(|()| Head::default());
        };
        self.unpin(id, &head);
        Ok(head)
    }

    fn saved(&self, id: &str) -> Result<Snapshot> {
        Ok(self.store.saved(&self.key(id, &self.head(id).unwrap_or_default()))?)
    }

    fn unpin(&self, id: &str, head: &Head) {
        if let Err(error) = self.store.delete(&self.key(id, head)) {
            tracing::warn!("the layers of {} stay until the next start: {error}", self.key(id, head));
        }
    }

    /// Deletes the snapshots of some IDs that no record means. An unreadable record keeps all that it might.
    fn sweep(&self, is_chosen: impl Fn(&str) -> bool) -> Result<()> {
        let prefix = format!("{}-", self.kind);
        for key in self.store.keys() {
            let id = key.strip_prefix(&prefix).and_then(|rest| rest.split('.').next());
            let Some(id) = id.filter(|id| is_chosen(id)) else { continue };
            if self.head(id).map_or_else(|| !self.records.contains(id), |head| self.key(id, &head) != key) {
                self.store.delete(&key)?;
            }
        }
        Ok(())
    }
}
