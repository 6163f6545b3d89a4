//! The node's templates and snapshots, by ID and by name.
//!
//! An entry's state never changes. A name means the newest entry that was given it, so taking a name over is one
//! atomic write, and it never goes back to an older one. Look-ups are served from memory, and layers are opened at
//! an entry's first use. The repository is asked only for what is not here, or what another node has changed.

mod checkpoints;
mod index;
mod names;
mod pruning;
mod retention;
mod sharing;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use aenv_common::lock;
use aenv_store::{MemoryMap, Snapshot, Store};
use aenv_types::{GuestSetup, Name};

use self::index::Index;
use crate::error::{Error, Result};
use crate::record_file::Replication;
use crate::snapshot_record::{Entry, Kind, SnapshotRecord};
use crate::table::{Durability, Table};

/// How many entries keep their memory mapped while no sandbox uses it.
const KEPT_MAPPED: usize = 16;

/// A snapshot that has been opened, and its memory.
type Mapped = (Snapshot, Arc<MemoryMap>);

/// The node's templates and snapshots. A method that changes them must be left to run to its end.
pub struct Snapshots {
    table: Table,
    checkpoints: Table,
    index: Mutex<Index>,
    /// The entries that were started from last, latest first. Closing a ublk device drops its cached pages,
    /// which the next start would have to read again.
    mapped: Mutex<VecDeque<(String, Mapped)>>,
    /// In a cluster: the names that have been compared with the repository since they last changed.
    checked: Mutex<HashMap<String, Arc<tokio::sync::OnceCell<()>>>>,
}

impl Snapshots {
    pub(crate) fn new(table: Table, checkpoints: Table, mut records: Vec<SnapshotRecord>) -> Snapshots {
        let mut index = Index::default();
        records.retain(|record| !(record.kind.is_checkpoint() && table.contains(&record.id)));
        // Ancestors first.
        records.sort_by_key(|record| record.created_at);
        records.into_iter().for_each(|record| index.insert(Arc::new(Entry { record })));
        Snapshots {
            table,
            checkpoints,
            index: Mutex::new(index),
            mapped: Mutex::default(),
            checked: Mutex::default(),
        }
    }

    /// The entry with this exact ID.
    pub fn get(&self, id: &str) -> Option<Arc<Entry>> {
        lock(&self.index).by_id.get(id).cloned()
    }

