//! The node's templates and snapshots, by ID and by name.
//!
//! An entry's state never changes. A name means the newest entry that was given it, so taking a name over is
//! one atomic write, and it never goes back to an older one. Look-ups are served from memory; layers are opened at an entry's first use.
//! The repository is asked only for what is not here, or what another node has changed.

mod names;
mod sharing;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::path::Path;
use std::sync::{Arc, Mutex};

use aenv_cluster::Member;
use aenv_common::lock;
use aenv_store::{MemoryMap, Snapshot, Store};
use serde::{Deserialize, Serialize};

use crate::archive::{Archive, Durability, Filing, SNAPSHOTS};
use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::hooks::ExtensionParams;
use crate::lifecycle::Kept;
use crate::lineage::Lineage;
use crate::name::Name;
use crate::record::{GuestSetup, Record, Size, Time, now};
use crate::startup::Startup;

/// How many entries keep their memory mapped while no sandbox uses it.
const KEPT_MAPPED: usize = 16;

/// How an entry came to be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// The node booted its base disk.
    Base {
        /// Identifies the files and the size that it was made from.
        inputs: String,
    },
    /// A client captured a sandbox.
    Snapshot {
        /// Which.
        sandbox_id: String,
    },
    /// A build made it. Its ID and each of its tags is an entry of its own.
    Template {
        /// The build's UUID.
        build_id: String,
        /// When the build was asked for.
        started_at: Time,
        /// What runs in it.
        startup: Startup,
        /// The configuration that an image from the same build would have. Older templates lack it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        config: Option<Box<aenv_image::RunConfig>>,
    },
    /// An image's layers or a build's step, as a disk. Its ID is a hash of what went into it.
    Cached,
    /// The same, but made only for images that creates named. It stays on this node, and may be evicted.
    Pulled,
    /// The node booted another entry's disks at another size, or a pulled image at any. This is a cache.
    Resized {
        /// That entry's ID.
        origin: String,
    },
}

impl Kind {
    /// Whether it is a disk that the builder keeps for itself, and that no list shows.
    pub fn is_cached_disk(&self) -> bool {
        matches!(self, Kind::Cached | Kind::Pulled)
    }
}

/// What is stored about an entry. Fields are never removed or renamed, and a new one has a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotRecord {
    /// Its ID.
    pub id: String,
    /// How it came to be.
    pub kind: Kind,
    /// The name that it was given, which a newer entry may have taken over.
    pub name: Option<Name>,
    /// Whether one has.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_superseded: bool,
    /// When it was captured.
    pub created_at: Time,
    /// Its guest's processors and memory.
    pub size: Size,
    /// The size of its root disk.
    pub disk_bytes: u64,
    /// What it holds.
    pub kept: Kept,
    /// How its sandboxes run commands, unless they say otherwise.
    pub guest: GuestSetup,
    /// What the operator's extension is told about its sandboxes, unless they say otherwise.
    pub extension_params: ExtensionParams,
    /// What its sandboxes may reach, unless they say otherwise.
    #[serde(default)]
    pub egress: Egress,
    /// Whether a token guards their ports, unless they say otherwise.
    #[serde(default)]
    pub is_private: bool,
    /// Of a cached size: whether its guest booted without a network.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) booted_offline: bool,
    pub(crate) lineage: Lineage,
}

impl SnapshotRecord {
    /// One without a name, a policy or a parent.
    pub(crate) fn new(
        id: String,
        kind: Kind,
        kept: Kept,
        size: Size,
        disk_bytes: u64,
        guest: GuestSetup,
    ) -> Self {
        let (name, is_superseded, extension_params, egress, is_private, booted_offline, lineage) =
            Default::default();
        let created_at = now();
        Self {
            id,
            kind,
            name,
            is_superseded,
            created_at,
            size,
            disk_bytes,
            kept,
            guest,
            extension_params,
            egress,
            is_private,
            booted_offline,
            lineage,
        }
    }

