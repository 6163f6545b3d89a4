//! The templates and snapshots in memory: by ID, by name, by origin and by parent. No change looks at all of them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use aenv_types::Time;

use super::retention::Retention;
use crate::lineage::{ANCESTORS_KEPT, Lineage};
use crate::snapshot_record::{Entry, Kind, SnapshotRecord};

/// Entries under each key, oldest first.
#[derive(Default)]
pub struct Groups(HashMap<String, BTreeMap<(Time, String), Arc<Entry>>>);

impl Groups {
    pub fn get(&self, key: &str) -> impl DoubleEndedIterator<Item = &Arc<Entry>> + use<'_> {
        self.0.get(key).into_iter().flat_map(BTreeMap::values)
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    fn insert(&mut self, key: String, entry: &Arc<Entry>) {
        self.0
            .entry(key)
            .or_default()
            .insert((entry.record.created_at, entry.record.id.clone()), entry.clone());
    }

    fn remove(&mut self, key: &str, record: &SnapshotRecord) {
        let Some(group) = self.0.get_mut(key) else { return };
        group.remove(&(record.created_at, record.id.clone()));
        if group.is_empty() {
            self.0.remove(key);
        }
    }
}

#[derive(Default)]
pub struct Index {
    pub by_id: HashMap<String, Arc<Entry>>,
    /// By the name without its tag.
    pub by_stem: Groups,
    /// By the name with its tag.
    pub by_name: Groups,
    /// By their origin's ID.
    pub resized: Groups,
    /// Entries whose lists of ancestors do not reach the root, each under one ancestor that exists. Such an entry
    /// can leave the tree only when that one is removed.
    pub by_ancestor: Groups,
    ancestor_of: HashMap<String, String>,
    /// The IDs of living sandboxes. An entry with one of them is shown only once its sandbox is lost.
    pub hidden: HashSet<String>,
    pub retention: Retention,
}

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

    /// Those of its ancestors that exist, nearest first. A cached size does not count, since it can go at any time.
    pub fn lasting_ancestors<'a>(&'a self, lineage: &'a Lineage) -> impl Iterator<Item = &'a Arc<Entry>> {
        let existing = lineage.ancestors.iter().filter_map(|id| self.by_id.get(id));
        existing.filter(|entry| !matches!(entry.record.kind, Kind::Resized { .. }))
    }

    /// Whether a lineage would have no ancestor left without `doomed`. A short one reaches up to the root.
    pub fn depends_on(&self, lineage: &Lineage, doomed: &str) -> bool {
        lineage.ancestors.len() == ANCESTORS_KEPT
            && lineage.ancestors.iter().any(|id| id == doomed)
            && self.lasting_ancestors(lineage).all(|entry| entry.record.id == doomed)
    }

    fn link(&mut self, entry: &Arc<Entry>) {
        let lineage = &entry.record.lineage;
        let nearest = self.lasting_ancestors(lineage).next().map(|ancestor| ancestor.record.id.clone());
        if let Some(ancestor) = nearest.filter(|_| lineage.ancestors.len() == ANCESTORS_KEPT) {
            self.by_ancestor.insert(ancestor.clone(), entry);
            self.ancestor_of.insert(entry.record.id.clone(), ancestor);
        }
    }

    fn unlink(&mut self, record: &SnapshotRecord) {
        if let Some(ancestor) = self.ancestor_of.remove(&record.id) {
            self.by_ancestor.remove(&ancestor, record);
        }
    }

    /// Adds an entry, in place of any other with its ID.
    pub fn insert(&mut self, entry: Arc<Entry>) {
        if self.hidden.contains(&entry.record.id) {
            return;
        }
        self.take(&entry.record.id);
        for (groups, key) in self.groups_of(&entry.record) {
            groups.insert(key, &entry);
        }
        self.link(&entry);
        self.retention.add(&entry, &self.by_id);
        self.by_id.insert(entry.record.id.clone(), entry);
    }

    fn take(&mut self, id: &str) {
        let Some(entry) = self.by_id.remove(id) else { return };
        self.unlink(&entry.record);
        self.retention.remove(&entry.record);
        for (groups, key) in self.groups_of(&entry.record) {
            groups.remove(&key, &entry.record);
        }
    }

    /// One that has been promoted meanwhile stays.
    pub fn remove_checkpoint(&mut self, id: &str) {
        if self.by_id.get(id).is_some_and(|entry| entry.record.kind.is_checkpoint()) {
            self.remove(id);
        }
    }

    pub fn remove(&mut self, id: &str) {
        self.take(id);
        for descendant in Vec::from_iter(self.by_ancestor.get(id).cloned()) {
            self.unlink(&descendant.record);
            self.link(&descendant);
        }
    }
}
