//! The records of one kind, each with one snapshot.
//!
//! ```text
//! ID.record    a record
//! ID.deleted   a tombstone: the last file of a removed record that the repository may still have
//! ID.draft     a file that is being written
//! ```
//!
//! A new record reaches the disk in the background, or when it is [synced](Table::sync). One that is changed or
//! replaced does so at once, since a power cut must leave one of the two whole. A removal needs no room on the
//! disk. No change waits for the repository.

mod files;
mod open;
mod recovery;
mod replica;
mod sharing;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use aenv_common::{DirSync, KeyedMutex, blocking, briefly, describe, lock, since_1970};
use aenv_store::{Layer, Pins, Snapshot, Store};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::coordinator::Coordinator;
use crate::error::{Error, Result};
use crate::queue::{Key, Lane, Queue};
use crate::record_file::{Head, RecordKind, Replication, Version};
use crate::workers::remote;

/// What a record would survive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// The death of any process.
    Local,
    /// The loss of the node.
    Stored,
}

/// What a catalog's tables share.
pub(crate) struct Backing {
    pub store: Store,
    pub queue: Arc<Queue>,
    pub coordinator: Option<Arc<dyn Coordinator>>,
    /// One for all tables, so that a paused sandbox can be compared with its recovery snapshot.
    last_revision: AtomicU64,
    background_syncs: Arc<Semaphore>,
}

impl Backing {
    pub fn new(store: Store, coordinator: Option<Arc<dyn Coordinator>>) -> Arc<Backing> {
        let (queue, last_revision) = Default::default();
        Arc::new(Backing {
            store,
            queue,
            coordinator,
            last_revision,
            background_syncs: Semaphore::new(1).into(),
        })
    }

    fn next_revision(&self) -> u64 {
        self.last_revision.fetch_max(since_1970().as_micros() as u64, Ordering::SeqCst);
        self.last_revision.fetch_add(1, Ordering::SeqCst) + 1
    }
}

/// A record that has a file.
struct Row {
    /// Absent if the file could not be read.
    head: Option<Head>,
    pins: Pins,
    /// The revision at which this process added it, while it may not be on the disk yet.
    unsynced: Option<u64>,
}

/// The records of one kind. Clones are cheap, and share everything.
#[derive(Clone)]
pub struct Table(Arc<Inner>);

pub(crate) struct WeakTable(Weak<Inner>);

struct Inner {
    kind: RecordKind,
    backing: Arc<Backing>,
    dir: DirSync,
    rows: Mutex<HashMap<String, Row>>,
    /// For each removed record, the latest version that is to leave the repository with it.
    tombstones: Mutex<HashMap<String, Version>>,
    /// Held while the files of an ID are read or changed.
    locks: KeyedMutex<String, Mutex<()>>,
    /// Of paused sandboxes: the table of their recovery snapshots.
    recovery: Option<Table>,
    /// The sandboxes that must not be released to the cluster, since they may be running.
    acquired: Mutex<HashSet<String>>,
}

impl WeakTable {
    pub fn upgrade(&self) -> Option<Table> {
        self.0.upgrade().map(Table)
    }
}

impl Table {
    pub(crate) fn downgrade(&self) -> WeakTable {
        WeakTable(Arc::downgrade(&self.0))
    }

    pub(crate) fn store(&self) -> &Store {
        &self.0.backing.store
    }

    /// Whether there is a record with this ID that can be read.
    pub fn contains(&self, id: &str) -> bool {
        self.0.head(id).is_some()
    }

    pub(crate) fn ids(&self) -> Vec<String> {
        lock(&self.0.rows).keys().cloned().collect()
    }

    /// Whether there is one that could not be read when the node started.
    pub fn is_unreadable(&self, id: &str) -> bool {
        lock(&self.0.rows).get(id).is_some_and(|row| row.head.is_none())
    }

    /// Whether a record is so new that nobody can have been told that it is on the disk.
    pub fn is_unsynced(&self, id: &str) -> bool {
        lock(&self.0.rows).get(id).is_some_and(|row| row.unsynced.is_some())
    }

