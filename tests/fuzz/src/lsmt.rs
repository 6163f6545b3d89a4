//! LSMT: a stack reads as it was written, and a damaged layer that still opens can be relied on.

use aenv_fuzz_kit::{Choices, Harness, Random, allocating_at_most, bytes_of, file_of};
use aenv_overlaybd::{DATA_START, DiskMap, Layer, LayerIndex, LayerWriter, Place, SECTOR, Source, Stack};

/// Writes a stack, then damages its top layer.
pub const LAYERS: Harness = Harness::scripted(layers);

const DISK_BYTES: u64 = 64 * SECTOR;
const RECORD_BYTES: usize = 4096;

/// A layer, whose changes are made to `disk` too.
pub(crate) fn write_layer(choices: &mut Choices, disk: &mut [u8]) -> Vec<u8> {
    let file = file_of(&[]);
    let (mut writer, mut end) = (LayerWriter::new(&file, disk.len() as u64).unwrap(), 0);
    for _ in 0..=choices.below(8) {
        let start = end + choices.below(8) * SECTOR as usize;
        end = start + (1 + choices.below(12)) * SECTOR as usize;
        let Some(range) = disk.get_mut(start..end) else { break };
        if choices.one_in(4) {
            range.fill(0);
            writer.zero(start as u64, range.len() as u64).unwrap();
        } else {
            range.copy_from_slice(&Random(choices.below(256) as u64).bytes(range.len()));
            writer.write(start as u64, range).unwrap();
        }
    }
    writer.seal().unwrap();
    bytes_of(&file)
}

pub(crate) fn read(source: &dyn Source, offset: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0xEE; len as usize];
    source.read_into(&mut bytes, offset).unwrap();
    bytes
}

/// What the rest of the product takes for granted of a layer that has opened.
pub(crate) fn check_index(layer: &Layer) {
    let (index, mut end) = (layer.index(), 0);
    for extent in index.extents() {
        assert!(extent.len > 0 && end <= extent.offset && extent.end() <= index.virtual_size(), "{extent:?}");
        let data = DATA_START..layer.lsmt().size().unwrap();
        assert!(extent.data.is_none_or(|at| data.contains(&at) && data.contains(&(at + extent.len))));
        end = extent.end();
    }
}

fn layers(script: &[u8]) -> bool {
    let (choices, mut disk) = (&mut Choices(script), vec![0; DISK_BYTES as usize]);
    let mut files: Vec<_> = (0..=choices.below(3)).map(|_| write_layer(choices, &mut disk)).collect();
    let mut layers: Vec<_> = files.iter().map(|file| Layer::open_plain(file_of(file)).unwrap()).collect();
    assert!(read(&Stack::new(layers.clone()).unwrap(), 0, DISK_BYTES) == disk);

    let mut top = files.pop().unwrap();
    let trailer = top.len() - RECORD_BYTES;
    let index = trailer - RECORD_BYTES;
    choices.damage(&mut top, &[index, index + 32, trailer + 24, 0]);
    let file = file_of(&top);
    let Ok(damaged) = allocating_at_most(4 * top.len() + 1024, || Layer::open_plain(file)) else {
        return false;
    };
    check_index(&damaged);
    *layers.last_mut().unwrap() = damaged;
    check_readers_agree(&layers);
    true
}

/// The stack, the map that a VMM makes of it, and its compaction all give the same bytes.
fn check_readers_agree(layers: &[Layer]) {
    let (stack, out) = (Stack::new(layers.to_vec()).unwrap(), file_of(&[]));
    let (size, indexes) =
        (stack.virtual_size(), layers.iter().map(Layer::index).collect::<Vec<&LayerIndex>>());
    let map = DiskMap::new(size, &indexes);
    let compacted = stack.compact(&out).map(|()| Stack::new(vec![Layer::open_plain(out).unwrap()]).unwrap());
    assert!(compacted.is_ok() || !size.is_multiple_of(SECTOR));

    let edges =
        indexes.iter().flat_map(|index| index.extents()).flat_map(|extent| [extent.offset, extent.end()]);
    for offset in edges.map(|edge| edge.saturating_sub(SECTOR)).filter(|offset| *offset < size).take(64) {
        let len = (size - offset).min(3 * SECTOR);
        let (expected, mut mapped) = (read(&stack, offset, len), Vec::new());
        for piece in map.resolve(offset, len) {
            mapped.extend_from_slice(&match piece.place {
                Place::Lower { layer, file_offset } => read(layers[layer].lsmt(), file_offset, piece.len),
                _ => vec![0; piece.len as usize],
            });
        }
        assert!(mapped == expected && compacted.iter().all(|one| read(one, offset, len) == expected));
    }
}

#[test]
fn seeded_lsmt() {
    aenv_fuzz_kit::target(&[(LAYERS, 500)]);
}
