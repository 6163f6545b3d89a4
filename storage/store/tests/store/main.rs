//! The store as its users see it.
#![allow(clippy::unwrap_used)]

#[path = "../common/mod.rs"]
mod common;
mod integrity;
mod layers;
mod memory;
mod snapshots;

use std::path::Path;

use aenv_store::{Layer, MemoryBacking, Pins, Snapshot, Store, StoreConfig};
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

/// Keeps a snapshot as the catalog would, in a file named `key`.
fn save(store: &Store, key: &str, snapshot: &Snapshot) -> Pins {
    std::fs::write(store.dir().join(key), snapshot.encode().unwrap()).unwrap();
    Pins::of(snapshot)
}

fn load(store: &Store, key: &str, pins: &Pins) -> aenv_store::Result<Snapshot> {
    let snapshot = pins.decode(&std::fs::read(store.dir().join(key)).unwrap()).unwrap();
    store.prepare(&snapshot).map(|()| snapshot)
}

/// Opens a store with the snapshots that were saved under `keys`.
fn reopen<const N: usize>(dir: &Path, keys: [&str; N]) -> (Store, [Pins; N]) {
    let config =
        StoreConfig { dir: dir.into(), memory_backing: MemoryBacking::Files, storage_binary: "".into() };
    let store = Store::open_unswept(config, None).unwrap();
    let pins = keys.map(|key| store.pin_manifest(&std::fs::read(dir.join(key)).unwrap()).unwrap());
    store.sweep();
    (store, pins)
}

fn load_anew(dir: &Path, key: &str) -> aenv_store::Result<Snapshot> {
    let (store, [pins]) = reopen(dir, [key]);
    load(&store, key, &pins)
}
