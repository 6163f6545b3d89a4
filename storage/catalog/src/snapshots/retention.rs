//! Which checkpoints are kept: each sandbox's latest ones, and those that something descends from.
//!
//! That is a sandbox, a snapshot, or a checkpoint of another sandbox. A sandbox's own later checkpoints do not count,
//! or none would ever go. Only the checkpoints of a sandbox for which something has changed are looked at again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use crate::snapshot_record::{Entry, Kind, SnapshotRecord};

type Entries = HashMap<String, Arc<Entry>>;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Descendant {
    Sandbox(String),
    Entry(String),
}

#[derive(Default)]
pub struct Retention {
    /// By sandbox and step, the promoted ones too.
    steps: HashMap<String, BTreeMap<u64, Arc<Entry>>>,
    /// How many each living sandbox keeps.
    keep: HashMap<String, usize>,
    parents: HashMap<Descendant, Vec<Arc<Entry>>>,
    /// For each checkpoint, how often it is among `parents`.
    descendants: HashMap<String, usize>,
    /// The sandboxes that may have a surplus.
    changed: HashSet<String>,
    /// False until every living sandbox has said what it keeps.
    pub is_pruning: bool,
}

fn step_of(record: &SnapshotRecord) -> Option<(&String, u64)> {
    record.kind.sandbox_id().zip(record.step.as_ref().map(|step| step.number))
}

fn checkpoint<'a>(entries: &'a Entries, id: &str) -> Option<&'a Arc<Entry>> {
    entries.get(id).filter(|entry| entry.record.kind.is_checkpoint())
}

impl Retention {
    /// Oldest first.
    pub fn steps(&self, sandbox_id: &str) -> impl DoubleEndedIterator<Item = &Arc<Entry>> + use<'_> {
        self.steps.get(sandbox_id).into_iter().flat_map(BTreeMap::values)
    }

    pub fn add(&mut self, entry: &Arc<Entry>, entries: &Entries) {
        let SnapshotRecord { id, kind, lineage, .. } = &entry.record;
        if let Some((sandbox_id, step)) = step_of(&entry.record) {
            self.steps.entry(sandbox_id.clone()).or_default().insert(step, entry.clone());
            self.changed.insert(sandbox_id.clone());
        }
        let parent = lineage.checkpoint.as_ref().and_then(|id| checkpoint(entries, id));
        let counts =
            |parent: &&Arc<Entry>| parent.record.kind != *kind && !matches!(kind, Kind::Resized { .. });
        self.set_parents(Descendant::Entry(id.clone()), parent.filter(counts).into_iter().cloned().collect());
    }

    pub fn remove(&mut self, record: &SnapshotRecord) {
        if let Some((sandbox_id, step)) = step_of(record)
            && let Some(steps) = self.steps.get_mut(sandbox_id)
        {
            steps.remove(&step);
            if steps.is_empty() {
                self.steps.remove(sandbox_id);
            }
        }
        self.set_parents(Descendant::Entry(record.id.clone()), Vec::new());
    }

    /// `keep` is absent once the sandbox has ended.
    pub fn set_sandbox(&mut self, id: &str, keep: Option<usize>, parents: &[&str], entries: &Entries) {
        let former = match keep {
            Some(keep) => self.keep.insert(id.to_owned(), keep),
            None => self.keep.remove(id),
        };
        if former != keep && self.steps.contains_key(id) {
            self.changed.insert(id.to_owned());
        }
        let parents = parents.iter().filter_map(|id| checkpoint(entries, id)).cloned().collect();
        self.set_parents(Descendant::Sandbox(id.to_owned()), parents);
    }

    fn set_parents(&mut self, descendant: Descendant, parents: Vec<Arc<Entry>>) {
        for parent in &parents {
            *self.descendants.entry(parent.record.id.clone()).or_default() += 1;
        }
        let former = if parents.is_empty() {
            self.parents.remove(&descendant)
        } else {
            self.parents.insert(descendant, parents)
        };
        for Entry { record } in former.iter().flatten().map(Arc::as_ref) {
            match self.descendants.get_mut(&record.id) {
                Some(count @ 2..) => *count -= 1,
                _ => {
                    self.descendants.remove(&record.id);
                    self.changed.extend(record.kind.sandbox_id().cloned());
                }
            }
        }
    }

    /// The checkpoints that have stopped being kept since the last call.
    pub fn take_surplus(&mut self) -> Vec<Arc<Entry>> {
        let changed = if self.is_pruning { std::mem::take(&mut self.changed) } else { HashSet::new() };
        let beyond_keep = changed.iter().flat_map(|id| {
            let light = self.steps(id).rev().filter(|entry| entry.record.kind.is_checkpoint());
            light.skip(self.keep.get(id).copied().unwrap_or(0))
        });
        beyond_keep.filter(|entry| !self.descendants.contains_key(&entry.record.id)).cloned().collect()
    }
}
