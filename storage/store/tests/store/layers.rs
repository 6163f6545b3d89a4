//! Sealing, importing and the end of a layer's life.

use std::fs::{self, File};

use aenv_overlaybd::zfile::{self, Algorithm, Options};
use aenv_overlaybd::{DATA_START, Extent, write_header, write_index};
use aenv_store::Error;

use crate::{files, layer, open, try_open};

#[test]
fn files_go_with_their_last_handle() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    drop(store.create_layer().unwrap());
    let first = layer(&store, 1, 0..4);
    let second = first.clone();
    drop(first);
    assert_eq!(second.index().unwrap().data_bytes(), 4 * 4096);
    drop(second);
    assert!(files(dir.path(), "layers").is_empty() && files(dir.path(), "pending").is_empty());
}

#[test]
fn a_layer_with_a_writer_or_without_an_index_is_not_sealed() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let pending = store.create_layer().unwrap();
    let writer = pending.open_writer(true).unwrap();
    write_header(&writer, 4096).unwrap();
    write_index(&writer, 4096, DATA_START, [].into_iter()).unwrap();
    assert!(matches!(pending.seal(), Err(Error::StillWritable(_))));
    assert!(store.create_layer().unwrap().seal().unwrap_err().to_string().contains("truncated"));
    assert!(files(dir.path(), "layers").is_empty());
}

#[test]
fn a_layer_past_upstreams_limit_is_split() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let pending = store.create_layer().unwrap();
    let writer = pending.open_writer(false).unwrap();
    let extents = (0..1_000_001).map(|i| Extent { offset: i * 8192, len: 4096, data: None });
    write_header(&writer, 8 << 30).unwrap();
    write_index(&writer, 8 << 30, DATA_START, extents.clone()).unwrap();
    drop(writer);
    let layers = pending.seal().unwrap();
    assert_eq!(layers.len(), 2);
    assert!(layers.iter().flat_map(|layer| layer.index().unwrap().extents().to_vec()).eq(extents));
}

#[test]
fn an_import_is_a_validated_plain_copy() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(&dir.path().join("store"));
    let original = layer(&store, 5, [1, 7]);
    let (plain, packed) = (dir.path().join("plain"), dir.path().join("packed"));
    fs::copy(original.path(), &plain).unwrap();
    let options = Options { algorithm: Algorithm::Zstd, block_size: 4096, checksums: true };
    zfile::compress(&original.open().unwrap(), &File::create(&packed).unwrap(), options).unwrap();
    for path in [&plain, &packed] {
        let imported = store.import_layer(path).unwrap();
        assert_eq!(store.import_layer(path).unwrap(), imported);
        fs::write(path, [1; 9000]).unwrap();
        assert!(fs::read(imported.path()).unwrap() == fs::read(original.path()).unwrap());
        let error = store.import_layer(path).unwrap_err().to_string();
        assert!(
            error.contains(path.to_str().unwrap()) && error.contains("not an OverlayBD layer"),
            "{error}"
        );
    }
}

#[test]
fn a_directory_has_one_store() {
    let dir = tempfile::tempdir().unwrap();
    let _first = open(dir.path());
    assert!(matches!(try_open(dir.path()), Err(Error::InUse(_))));
}
