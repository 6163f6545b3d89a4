//! What the writers put in a file.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use aenv_overlaybd::{
    DATA_START, DiskMap, Error, Extent, Layer, LayerIndex, PAGE, Place, Source, Stack, WritableDisk,
    import_raw, write_header, write_index,
};

use crate::{contents, pattern, scratch};

#[test]
fn a_layer_has_the_documented_bytes() {
    let file = scratch();
    let mut disk = WritableDisk::new(1 << 20, Vec::new(), file.try_clone().unwrap()).unwrap();
    disk.write(&[7; 4096], 8192).unwrap();
    disk.zero(16384, 512).unwrap();
    disk.seal(scratch()).unwrap();
    let bytes = contents(&file);
    let word = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap());
    assert_eq!(bytes.len(), 4 * 4096);
    assert_eq!(&bytes[..8], b"LSMT\0\x01\x02\0");
    assert_eq!(word(24), 390 | 7 << 32);
    assert_eq!(bytes[4096..8192], [7; 4096]);
    assert_eq!([word(8192), word(8200)], [16 | 8 << 50, 8]);
    assert_eq!([word(8208), word(8216)], [32 | 1 << 50, 8 | 1 << 55]);
    assert_eq!(word(8224), (1 << 50) - 1);
    assert_eq!([24, 32, 40, 48].map(|at| word(12288 + at)), [390 | 6 << 32, 8192, 256, 1 << 20]);
}

#[test]
fn long_extents_are_split_and_joined_again_with_direct_io() {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let direct = rustix::fs::OFlags::DIRECT.bits() as i32;
    let path = dir.path().join("layer");
    let file =
        File::options().read(true).write(true).create_new(true).custom_flags(direct).open(path).unwrap();
    // Longer than the sealed layer, as after a seal that failed half-way.
    file.set_len(1 << 30).unwrap();
    let extents = [
        Extent { offset: 0, len: 100 << 20, data: Some(DATA_START) },
        Extent { offset: 1 << 30, len: 60 << 30, data: None },
    ];
    write_header(&file, 64 << 30).unwrap();
    write_index(&file, 64 << 30, DATA_START + (100 << 20), extents.into_iter()).unwrap();
    let index = LayerIndex::read(&file).unwrap();
    assert_eq!(index.extents(), extents);
    assert!(index.entries() > 7000);
    assert_eq!(index.split(7690).map(<[_]>::len).collect::<Vec<_>>(), [1, 1]);
}

#[test]
fn an_import_leaves_out_holes_and_zero_pages() {
    let (raw, file) = (scratch(), scratch());
    raw.set_len((8 << 20) + 512).unwrap();
    raw.write_all_at(&pattern(1, 3 << 20), 4096).unwrap();
    raw.write_all_at(&[0; 8192], 1 << 20).unwrap();
    raw.write_all_at(b"end", 8 << 20).unwrap();
    import_raw(&raw, &file).unwrap();
    let layer = Layer::open_plain(file).unwrap();
    assert_eq!(layer.index().data_bytes(), (3 << 20) - 8192 + 512);
    assert!(contents(&Stack::new(vec![layer]).unwrap()) == contents(&raw));
}

#[test]
fn rewrites_and_discards_do_not_grow_the_upper() {
    let mut map = DiskMap::new(1 << 20, &[]);
    for _ in 0..100 {
        map.reserve(512, 2 * PAGE).iter().for_each(|piece| map.commit(piece));
        map.zero(0, 1 << 20);
    }
    assert_eq!(map.upper_bytes(), 3 * PAGE);
}

#[test]
fn a_reservation_is_unseen_until_committed_and_survives_a_failed_seal() {
    let mut map = DiskMap::new(1 << 20, &[]);
    let pieces = map.reserve(PAGE, PAGE);
    assert_eq!(map.resolve(PAGE, PAGE)[0].place, Place::Zero);
    map.commit(&pieces[0]);
    assert!(map.seal_upper(&File::options().write(true).open("/dev/full").unwrap()).is_err());
    assert_eq!(map.resolve(PAGE, PAGE), pieces);
    map.seal_upper(&scratch()).unwrap();
    assert_eq!(map.resolve(PAGE, PAGE)[0].place, Place::Lower { layer: 0, file_offset: DATA_START });
    assert!(map.upper_is_empty());
}

#[test]
fn requests_outside_the_disk_or_its_sectors_are_refused() {
    let mut disk = WritableDisk::new(4096, Vec::new(), scratch()).unwrap();
    assert!(matches!(disk.write(&[0; 100], 0), Err(Error::Unaligned(100))));
    assert!(matches!(disk.zero(4096, 512), Err(Error::OutOfRange { .. })));
    assert!(matches!(disk.read_into(&mut [0; 2], u64::MAX), Err(Error::OutOfRange { .. })));
}
