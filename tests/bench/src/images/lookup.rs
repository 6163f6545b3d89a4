//! Finding a template by its name in a repository of very many, on a node that has not seen it.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use aenv_catalog::Catalog;
use aenv_store::Snapshot;
use anyhow::{Result, ensure};
use serde_json::json;

use crate::sampling::in_turns;

const COUNTS: [u32; 2] = [100_000, 1_000];

fn catalog_with(directory: &Path, count: u32) -> Result<Arc<Catalog>> {
    let catalog = crate::catalog::open(directory, "reader")?;
    let (store, repository) =
        (catalog.store(), aenv_storage::repository(&directory.join("repository").to_string_lossy())?);
    store.publish("samples", "one", Default::default(), &Snapshot::of_disks(1, 1 << 30, Vec::new()))?;
    let mut manifest = repository.manifest("samples", "one")?.unwrap_or_default();
    for number in 0..count {
        let (id, name, time) = (format!("id{number}"), format!("task-{number}"), "2026-01-01T00:00:00Z");
        manifest.record = json!({
            "id": id, "name": { "stem": name }, "created_at": time,
            "kind": { "template": { "build_id": id, "started_at": time, "startup": {} } },
            "size": { "vcpus": 1, "memory_mib": 1024 }, "disk_bytes": 0, "kept": "everything",
            "guest": {}, "extension_params": {}, "lineage": { "ancestors": [], "layers": {} },
        });
        (manifest.node, manifest.label) = ("builder".into(), Some(name));
        repository.publish("snapshots", &id, &manifest)?;
    }
    Ok(catalog)
}

pub fn time(scratch: &Path, rounds: u32) -> Result<[Vec<f64>; 2]> {
    ensure!(rounds < COUNTS[1], "each sample needs a template of its own");
    let (runtime, directories) =
        (tokio::runtime::Runtime::new()?, [tempfile::tempdir_in(scratch)?, tempfile::tempdir_in(scratch)?]);
    let _context = runtime.enter();
    let catalogs =
        [catalog_with(directories[0].path(), COUNTS[0])?, catalog_with(directories[1].path(), COUNTS[1])?];
    in_turns(rounds, |side, round| {
        let (number, started) = (round * (COUNTS[side] / COUNTS[1]), Instant::now());
        let entry = runtime.block_on(catalogs[side].snapshots.find(&format!("task-{number}")))?;
        ensure!(entry.record.id == format!("id{number}"), "another template was found");
        Ok(started.elapsed().as_secs_f64() * 1000.0)
    })
}
