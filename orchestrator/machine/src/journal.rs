//! What the next server needs to know of a machine, kept up to date while this one lives.
//!
//! The journal are written ahead of each capture, and may lag behind its outcome. That is enough: for
//! memory, a VMM forgets changed pages only when told that their layer was kept, and by then the layer
//! is on the journal; for a disk, the journal name the upper that may have taken over, and the VMM counts
//! how often one did. Every layer that the journal name is held, so that its file stays.

use std::sync::{Arc, Mutex};

use aenv_common::lock;
use aenv_store::{Layer, LayerId, LayerNote, Stack, Store};
use aenv_vmm_protocol::Shape;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::error::Context;
use crate::fork_point::MemoryCopy;
use crate::machine::{OpenUpper, Unsettled};
use crate::vmm_files::Log;
use crate::{Error, Machine, blocking};

const VERSION: u32 = 1;

/// One line of a log. Fields are never removed or renamed, and a new one has a default.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    version: u32,
    pub shape: Shape,
    pub ram_address: u64,
    /// The memory stack that the VMM mapped when it started.
    pub mapped: Vec<LayerNote>,
    pub memory: Vec<LayerNote>,
    /// Whether `memory` lacks the layer that was still being written when the machine was forked.
    pub inherits: bool,
    pub disks: Vec<DiskEntry>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modules: Option<LayerNote>,
    /// What the machine's owner wants to find again.
    pub owner: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
pub struct DiskEntry {
    pub lowers: Vec<LayerNote>,
    pub upper: LayerId,
    /// The upper that a capture under way offers.
    pub next: Option<LayerId>,
    /// How many uppers the VMM had sealed before `upper`.
    pub seals: u64,
}

impl Entry {
    /// The last whole entry of a log. The error is the version of a newer release.
    pub fn last(log: &[u8]) -> Result<Option<Self>, u32> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        for line in log.rsplit(|byte| *byte == b'\n') {
            match serde_json::from_slice(line) {
                Ok(Versioned { version }) if version > VERSION => return Err(version),
                Ok(_) => return Ok(serde_json::from_slice(line).ok()),
                Err(_) => {}
            }
        }
        Ok(None)
    }
}

fn notes(layers: &[Layer]) -> Vec<LayerNote> {
    layers.iter().map(Layer::note).collect()
}

pub struct Journal {
    log: Log,
    entry: Entry,
    /// The layers of `entry`, and those of any earlier one that may still be the log's last.
    memory: Stack,
    disks: Vec<Layer>,
    superseded: Vec<Layer>,
}

pub type SharedJournal = Arc<Mutex<Journal>>;

impl Journal {
    pub fn share(log: Log, entry: Entry, memory: Stack, disks: Vec<Layer>) -> SharedJournal {
        Arc::new(Mutex::new(Self { log, entry, memory, disks, superseded: Vec::new() }))
    }

    fn write(&mut self) -> Result<(), Error> {
        let mut line = Vec::with_capacity(4096);
        line.push(b'\n');
        serde_json::to_writer(&mut line, &self.entry)
            .map_err(Into::into)
            .and_then(|()| self.log.append(&line))
            .context("keep the journal of a running guest")?;
        self.superseded.clear();
        Ok(())
    }

    fn set_memory(&mut self, stack: Stack) {
        (self.entry.memory, self.entry.inherits) = (notes(&stack), false);
        self.superseded.extend(std::mem::replace(&mut self.memory, stack));
    }
}

impl Machine {
    /// Leaves the machine to the next server, should this one die, with `owner` for that to find. Call it
    /// before the first capture, and whenever `owner` changes. It does nothing unless the host is lasting.
    pub fn make_adoptable(&mut self, owner: &impl Serialize) -> Result<(), Error> {
        let owner = serde_json::value::to_raw_value(owner).context("keep the journal of a running guest")?;
        if let Some(journal) = &self.journal {
            let mut journal = lock(journal);
            let old = std::mem::replace(&mut journal.entry.owner, owner);
            return journal.write().inspect_err(|_| journal.entry.owner = old);
        }
        let Some(log) = self.vmm.log.take() else { return Ok(()) };
        let (memory, (disks, lowers)) = (self.memory.sealed().to_vec(), self.disk_entries(&[]));
        let entry = Entry {
            version: VERSION,
            shape: self.vmm.shape,
            ram_address: self.vmm.ram_address,
            mapped: notes(&memory),
            memory: notes(&memory),
            inherits: self.unsettled.is_some(),
            disks,
            modules: self.modules.as_ref().map(Layer::note),
            owner,
        };
        let journal = self.journal.insert(Journal::share(log, entry, memory, lowers));
        if let Some(Unsettled::Inherited(copy)) = &self.unsettled {
            tokio::spawn(journal_inherited(
                Arc::downgrade(journal),
                copy.clone(),
                self.store.clone(),
                self.vmm.shape,
            ));
        }
        lock(journal).write()
    }

    fn disk_entries(&self, next: &[OpenUpper]) -> (Vec<DiskEntry>, Vec<Layer>) {
        let entries = self.disks.iter().enumerate().map(|(drive, disk)| DiskEntry {
            lowers: notes(disk.lowers.sealed()),
            upper: disk.upper.layer.id(),
            next: next.get(drive).map(|upper| upper.layer.id()),
            seals: disk.seals,
        });
        (entries.collect(), self.disks.iter().flat_map(|disk| disk.lowers.sealed()).cloned().collect())
    }

    /// Writes the journal around a capture. No layer of the disks may be loose, nor `with_memory` of that.
    pub(crate) fn write_journal(&self, next: &[OpenUpper], with_memory: bool) -> Result<(), Error> {
        let Some(journal) = &self.journal else { return Ok(()) };
        let (journal, (disks, lowers)) = (&mut *lock(journal), self.disk_entries(next));
        journal.entry.disks = disks;
        journal.superseded.extend(std::mem::replace(&mut journal.disks, lowers));
        if with_memory {
            journal.set_memory(self.memory.sealed().to_vec());
        }
        journal.write()
    }
}

/// Puts the layer that a child started on before it was whole on its journal, once it is in the store.
async fn journal_inherited(
    journal: std::sync::Weak<Mutex<Journal>>,
    copy: MemoryCopy,
    store: Store,
    shape: Shape,
) -> Result<(), Error> {
    let addition = copy.finished().await?;
    blocking(move || {
        let layers = addition.layers(&store, shape.memory_bytes)?;
        let Some(journal) = journal.upgrade() else { return Ok(()) };
        let mut journal = lock(&journal);
        if journal.entry.inherits {
            let stack = [journal.memory.clone(), layers].concat();
            journal.set_memory(stack);
            journal.write()?;
        }
        Ok(())
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../fixtures/v1.books");

    #[test]
    fn the_last_whole_entry_of_version_1_counts() {
        let entry = Entry::last(VERSION_1.as_bytes()).unwrap().unwrap();
        assert_eq!((entry.owner.get(), entry.shape.drives, entry.disks[0].seals), ("\"second\"", 1, 3));
        assert!(entry.inherits && entry.disks[0].next.is_some() && entry.memory.len() == 1);
        assert!(Entry::last(b"").unwrap().is_none());
        assert_eq!(Entry::last(format!("{VERSION_1}\n{{\"version\":2}}").as_bytes()).err(), Some(2));
    }
}
