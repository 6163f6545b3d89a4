//! Records that each pin one snapshot in the layer store.
//!
//! The record is what counts: it is written after its snapshot and removed before it, and a snapshot
//! that a crash left without a record is swept at the next start.

use std::path::Path;

use aenv_store::{Snapshot, Store};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::blocking;
use crate::error::Result;
use crate::record_dir::RecordDir;

#[derive(Clone)]
pub(crate) struct Archive {
    kind: &'static str,
    records: RecordDir,
    store: Store,
}

impl Archive {
    /// Opens `data_dir/kind`, and reads its records. Blocks.
    pub fn open<T: DeserializeOwned>(
        data_dir: &Path,
        kind: &'static str,
        store: Store,
    ) -> Result<(Self, Vec<T>)> {
        let archive = Archive { kind, records: RecordDir::open(data_dir.join(kind))?, store };
        for key in archive.store.keys() {
            if key.strip_prefix(&archive.key("")).is_some_and(|id| !archive.records.contains(id)) {
                archive.store.delete(&key)?;
            }
        }
        let records = archive.records.load_readable()?;
        Ok((archive, records))
    }

    fn key(&self, id: &str) -> String {
        format!("{}-{id}", self.kind)
    }

    async fn run<T: Send + 'static>(
        &self,
        id: &str,
        work: impl FnOnce(&Self, &str) -> T + Send + 'static,
    ) -> T {
        let (archive, id) = (self.clone(), id.to_owned());
        blocking(move || work(&archive, &id)).await
    }

    pub async fn add(
        &self,
        id: &str,
        record: impl Serialize + Send + 'static,
        snapshot: Snapshot,
    ) -> Result<()> {
        self.run(id, move |archive, id| {
            archive.store.save(&archive.key(id), &snapshot)?;
            archive.records.save(id, &record).inspect_err(|_| archive.unpin(id))
        })
        .await
    }

    pub async fn update(&self, id: &str, record: impl Serialize + Send + 'static) -> Result<()> {
        self.run(id, move |archive, id| archive.records.save(id, &record)).await
    }

    pub async fn snapshot(&self, id: &str) -> Result<Snapshot> {
        self.run(id, |archive, id| Ok(archive.store.load(&archive.key(id))?)).await
    }

    pub async fn remove(&self, id: &str) -> Result<()> {
        self.run(id, |archive, id| archive.records.remove(id).map(|()| archive.unpin(id))).await
    }

    fn unpin(&self, id: &str) {
        if let Err(error) = self.store.delete(&self.key(id)) {
            tracing::warn!("the layers of {} stay until the next start: {error}", self.key(id));
        }
    }
}
