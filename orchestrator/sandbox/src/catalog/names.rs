//! Keeping a name from going back to an older entry.
//!
//! Those that had it before are marked, on the disk, before a client hears that it has moved or gone. So
//! whatever becomes of the newest, the name means that one or none.

use std::sync::Arc;

use aenv_common::lock;

use super::{Catalog, Entry};
use crate::error::Result;

impl Catalog {
    /// Marks the entries that had the names of these before them, and gives those. Must run to its end.
    pub(crate) async fn supersede_namesakes(&self, entries: &[Arc<Entry>]) -> Result<Vec<Arc<Entry>>> {
        let mut older = Vec::new();
        for record in entries.iter().map(|entry| &entry.record).filter(|record| !record.is_superseded) {
            let Some(name) = &record.name else { continue };
            let index = lock(&self.index);
            let namesakes = index.by_name.get(&name.to_string()).into_iter().flatten();
            let before = namesakes.take_while(|other| other.record.id != record.id);
            older.extend(
                before
                    .filter(|other| {
                        !other.record.is_superseded && other.record.created_at <= record.created_at
                    })
                    .cloned(),
            );
        }
        older.retain(|other| !entries.iter().any(|entry| entry.record.id == other.record.id));
        for entry in &older {
            self.edit(&entry.record.id, true, |record| record.is_superseded = true).await?;
        }
        Ok(older)
    }

    /// Sees that no other entry gets the names of these, which are about to lose them. Must run to its end.
    pub(crate) async fn retire_names(&self, entries: &[Arc<Entry>]) -> Result<()> {
        for name in entries.iter().filter_map(|entry| entry.record.name.as_ref()) {
            // Another node may have an older one.
            self.consult(&name.stem, true).await?;
        }
        self.spread(&self.supersede_namesakes(entries).await?).await;
        Ok(())
    }
}
