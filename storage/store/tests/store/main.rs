//! The store as its users see it.
#![allow(clippy::unwrap_used)]

mod layers;
mod memory;
mod snapshots;

use std::fs;
use std::path::{Path, PathBuf};

use aenv_overlaybd::{LayerWriter, PAGE};
use aenv_store::{Layer, MemoryBacking, Snapshot, Store, StoreConfig};

const SIZE: u64 = 1 << 30;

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

/// A layer whose `pages` are filled with `byte`; with 0, they are zero extents.
fn layer(store: &Store, byte: u8, pages: impl IntoIterator<Item = u64>) -> Layer {
    let pending = store.create_layer().unwrap();
    let file = pending.open_writer(false).unwrap();
    let mut writer = LayerWriter::new(&file, SIZE).unwrap();
    for page in pages {
        match byte {
            0 => writer.zero(page * PAGE, PAGE).unwrap(),
            _ => writer.write(page * PAGE, &[byte; PAGE as usize]).unwrap(),
        }
    }
    writer.seal().unwrap();
    drop(file);
    pending.seal().unwrap().remove(0)
}

fn snapshot(memory: Layer, disk: Layer) -> Snapshot {
    Snapshot {
        vcpus: 2,
        memory_bytes: SIZE,
        memory: vec![memory],
        disks: vec![vec![disk]],
        machine_state: [1, 2, 3].into(),
    }
}

fn files(dir: &Path, folder: &str) -> Vec<PathBuf> {
    fs::read_dir(dir.join(folder)).unwrap().map(|entry| entry.unwrap().path()).collect()
}
