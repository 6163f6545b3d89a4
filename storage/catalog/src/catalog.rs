//! Opening the catalog, and what concerns all its records at once.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_repo::{Checked, Collected};
use aenv_store::Store;
use serde::de::DeserializeOwned;

use crate::coordinator::Coordinator;
use crate::error::Result;
use crate::migration;
use crate::paused::Paused;
use crate::record_file::RecordKind;
use crate::replicator::Replicator;
use crate::snapshots::Snapshots;
use crate::table::{Backing, Table};
use crate::volumes::Volumes;
use crate::workers::remote;

/// All that a node has stored.
pub struct Catalog {
    /// Its templates, snapshots and checkpoints.
    pub snapshots: Arc<Snapshots>,
    /// Its paused sandboxes.
    pub paused: Paused,
    /// Its volumes.
    pub volumes: Volumes,
    backing: Arc<Backing>,
    _replicator: Replicator,
}

impl Catalog {
    /// Reads the records in a data directory, pins their layers, and gives the records of the paused sandboxes.
    /// The store must not have been swept since it was opened. Blocks, and needs a runtime.
    pub fn open<P: DeserializeOwned + Send>(
        data_dir: &Path,
        store: Store,
        coordinator: Option<Arc<dyn Coordinator>>,
    ) -> Result<(Arc<Catalog>, Vec<P>)> {
        let dir = migration::prepare(data_dir, store.dir())?;
        let backing = Backing::new(store, coordinator);
        let (table, records) = Table::open(&dir, RecordKind::Snapshot, backing.clone(), None)?;
        let (checkpoints, light) = Table::open(&dir, RecordKind::Checkpoint, backing.clone(), None)?;
        let snapshots = Arc::new(Snapshots::new(table.clone(), checkpoints, [light, records].concat()));
        let (paused, sandboxes) =
            Table::open(&dir, RecordKind::Paused, backing.clone(), Some(table.clone()))?;
        let (volumes, records) = Table::open(&dir, RecordKind::Volume, backing.clone(), None)?;
        let catalog = Catalog {
            _replicator: Replicator::start(&backing.queue, [&table, &paused, &volumes]),
            volumes: Volumes::new(volumes, records)?,
            paused: Paused { table: paused, snapshots: snapshots.clone() },
            snapshots,
            backing,
        };
        Ok((Arc::new(catalog), sandboxes))
    }

    /// The node's layers.
    pub fn store(&self) -> &Store {
        &self.backing.store
    }

    /// How many records the repository lags behind for, and the age of the oldest change that it lacks.
    pub fn backlog(&self) -> (usize, Duration) {
        (self.backing.queue.len(), self.backing.queue.lag())
    }

    /// Waits until the repository has every change so far, removals too.
    pub async fn wait_all_stored(&self) -> Result<()> {
        let Some(config) = self.store().remote_config() else { return Ok(()) };
        self.backing.queue.catch_up_all(config.cache.deadline).await
    }

    /// Waits until a paused sandbox is in the repository, with those of these volumes that this node has.
    pub async fn wait_paused_stored(&self, id: &str, volumes: Vec<String>) -> Result<()> {
        for volume in volumes.iter().filter(|id| self.volumes.get(id).is_ok()) {
            self.volumes.table().wait_stored(volume).await?;
        }
        self.paused.wait_stored(id).await
    }

    /// Reads every byte that the node and its repository hold, and names what is damaged.
    pub async fn check(&self) -> Result<Checked> {
        let tables = [self.snapshots.table(), &self.paused, self.volumes.table()].map(Table::clone);
        let users = move |layer: &_| Vec::from_iter(tables.iter().flat_map(|table| table.users_of(layer)));
        let store = self.store().clone();
        remote(move || Ok(store.check(users)?)).await
    }

    /// See [`Store::collect`].
    pub async fn collect(&self, dry_run: bool, forget: Option<String>) -> Result<Collected> {
        let store = self.store().clone();
        remote(move || Ok(store.collect(dry_run, forget.as_deref())?)).await
    }

    /// See [`Store::repository_identity`].
    pub async fn repository_identity(&self) -> Result<String> {
        let store = self.store().clone();
        remote(move || Ok(store.repository_identity()?)).await
    }
}
