//! What the tests here and in a node share.

use std::fs;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_overlaybd::{LayerWriter, PAGE};
use aenv_store::{Layer, MemoryBacking, MemoryMap, Store, StoreConfig};

pub const SIZE: u64 = 1 << 30;

/// A layer whose `pages` are filled with `byte`; with 0, they are zero extents.
pub fn layer(store: &Store, byte: u8, pages: impl IntoIterator<Item = u64>) -> Layer {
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

pub fn files(dir: &Path, folder: &str) -> Vec<PathBuf> {
    fs::read_dir(dir.join(folder)).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The last byte of each page, as a guest would see it.
pub fn pages(map: &MemoryMap, count: u64) -> Vec<u8> {
    let mut seen = vec![0; count as usize];
    for mapping in &map.mappings {
        let (source, at) = mapping.source.unwrap();
        for page in 0..mapping.len / PAGE {
            let byte = &mut seen[(mapping.offset / PAGE + page) as usize..][..1];
            map.sources[source].read_exact_at(byte, at + page * PAGE + PAGE - 1).unwrap();
        }
    }
    seen
}

pub fn scattered_pages_stay_within_the_budget_and_large_extents_are_shared(memory_backing: MemoryBacking) {
    let dir = tempfile::tempdir().unwrap();
    let config =
        StoreConfig { dir: dir.path().into(), memory_backing, storage_binary: "aenv-storage".into() };
    let store = Store::open(config).unwrap();
    let stack = [
        layer(&store, 1, 0..16_000),
        layer(&store, 2, (0..10_000).step_by(2)),
        layer(&store, 0, [4, 5, 15_000]),
    ];
    let map = store.memory_map(&stack).unwrap();
    let expected = (0..16_100).map(|page| match page {
        4 | 5 | 15_000 | 16_000.. => 0,
        ..10_000 if page % 2 == 0 => 2,
        _ => 1,
    });
    assert!(pages(&map, 16_100).into_iter().eq(expected));
    assert_eq!(map.mappings.len(), 3);
    let inode = |file: &std::fs::File| file.metadata().unwrap().ino();
    assert_eq!(
        inode(&map.sources[map.mappings[1].source.unwrap().0]),
        inode(&store.memory_map(&stack[..1]).unwrap().sources[0])
    );
    let is_device = |source: &std::fs::File| source.metadata().unwrap().file_type().is_block_device();
    assert!(map.sources.iter().all(|source| is_device(source) == (memory_backing == MemoryBacking::Ublk)));
    assert!(map.sources.iter().all(|source| source.write_at(&[0], 0).is_err()));
    assert!(Arc::ptr_eq(&map, &store.memory_map(&stack).unwrap()));
    drop((map, stack));
    assert!(files(dir.path(), "layers").is_empty() && files(dir.path(), "pending").is_empty());
}