    /// Every entry, in no order.
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        lock(&self.index).by_id.values().cloned().collect()
    }

    /// The entry that a client means by an ID or a name.
    pub fn resolve(&self, reference: &str) -> Result<Arc<Entry>> {
        let missing = || Error::NoSnapshot(reference.to_owned());
        let name = Name::parse(reference).map_err(|_| missing())?;
        if let Some(entry) = self.get(&name.stem) {
            return Ok(entry);
        }
        match self.newest(&name).ok_or_else(missing)? {
            older if older.record.is_superseded => {
                Err(Error::NameLost { name: reference.to_owned(), older: older.record.id.clone() })
            }
            entry => Ok(entry),
        }
    }

    /// The same, but what this node does not have is looked for in the repository.
    pub async fn find(&self, reference: &str) -> Result<Arc<Entry>> {
        if let Ok(name) = Name::parse(reference) {
            self.consult(&name.stem, self.resolve(reference).is_ok()).await?;
        }
        self.resolve(reference)
    }

    /// The entry with this exact ID, here or in the repository. It must have no name.
    pub(crate) async fn find_by_id(&self, id: &str) -> Result<Option<Arc<Entry>>> {
        if self.get(id).is_none() {
            self.index_all(
                self.table.find(id).await?.filter(|record: &SnapshotRecord| record.name.is_none()),
            );
        }
        Ok(self.get(id))
    }

    /// Like [`Self::matching`], but if nothing here matches, the repository is asked.
    pub async fn find_matching(&self, pattern: &Name) -> Result<Vec<Arc<Entry>>> {
        self.consult(&pattern.stem, !self.matching(pattern).is_empty()).await?;
        Ok(self.matching(pattern))
    }

    /// Fetches the entry with this ID, or those with this name. An entry comes with all its namesakes, or
    /// the name would mean an older one here.
    async fn fetch(&self, id_or_stem: &str) -> Result<()> {
        let by_id: Option<SnapshotRecord> = self.table.find(id_or_stem).await?;
        let stem = by_id.as_ref().map_or(Some(id_or_stem), |record| Some(&record.name.as_ref()?.stem));
        let mut records = match stem {
            Some(stem) => self.table.find_labelled(stem).await?,
            None => Vec::new(),
        };
        records.extend(by_id);
        self.index_all(records);
        Ok(())
    }

    fn index_all(&self, records: impl IntoIterator<Item = SnapshotRecord>) {
        let mut index = lock(&self.index);
        for record in records {
            if !index.by_id.contains_key(&record.id) && self.table.contains(&record.id) {
                index.insert(Arc::new(Entry { record }));
            }
        }
    }

    /// What an entry would survive.
    pub fn durability(&self, id: &str) -> Durability {
        self.table_of(id).durability(id)
    }

    /// Waits until an entry would survive a power cut.
    pub async fn sync(&self, id: &str) -> Result<()> {
        self.table_of(id).sync(id).await
    }

    /// Whether an entry is so new that it may not be on the disk yet.
    pub fn is_unsynced(&self, id: &str) -> bool {
        self.table.is_unsynced(id)
    }

    /// Waits until an entry is in the repository.
    pub async fn wait_stored(&self, id: &str) -> Result<()> {
        self.table_of(id).wait_stored(id).await
    }

    fn table_of(&self, id: &str) -> &Table {
        if self.checkpoints.contains(id) && !self.table.contains(id) {
            &self.checkpoints
        } else {
            &self.table
        }
    }

    pub(crate) fn table(&self) -> &Table {
        &self.table
    }

    fn newest(&self, name: &Name) -> Option<Arc<Entry>> {
        lock(&self.index).by_name.get(&name.to_string()).next_back().cloned()
    }

    /// The entry's name, unless a newer one has taken it over.
    pub fn current_name<'a>(&self, record: &'a SnapshotRecord) -> Option<&'a Name> {
        record.name.as_ref().filter(|name| {
            !record.is_superseded && self.newest(name).is_some_and(|newest| newest.record.id == record.id)
        })
    }

    /// The entry with this ID, or all that were ever given this name.
    pub fn matching(&self, pattern: &Name) -> Vec<Arc<Entry>> {
        let index = lock(&self.index);
        if let Some(entry) = index.by_id.get(&pattern.stem) {
            return vec![entry.clone()];
        }
        let group = index.by_stem.get(&pattern.stem);
        group
            .filter(|entry| entry.record.name.as_ref().is_some_and(|name| pattern.covers(name)))
            .cloned()
            .collect()
    }

    /// The variables that an entry has from its template. Those that a create gave may be secrets.
    pub fn template_env(&self, record: &SnapshotRecord) -> BTreeMap<String, String> {
        let stated = |record: &SnapshotRecord| match (&record.guest.template_env, &record.kind) {
            (Some(env), _) => Some(env.clone()),
            (None, Kind::Snapshot { .. } | Kind::Checkpoint { .. } | Kind::Resized { .. }) => None,
            (None, _) => Some(record.guest.env.clone()),
        };
        let inherited = || record.lineage.ancestors.iter().find_map(|id| stated(&self.get(id)?.record));
        stated(record).or_else(inherited).unwrap_or_default()
    }

    /// How a sandbox of an entry runs commands, with these variables on top.
    pub fn setup_with(&self, record: &SnapshotRecord, env: BTreeMap<String, String>) -> GuestSetup {
        let mut setup = GuestSetup { template_env: Some(self.template_env(record)), ..record.guest.clone() };
        setup.env.extend(env);
        setup
    }

    /// The cached boots of an entry at other sizes, oldest first.
    pub fn resized(&self, origin: &str) -> Vec<Arc<Entry>> {
        lock(&self.index).resized.get(origin).cloned().collect()
    }

    /// The ID and the bytes of each layer of an entry and of its cached boots. Some may come twice.
    pub fn layers_with_sizes(&self, id: &str) -> Vec<(String, u64)> {
        let entries = self.get(id).into_iter().chain(self.resized(id));
        entries.flat_map(|entry| entry.record.lineage.layers().clone()).collect()
    }

    /// An entry's snapshot, with its layers checked.
    pub async fn snapshot(&self, entry: &Entry) -> Result<Snapshot> {
        let id = &entry.record.id;
        match self.table_of(id).snapshot(id).await {
            Err(_) if self.get(id).is_none() => Err(Error::NoSnapshot(id.clone())),
            // It may have been promoted meanwhile.
            Err(_) if entry.record.kind.is_checkpoint() && self.table.contains(id) => {
                self.table.snapshot(id).await
            }
            loaded => loaded,
        }
    }

    /// An entry's snapshot, for a guest to start from. Its memory stays mapped for the next.
    pub async fn snapshot_to_start(&self, entry: &Entry) -> Result<Snapshot> {
        let id = &entry.record.id;
        let known =
            lock(&self.mapped).iter().find(|(other, _)| other == id).map(|(_, mapped)| mapped.clone());
        let (snapshot, map) = match known {
            Some(mapped) => mapped,
            None => {
                let map =
                    |store: &Store, snapshot: Snapshot| Ok((store.memory_map(&snapshot.memory)?, snapshot));
                let (map, snapshot) = self.table.with_layers(self.snapshot(entry).await?, map).await?;
                (snapshot, map)
            }
        };
        let mut mapped = lock(&self.mapped);
        if self.get(id).is_some() {
            mapped.retain(|(other, _)| other != id);
            mapped.push_front((id.clone(), (snapshot.clone(), map)));
            mapped.truncate(KEPT_MAPPED);
        }
        Ok(snapshot)
    }

    /// Adds an entry. If it has a name, call [`Self::supersede_namesakes`] before a client hears of it.
    pub async fn add(&self, mut record: SnapshotRecord, snapshot: Snapshot) -> Result<Arc<Entry>> {
        record.lineage.captured(&snapshot);
        let replication = match (&record.kind, &record.name) {
            // Each node makes these for itself.
            (Kind::Base { .. } | Kind::Pulled | Kind::Resized { .. }, _) => Replication::LocalOnly,
            (Kind::Checkpoint { .. }, _) => Replication::LocalOnly,
            (_, Some(name)) => Replication::Labelled(name.stem.clone()),
            (_, None) => Replication::Stored,
        };
        let table = if record.kind.is_checkpoint() { &self.checkpoints } else { &self.table };
        table.put_as(&record.id, &record, snapshot, replication).await?;
        let entry = Arc::new(Entry { record });
        lock(&self.mapped).retain(|(id, _)| *id != entry.record.id);
        lock(&self.index).insert(entry.clone());
        Ok(entry)
    }

    /// Changes what is known about an entry, on the disk. `is_news` is as for [`Table::edit`].
    async fn edit(
        &self,
        id: &str,
        is_news: bool,
        change: impl FnOnce(&mut SnapshotRecord) + Send + 'static,
    ) -> Result<()> {
        let edited = self.table_of(id).edit(id, is_news, change).await?;
        let mut index = lock(&self.index);
        if let Some(record) = edited.filter(|_| index.by_id.contains_key(id)) {
            index.insert(Arc::new(Entry { record }));
        }
        Ok(())
    }

    fn unindex(&self, id: &str) {
        lock(&self.index).remove(id);
        lock(&self.mapped).retain(|(other, _)| other != id);
    }

    /// Keeps the entry with a sandbox's ID out of sight, or stops doing so.
    pub(crate) fn set_hidden(&self, id: &str, is_hidden: bool) {
        if is_hidden {
            lock(&self.index).hidden.insert(id.to_owned());
            self.unindex(id);
        } else {
            lock(&self.index).hidden.remove(id);
        }
    }
}
