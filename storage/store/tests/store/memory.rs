//! Memory maps and compaction keep a stack's contents.

use aenv_store::MemoryBacking;

use crate::common::{pages, scattered_pages_stay_within_the_budget_and_large_extents_are_shared};
use crate::{layer, layer_count, open};

#[test]
fn maps_from_files() {
    scattered_pages_stay_within_the_budget_and_large_extents_are_shared(MemoryBacking::Files);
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
    assert_eq!(layer_count(dir.path()), stack.len());
}