    /// Runs local work under an ID's lock.
    async fn local<T: Send + 'static>(
        &self,
        id: &str,
        work: impl FnOnce(&Inner, &str) -> T + Send + 'static,
    ) -> T {
        let (inner, id) = (self.0.clone(), id.to_owned());
        self.on_files(move || inner.locked(&id, || work(&inner, &id))).await
    }

    /// A light record never waits for the disk, and its caller is in a hurry.
    async fn on_files<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        if self.0.is_light() { briefly(work) } else { blocking(work).await }
    }

    /// Runs work that may wait for the repository or the cluster.
    async fn remote<T: Send + 'static>(
        &self,
        id: &str,
        work: impl FnOnce(&Inner, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (inner, id) = (self.0.clone(), id.to_owned());
        remote(move || work(&inner, &id)).await
    }

    /// Adds a record and its snapshot, or replaces both. On an error the old ones stay.
    pub async fn put(&self, id: &str, record: &impl Serialize, snapshot: Snapshot) -> Result<()> {
        self.put_as(id, record, snapshot, Replication::Stored).await
    }

    pub(crate) async fn put_as(
        &self,
        id: &str,
        record: &impl Serialize,
        snapshot: Snapshot,
        replication: Replication,
    ) -> Result<()> {
        let record = self.0.encode(id, record)?;
        let put = move |inner: &Inner, id: &str| {
            let head =
                inner.revised(id, Head { replication, is_edit: false, ..inner.head(id).unwrap_or_default() });
            inner.write_new(id, head, record, &snapshot)
        };
        self.local(id, put).await?;
        if self.0.is_light() {
            return Ok(());
        }
        // It holds the table only while it syncs, so that a node can close.
        let (table, id, syncs) = (self.downgrade(), id.to_owned(), self.0.backing.background_syncs.clone());
        tokio::spawn(async move {
            let _permit = syncs.acquire().await;
            if let Some(table) = table.upgrade().filter(|table| table.is_unsynced(&id))
                && let Err(error) = table.sync(&id).await
            {
                tracing::error!("{id} would not survive a power cut: {}", describe(&error));
            }
        });
        Ok(())
    }

    /// Replaces a record, and keeps its snapshot.
    pub async fn update(&self, id: &str, record: &impl Serialize) -> Result<()> {
        let record = self.0.encode(id, record)?;
        self.local(id, move |inner, id| {
            let mut file = inner.read(id)?;
            (file.head, file.record) = (inner.revised(id, file.head), record);
            inner.rewrite(id, file)
        })
        .await
    }

    /// Changes a record, unless it is gone, and gives it as it then is. With `is_news` the repository gets it;
    /// without, the change has come from there.
    pub(crate) async fn edit<T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        id: &str,
        is_news: bool,
        change: impl FnOnce(&mut T) + Send + 'static,
    ) -> Result<Option<T>> {
        self.local(id, move |inner, id| {
            if inner.head(id).is_none() {
                return Ok(None);
            }
            let mut file = inner.read(id)?;
            let mut record = inner.parse(id, &file.record)?;
            change(&mut record);
            file.record = inner.encode(id, &record)?;
            if is_news {
                file.head.is_edit |= file.head.is_stored;
                file.head = inner.revised(id, file.head);
            }
            inner.rewrite(id, file).map(|()| Some(record))
        })
        .await
    }

    /// Removes a record, if there is one, even one that cannot be read.
    pub async fn remove(&self, id: &str) -> Result<()> {
        self.local(id, Inner::remove).await
    }

    /// Waits until a record and its snapshot would survive a power cut, or until its removal would.
    pub async fn sync(&self, id: &str) -> Result<()> {
        let (inner, id) = (self.0.clone(), id.to_owned());
        blocking(move || inner.sync(&id)).await
    }

    /// A record's snapshot, ready to start from.
    pub async fn snapshot(&self, id: &str) -> Result<Snapshot> {
        let (inner, id) = (self.0.clone(), id.to_owned());
        // Local layers are checked on the same thread, which saves a hand-over.
        let read = move || {
            let snapshot = inner.locked(&id, || inner.snapshot_in(&id, &inner.read(&id)?))?;
            let is_local = !snapshot.layers().any(Layer::is_remote);
            is_local.then(|| inner.backing.store.prepare(&snapshot)).transpose()?;
            Ok::<_, Error>((snapshot, is_local))
        };
        match self.on_files(read).await? {
            (snapshot, true) => Ok(snapshot),
            (snapshot, false) => {
                self.with_layers(snapshot, |store, snapshot| {
                    Ok(store.prepare(&snapshot).map(|()| snapshot)?)
                })
                .await
            }
        }
    }

    /// Runs work that opens a snapshot's layers, which may have to be fetched.
    pub(crate) async fn with_layers<T: Send + 'static>(
        &self,
        snapshot: Snapshot,
        work: impl FnOnce(&Store, Snapshot) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (is_remote, store) = (snapshot.layers().any(Layer::is_remote), self.store().clone());
        let work = move || work(&store, snapshot);
        if is_remote { remote(work).await } else { blocking(work).await }
    }

    /// What a record would survive.
    pub fn durability(&self, id: &str) -> Durability {
        let is_stored = self.0.is_replicated(id) && !self.0.backing.queue.contains(&self.0.key(id));
        if is_stored { Durability::Stored } else { Durability::Local }
    }

    /// Has a record sent now, and waits for that. It gives up once the repository has been failing for as
    /// long as a read would wait; the upload does not.
    pub async fn wait_stored(&self, id: &str) -> Result<()> {
        self.catch_up(id, Instant::now()).await?;
        // A volume may never rest. Any other record may have been removed, and then added again.
        while self.0.kind != RecordKind::Volume && self.0.backing.queue.contains(&self.0.key(id)) {
            self.catch_up(id, Instant::now()).await?;
        }
        match self.0.head(id) {
            Some(_) if self.0.is_replicated(id) => Ok(()),
            Some(_) => Err(Error::NotStored("it is kept on this node alone".into())),
            None => Err(Error::NotStored("it was resumed or deleted meanwhile".into())),
        }
    }

    /// The same for the changes of one record up to `began`, even its removal.
    pub(crate) async fn catch_up(&self, id: &str, began: Instant) -> Result<()> {
        let Some(config) = self.store().remote_config() else { return Ok(()) };
        self.0.backing.queue.catch_up(&self.0.key(id), began, config.cache.deadline).await
    }

    /// The records that pin a layer. This looks at all of them.
    pub(crate) fn users_of(&self, layer: &Layer) -> Vec<String> {
        let rows = lock(&self.0.rows);
        let users = rows.iter().filter(|(_, row)| row.pins.layers().contains(layer));
        users.map(|(id, _)| format!("{}/{id}", self.0.kind.folder())).collect()
    }
}

