//! The recovery journal: what the next server needs to know to adopt a machine.
//!
//! An entry is written before each capture, so the last one may not have that capture's outcome. That is enough.
//! A VMM forgets changed pages only once it is told that their layer was kept, and by then the journal has the
//! layer. For a disk, the journal names the next upper too, and the VMM counts how many it has sealed. Every layer
//! that the journal names is pinned, so its file stays.

use std::sync::{Arc, Mutex};

use aenv_store::{Layer, LayerId, LayerNote, Stack};
use aenv_vmm_protocol::Shape;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::Error;
use crate::error::Context;
use crate::vmm_files::Log;

pub const VERSION: u32 = 1;

/// One line of a log. Fields are never removed or renamed, and a new one has a default.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub version: u32,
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
    /// Whether a rewind was under way. The rest then tells nothing about the guest, which must not run on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_torn: bool,
    /// What the machine's owner wants to find again.
    pub owner: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
pub struct DiskEntry {
    pub lowers: Vec<LayerNote>,
    pub upper: LayerId,
    /// The upper that takes over if the capture under way seals this one.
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

pub fn notes(layers: &[Layer]) -> Vec<LayerNote> {
    layers.iter().map(Layer::note).collect()
}

pub struct Journal {
    log: Log,
    pub entry: Entry,
    /// The layers of `entry`, and those of any earlier one that may still be the log's last.
    pub memory: Stack,
    pub disks: Vec<Layer>,
    pub superseded: Vec<Layer>,
}

pub type SharedJournal = Arc<Mutex<Journal>>;

impl Journal {
    pub fn share(log: Log, entry: Entry, memory: Stack, disks: Vec<Layer>) -> SharedJournal {
        Arc::new(Mutex::new(Self { log, entry, memory, disks, superseded: Vec::new() }))
    }

    pub fn write(&mut self) -> Result<(), Error> {
        let mut line = Vec::with_capacity(4096);
        line.push(b'\n');
        serde_json::to_writer(&mut line, &self.entry)
            .map_err(Into::into)
            .and_then(|()| self.log.append(&line))
            .context("write the recovery journal of a running guest")?;
        self.superseded.clear();
        Ok(())
    }

    pub fn set_memory(&mut self, stack: Stack) {
        (self.entry.memory, self.entry.inherits) = (notes(&stack), false);
        self.superseded.extend(std::mem::replace(&mut self.memory, stack));
    }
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
