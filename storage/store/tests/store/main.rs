//! The store as its users see it.
#![allow(clippy::unwrap_used)]

#[path = "../common/mod.rs"]
mod common;
mod integrity;
mod layers;
mod memory;
mod snapshots;

use std::path::Path;

use aenv_store::{Layer, MemoryBacking, Snapshot, Store, StoreConfig};
use common::{SIZE, files, layer};

fn try_open(dir: &Path) -> aenv_store::Result<Store> {
    Store::open(StoreConfig {
        dir: dir.into(),
        memory_backing: MemoryBacking::Files,
        storage_binary: "".into(),
    })
}

fn open(dir: &Path) -> Store {
    try_open(dir).unwrap()
}

fn snapshot(memory: Layer, disk: Layer) -> Snapshot {
    Snapshot {
        vcpus: 2,
        memory_bytes: SIZE,
        memory: vec![memory],
        disks: vec![vec![disk]],
        modules: None,
        machine_state: [1, 2, 3].into(),
        working_set: Default::default(),
    }
}

/// Not counting the files of checksums.
fn layer_count(dir: &std::path::Path) -> usize {
    files(dir, "layers").iter().filter(|path| path.extension().is_some_and(|end| end == "lsmt")).count()
}
