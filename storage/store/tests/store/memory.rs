//! Memory maps and compaction keep a stack's contents.

use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::sync::Arc;

use aenv_overlaybd::PAGE;
use aenv_store::{MemoryBacking, MemoryMap, Store, StoreConfig};

use crate::{files, layer, open};

/// The last byte of each page, as a guest would see it.
fn pages(map: &MemoryMap, count: u64) -> Vec<u8> {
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

#[test]
fn maps_from_files() {
    scattered_pages_stay_within_the_budget_and_large_extents_are_shared(MemoryBacking::Files);
}

#[test]
#[ignore = "needs ublk; `make test` runs it in a node"]
fn maps_from_ublk() {
    scattered_pages_stay_within_the_budget_and_large_extents_are_shared(MemoryBacking::Ublk);
}

fn scattered_pages_stay_within_the_budget_and_large_extents_are_shared(memory_backing: MemoryBacking) {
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

#[test]
fn compaction_keeps_contents_and_large_lower_layers() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let mut stack = vec![layer(&store, 255, 0..10), layer(&store, 254, 5..1000)];
    let large = stack.clone();
    let mut model: Vec<u8> = (0..1000).map(|page| if page < 5 { 255 } else { 254 }).collect();
    for step in 1..200u64 {
        let (byte, page) = (if step % 5 == 0 { 0 } else { step as u8 }, step * 37 % 101);
        stack.push(layer(&store, byte, page..page + 3));
        model[page as usize..][..3].fill(byte);
        if let Some(compacted) = store.compact(&stack).unwrap() {
            assert_eq!((stack.len(), store.compact(&stack).unwrap().as_ref()), (16, Some(&compacted)));
            assert!(compacted.len() <= 9 && compacted.starts_with(&large));
            stack = compacted;
        }
        assert!(stack.len() < 16 && pages(&store.memory_map(&stack).unwrap(), 1000) == model);
    }
    assert_eq!(files(dir.path(), "layers").len(), stack.len());
}