    /// That of a capture of `sandbox`.
    pub(crate) fn of(id: String, sandbox: &Record, snapshot: &Snapshot) -> Self {
        let kind = Kind::Snapshot { sandbox_id: sandbox.id.clone() };
        let kept = if snapshot.machine_state.is_empty() { Kept::Disks } else { Kept::Everything };
        Self {
            extension_params: sandbox.extension_params.clone(),
            egress: sandbox.egress.clone(),
            is_private: sandbox.ingress.traffic_token.is_some(),
            lineage: sandbox.lineage.among_snapshots(),
            ..Self::new(id, kind, kept, sandbox.size, sandbox.disk_bytes, sandbox.guest.clone())
        }
    }

    /// What clients know it by: a built template's name, and any other entry's ID.
    pub fn template_id(&self) -> &str {
        match (&self.kind, &self.name) {
            (Kind::Template { .. }, Some(name)) => &name.stem,
            _ => &self.id,
        }
    }
}

/// A template or a snapshot.
pub struct Entry {
    /// What is known about it.
    pub record: SnapshotRecord,
}

type Groups = HashMap<String, Vec<Arc<Entry>>>;

#[derive(Default)]
struct Index {
    by_id: HashMap<String, Arc<Entry>>,
    /// By the name without its tag; oldest first.
    by_stem: Groups,
    /// By the name with its tag; oldest first.
    by_name: Groups,
    /// By their origin's ID; oldest first.
    resized: Groups,
    /// The entries that were started from last, latest first. Closing a ublk device drops its cached
    /// pages, which the next start would have to read again.
    mapped: VecDeque<(String, Ready)>,
    /// The IDs of living sandboxes. An entry with one of them is offered only once its sandbox is lost.
    hidden: HashSet<String>,
}

/// A snapshot that has been opened, and its memory.
type Ready = (Snapshot, Arc<MemoryMap>);

impl Index {
    fn groups_of(&mut self, record: &SnapshotRecord) -> Vec<(&mut Groups, String)> {
        match (&record.kind, &record.name) {
            (Kind::Resized { origin }, _) => vec![(&mut self.resized, origin.clone())],
            (_, Some(name)) => {
                vec![(&mut self.by_stem, name.stem.clone()), (&mut self.by_name, name.to_string())]
            }
            _ => Vec::new(),
        }
    }

    fn insert(&mut self, entry: Arc<Entry>) {
        self.remove(&entry.record);
        if self.hidden.contains(&entry.record.id) {
            return;
        }
        for (groups, key) in self.groups_of(&entry.record) {
            let group = groups.entry(key).or_default();
            let place = group.partition_point(|other| other.record.created_at <= entry.record.created_at);
            group.insert(place, entry.clone());
        }
        self.by_id.insert(entry.record.id.clone(), entry);
    }

    fn remove(&mut self, record: &SnapshotRecord) {
        let Some(entry) = self.by_id.remove(&record.id) else { return };
        self.mapped.retain(|(id, _)| *id != record.id);
        for (groups, key) in self.groups_of(&entry.record) {
            let Some(group) = groups.get_mut(&key) else { continue };
            if let Some(place) = group.iter().position(|other| Arc::ptr_eq(other, &entry)) {
                group.remove(place);
            }
            if group.is_empty() {
                groups.remove(&key);
            }
        }
    }
}

/// The node's templates and snapshots.
pub struct Catalog {
    archive: Archive,
    store: Store,
    index: Mutex<Index>,
    /// In a cluster: the names that have been compared with the repository since they last changed.
    checked: Mutex<HashMap<String, Arc<tokio::sync::OnceCell<()>>>>,
}

