//! Keeping a name from going back to an older entry.
//!
//! Those that had it before are marked, on the disk, before a client hears that it has moved or gone. So
//! whatever becomes of the newest, the name means that one or none.

use std::sync::Arc;

use aenv_common::lock;
use aenv_types::Name;

use super::Snapshots;
use crate::error::{Error, Result};
use crate::snapshot_record::{BASE, Entry, SnapshotRecord};

impl Snapshots {
    /// Refuses a name that would hide `base`, or an entry's ID.
    pub fn check_name(&self, name: &Name) -> Result<()> {
        let is_reserved = name.stem == BASE || self.get(&name.stem).is_some();
        if is_reserved { Err(Error::NameReserved(name.stem.clone())) } else { Ok(()) }
    }

    /// Marks the entries that had the names of these before them, and gives those.
    pub async fn supersede_namesakes(&self, entries: &[Arc<Entry>]) -> Result<Vec<Arc<Entry>>> {
        let mut older = Vec::new();
        for record in entries.iter().map(|entry| &entry.record).filter(|record| !record.is_superseded) {
            let Some(name) = &record.name else { continue };
            let index = lock(&self.index);
            let before =
                index.by_name.get(&name.to_string()).take_while(|other| other.record.id != record.id);
            let is_older =
                |other: &SnapshotRecord| !other.is_superseded && other.created_at <= record.created_at;
            older.extend(before.filter(|other| is_older(&other.record)).cloned());
        }
        older.retain(|other| !entries.iter().any(|entry| entry.record.id == other.record.id));
        for entry in &older {
            self.edit(&entry.record.id, true, |record| record.is_superseded = true).await?;
        }
        Ok(older)
    }

    /// Sees that no other entry gets the names of these, which are about to lose them.
    pub async fn retire_names(&self, entries: &[Arc<Entry>]) -> Result<()> {
        for name in entries.iter().filter_map(|entry| entry.record.name.as_ref()) {
            // Another node may have an older one.
            self.consult(&name.stem, true).await?;
        }
        self.publish(&self.supersede_namesakes(entries).await?).await;
        Ok(())
    }

    /// Takes these entries' names away. They stay under their IDs.
    pub async fn unname(&self, entries: &[Arc<Entry>]) -> Result<()> {
        self.retire_names(entries).await?;
        for entry in entries {
            self.edit(&entry.record.id, true, |record| record.name = None).await?;
        }
        self.publish(entries).await;
        Ok(())
    }
}