impl Inner {
    /// Whether its records may be lost in a power cut.
    fn is_light(&self) -> bool {
        self.kind == RecordKind::Checkpoint
    }

    fn key(&self, id: &str) -> Key {
        (self.kind, id.to_owned())
    }

    fn head(&self, id: &str) -> Option<Head> {
        lock(&self.rows).get(id)?.head.clone()
    }

    fn locked<T>(&self, id: &str, work: impl FnOnce() -> T) -> T {
        let mutex = self.locks.of(id.to_owned());
        let _held = lock(&mutex);
        work()
    }

    fn is_replicated(&self, id: &str) -> bool {
        self.backing.store.remote_config().is_some()
            && self.head(id).is_some_and(|head| head.replication != Replication::LocalOnly)
    }

    /// The head for a change that is about to be written. The upload is queued first, or the change would pass
    /// for stored until then. The caller has the ID's lock.
    fn revised(&self, id: &str, mut head: Head) -> Head {
        (head.version.revision, head.is_stored) = (self.backing.next_revision(), false);
        self.queue_upload(id, &head);
        head
    }

    fn queue_upload(&self, id: &str, head: &Head) {
        let config = self.backing.store.remote_config();
        if let Some(config) = config.filter(|_| head.replication != Replication::LocalOnly) {
            self.backing.queue.schedule(&self.key(id), Lane::Upload, config.upload_delay);
        }
    }

    fn queue_removal(&self, id: &str) {
        if self.backing.store.remote_config().is_some() {
            self.backing.queue.schedule(&self.key(id), Lane::Removal, std::time::Duration::ZERO);
        }
    }
}
