//! Keeping a machine's recovery journal up to date, so that the next server can adopt it.

use crate::error::Context;
use crate::fork_point::MemoryCopy;
use crate::journal::{DiskEntry, Entry, Journal, VERSION, notes};
use crate::machine::Unsettled;
use crate::{Error, Machine, blocking};
use aenv_common::lock;
use aenv_store::{Layer, PendingLayer, Store};
use aenv_vmm_protocol::Shape;
use serde::Serialize;
use serde_json::value::RawValue;
use std::sync::{Arc, Mutex};

fn encode(owner: &impl Serialize) -> Result<Box<RawValue>, Error> {
    serde_json::value::to_raw_value(owner).context("write the recovery journal of a running guest")
}

impl Machine {
    /// Leaves the machine to the next server, should this one die, with `owner` for that to find. Call it
    /// before the first capture, and whenever `owner` changes. It does nothing unless the host is lasting.
    pub fn make_adoptable(&mut self, owner: &impl Serialize) -> Result<(), Error> {
        let owner = encode(owner)?;
        if let Some(journal) = &self.journal {
            let mut journal = lock(journal);
            if std::mem::take(&mut journal.entry.is_torn) {
                journal.entry.owner = owner;
                drop(journal);
                return self.write_journal(&[], true);
            }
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
            is_torn: false,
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

    pub(crate) fn journal_as_torn(&self, owner: &impl Serialize) -> Result<(), Error> {
        let Some(journal) = &self.journal else { return Ok(()) };
        let journal = &mut *lock(journal);
        (journal.entry.is_torn, journal.entry.inherits, journal.entry.owner) = (true, false, encode(owner)?);
        journal.write()
    }

    fn disk_entries(&self, next: &[PendingLayer]) -> (Vec<DiskEntry>, Vec<Layer>) {
        let entries = self.disks.iter().enumerate().map(|(drive, disk)| DiskEntry {
            lowers: notes(disk.lowers.sealed()),
            upper: disk.upper.id(),
            next: next.get(drive).map(PendingLayer::id),
            seals: disk.seals,
        });
        (entries.collect(), self.disks.iter().flat_map(|disk| disk.lowers.sealed()).cloned().collect())
    }

    /// Writes the journal around a capture. The store must have the disks' layers, and `with_memory` the memory's.
    pub(crate) fn write_journal(&self, next: &[PendingLayer], with_memory: bool) -> Result<(), Error> {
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

/// Adds to a child's journal the unfinished layer that it started on, once the store has that.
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
