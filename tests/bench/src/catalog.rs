//! The catalog's cost for one change, among many records and among a tenth of them.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_catalog::{Catalog, Entry, Kind, SnapshotRecord};
use aenv_overlaybd::LayerWriter;
use aenv_store::{CacheConfig, MemoryBacking, RemoteConfig, Scope, Snapshot, Store, StoreConfig};
use aenv_types::{GuestSetup, Name, Size, new_id};
use anyhow::Result;

use crate::sampling::in_turns;

const COUNTS: [usize; 2] = [100_000, 10_000];

/// The catalog of a node in `dir`, whose repository is there too. It uploads only what is waited for.
pub fn open(dir: &Path, node: &str) -> Result<Arc<Catalog>> {
    let repository = aenv_storage::repository(&dir.join("repository").to_string_lossy())?;
    let remote = RemoteConfig {
        origins: aenv_storage::origins(repository.clone(), dir.join("store")),
        repository,
        node: node.into(),
        cache: CacheConfig { dir: dir.join("cache"), bytes: 0, deadline: Duration::from_secs(60) },
        layers_bytes: u64::MAX,
        upload_delay: Duration::from_secs(24 * 3600),
    };
    let config = StoreConfig {
        dir: dir.join("store"),
        memory_backing: MemoryBacking::Files,
        storage_binary: "".into(),
    };
    Ok(Catalog::open::<()>(dir, Store::open_unswept(config, Some(remote))?, None)?.0)
}

/// Adds a child of `parent` with a tag of its own, as each step of a run would.
pub async fn add_step(catalog: &Catalog, parent: Option<&Entry>, snapshot: Snapshot) -> Result<Arc<Entry>> {
    let (id, size) = (new_id(), Size::new(1, 1024)?);
    let (kind, name) = (Kind::Snapshot { sandbox_id: id.clone() }, Name::parse(&format!("run:{id}"))?);
    let record = SnapshotRecord {
        name: Some(name),
        lineage: parent.map(|parent| parent.record.child_lineage()).unwrap_or_default(),
        ..SnapshotRecord::new(id, kind, Scope::DiskOnly, size, 0, GuestSetup::default())
    };
    Ok(catalog.snapshots.add(record, snapshot).await?)
}

/// A snapshot with one new layer.
fn capture(store: &Store) -> Result<Snapshot> {
    let pending = store.create_layer()?;
    let file = pending.open_writer(false)?;
    let mut writer = LayerWriter::new(&file, 1 << 30)?;
    writer.write(0, new_id().repeat(1024).as_bytes())?;
    writer.seal()?;
    drop(file);
    Ok(Snapshot::of_disks(1, 1 << 30, vec![pending.seal()?]))
}

/// Every tenth record has a layer of its own. Gives the last of their line.
async fn fill(catalog: &Catalog, count: usize) -> Result<Arc<Entry>> {
    let mut snapshot = capture(catalog.store())?;
    let mut last = add_step(catalog, None, snapshot.clone()).await?;
    for number in 1..count {
        if number % 10 == 0 {
            snapshot = capture(catalog.store())?;
        }
        last = add_step(catalog, Some(&last), snapshot.clone()).await?;
    }
    // The background syncs go in order.
    while catalog.snapshots.is_unsynced(&last.record.id) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(last)
}

/// Milliseconds to add a snapshot, sync it, store it, find it by name, and delete it here and in the repository.
pub fn time(scratch: &Path, rounds: u32) -> Result<[Vec<f64>; 2]> {
    let (runtime, dirs) =
        (tokio::runtime::Runtime::new()?, [tempfile::tempdir_in(scratch)?, tempfile::tempdir_in(scratch)?]);
    let _context = runtime.enter();
    let catalogs = [open(dirs[0].path(), "node")?, open(dirs[1].path(), "node")?];
    let parents =
        [runtime.block_on(fill(&catalogs[0], COUNTS[0]))?, runtime.block_on(fill(&catalogs[1], COUNTS[1]))?];
    in_turns(rounds, |side, _| {
        let (catalog, snapshot) = (&catalogs[side], capture(catalogs[side].store())?);
        let started = Instant::now();
        runtime.block_on(async {
            let (entry, snapshots) =
                (add_step(catalog, Some(&parents[side]), snapshot).await?, &catalog.snapshots);
            let (id, entries) = (&entry.record.id, std::slice::from_ref(&entry));
            snapshots.supersede_namesakes(entries).await?;
            snapshots.sync(id).await?;
            snapshots.wait_stored(id).await?;
            snapshots.remove([snapshots.find(&format!("run:{id}")).await?]).await?;
            // This waits for the removal, and then fails for the lack of a record.
            anyhow::ensure!(snapshots.wait_stored(id).await.is_err(), "it is still there");
            Ok(started.elapsed().as_secs_f64() * 1000.0)
        })
    })
}