impl Catalog {
    /// Reads the records in a data directory. Blocks.
    pub fn open(data_dir: &Path, store: Store, member: Option<Arc<Member>>) -> Result<Catalog> {
        let (archive, mut records) = Archive::open(data_dir, SNAPSHOTS, store.clone(), member)?;
        let mut index = Index::default();
        // Each then goes to the end of its groups.
        records.sort_by_key(|record: &SnapshotRecord| record.created_at);
        for record in records {
            index.insert(Arc::new(Entry { record }));
        }
        Ok(Catalog { archive, store, index: Mutex::new(index), checked: Mutex::default() })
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
                self.archive.find(id).await?.filter(|record: &SnapshotRecord| record.name.is_none()),
            );
        }
        Ok(self.get(id))
    }

    /// Like [`Self::matching`], but if nothing here matches, the repository is asked.
    pub async fn find_matching(&self, pattern: &Name) -> Result<Vec<Arc<Entry>>> {
        self.consult(&pattern.stem, !self.matching(pattern).is_empty()).await?;
        Ok(self.matching(pattern))
    }

    /// Takes up the entry with this ID, or those with this name. An entry comes with all its namesakes, or
    /// the name would mean an older one here.
    async fn take_up(&self, id_or_stem: &str) -> Result<()> {
        let by_id: Option<SnapshotRecord> = self.archive.find(id_or_stem).await?;
        let stem = by_id.as_ref().map_or(Some(id_or_stem), |record| Some(&record.name.as_ref()?.stem));
        let mut records = match stem {
            Some(stem) => self.archive.find_labelled(stem).await?,
            None => Vec::new(),
        };
        records.extend(by_id);
        self.index_all(records);
        Ok(())
    }

    fn index_all(&self, records: impl IntoIterator<Item = SnapshotRecord>) {
        let mut index = lock(&self.index);
        for record in records {
            if !index.by_id.contains_key(&record.id) && self.archive.contains(&record.id) {
                index.insert(Arc::new(Entry { record }));
            }
        }
    }

    /// What an entry would survive.
    pub fn durability(&self, id: &str) -> Durability {
        self.archive.durability(id)
    }

    /// Waits until an entry would survive a power cut.
    pub async fn sync(&self, id: &str) -> Result<()> {
        self.archive.sync(id).await
    }

    /// Waits until an entry is in the repository.
    pub async fn wait_stored(&self, id: &str) -> Result<()> {
        self.archive.wait_stored(id).await
    }

    pub(crate) fn archive(&self) -> &Archive {
        &self.archive
    }

    fn newest(&self, name: &Name) -> Option<Arc<Entry>> {
        lock(&self.index).by_name.get(&name.to_string())?.last().cloned()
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
        let group = index.by_stem.get(&pattern.stem).into_iter().flatten();
        group
            .filter(|entry| entry.record.name.as_ref().is_some_and(|name| pattern.covers(name)))
            .cloned()
            .collect()
    }

    /// The variables that an entry has from its template. Those that a create gave may be secrets.
    pub fn template_env(&self, record: &SnapshotRecord) -> BTreeMap<String, String> {
        let stated = |record: &SnapshotRecord| match (&record.guest.template_env, &record.kind) {
            (Some(env), _) => Some(env.clone()),
            (None, Kind::Snapshot { .. } | Kind::Resized { .. }) => None,
            (None, _) => Some(record.guest.env.clone()),
        };
        let inherited = || record.lineage.ancestors.iter().find_map(|id| stated(&self.get(id)?.record));
        stated(record).or_else(inherited).unwrap_or_default()
    }

    /// How a sandbox of an entry runs commands, with these variables on top.
    pub(crate) fn setup_with(&self, record: &SnapshotRecord, env: BTreeMap<String, String>) -> GuestSetup {
        let mut setup = GuestSetup { template_env: Some(self.template_env(record)), ..record.guest.clone() };
        setup.env.extend(env);
        setup
    }

    /// The cached boots of an entry at other sizes, oldest first.
    pub(crate) fn resized(&self, origin: &str) -> Vec<Arc<Entry>> {
        lock(&self.index).resized.get(origin).cloned().unwrap_or_default()
    }

    /// The ID and the bytes of each layer of an entry and of its cached boots. Some may come twice.
    pub fn layers_with_sizes(&self, id: &str) -> Vec<(String, u64)> {
        let entries = self.get(id).into_iter().chain(self.resized(id));
        entries.flat_map(|entry| entry.record.lineage.layers().clone()).collect()
    }

    pub(crate) async fn snapshot(&self, entry: &Entry) -> Result<Snapshot> {
        let id = &entry.record.id;
        match self.archive.snapshot(id).await {
            Err(_) if self.get(id).is_none() => Err(Error::NoSnapshot(id.clone())),
            loaded => loaded,
        }
    }

    /// An entry's snapshot, for a guest to start from. Its memory stays mapped for the next.
    pub(crate) async fn snapshot_to_start(&self, entry: &Entry) -> Result<Snapshot> {
        let id = &entry.record.id;
        let known =
            lock(&self.index).mapped.iter().find(|(other, _)| other == id).map(|(_, ready)| ready.clone());
        let (snapshot, map) = match known {
            Some(ready) => ready,
            None => {
                let (store, snapshot) = (self.store.clone(), self.snapshot(entry).await?);
                crate::blocking(move || store.memory_map(&snapshot.memory).map(|map| (snapshot, map))).await?
            }
        };
        let mut index = lock(&self.index);
        if index.by_id.contains_key(id) {
            index.mapped.retain(|(other, _)| other != id);
            index.mapped.push_front((id.clone(), (snapshot.clone(), map)));
            index.mapped.truncate(KEPT_MAPPED);
        }
        Ok(snapshot)
    }

    /// Must run to its end.
    pub(crate) async fn add(&self, mut record: SnapshotRecord, snapshot: Snapshot) -> Result<Arc<Entry>> {
        record.lineage.captured(&snapshot);
        let filing = match (&record.kind, &record.name) {
            // Each node makes these for itself.
            (Kind::Base { .. } | Kind::Pulled | Kind::Resized { .. }, _) => Filing::LocalOnly,
            (_, Some(name)) => Filing::Labelled(name.stem.clone()),
            (_, None) => Filing::Stored,
        };
        self.archive.add_as(&record.id, record.clone(), snapshot, filing).await?;
        let entry = Arc::new(Entry { record });
        lock(&self.index).insert(entry.clone());
        Ok(entry)
    }

    /// Changes what is known about an entry, on the disk. `is_news` is as for [`Archive::edit`]. Must run to its end.
    pub(crate) async fn edit(
        &self,
        id: &str,
        is_news: bool,
        change: impl FnOnce(&mut SnapshotRecord) + Send + 'static,
    ) -> Result<()> {
        let edited = self.archive.edit(id, is_news, change).await?;
        let mut index = lock(&self.index);
        if let Some(record) = edited.filter(|_| index.by_id.contains_key(id)) {
            index.insert(Arc::new(Entry { record }));
        }
        Ok(())
    }

    /// Keeps the entry with a sandbox's ID out of sight, or stops doing so.
    pub(crate) fn set_hidden(&self, id: &str, is_hidden: bool) {
        let mut index = lock(&self.index);
        if !is_hidden {
            index.hidden.remove(id);
            return;
        }
        index.hidden.insert(id.to_owned());
        index.by_id.get(id).cloned().inspect(|entry| index.remove(&entry.record));
    }

    /// Removes an entry and its cached sizes; descendants keep the layers they use. Must run to its end.
    pub(crate) async fn remove(&self, entry: Arc<Entry>) -> Result<()> {
        let mut doomed = vec![entry];
        while let Some(entry) = doomed.pop() {
            lock(&self.index).remove(&entry.record);
            if let Err(error) = self.archive.remove(&entry.record.id).await {
                lock(&self.index).insert(entry);
                return Err(error);
            }
            // A look-up may have found the record meanwhile.
            if !self.archive.contains(&entry.record.id) {
                lock(&self.index).remove(&entry.record);
            }
            doomed.extend(self.resized(&entry.record.id));
        }
        Ok(())
    }
}
