//! Damage to a layer's data, syncs that fail, and uppers that outlive their writer.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_overlaybd::{DiskMap, FlushLog, PAGE, Place, Source};
use aenv_repo::{Directory, Repository};
use aenv_store::{CacheConfig, Error, Layer, MemoryBacking, RemoteConfig, Store, StoreConfig, UpperChain};

use crate::{SIZE, files, layer, load_anew, open, save, snapshot};

fn with_repository(dir: &Path) -> Store {
    let repository = Repository::new("shared", Directory::new(dir.join("repository")));
    let origin = repository.clone();
    let remote = RemoteConfig {
        repository,
        origins: Arc::new(move |layer| origin.origin(layer)),
        node: "node".into(),
        cache: CacheConfig { dir: dir.join("cache"), bytes: 0, deadline: Duration::from_secs(1) },
        layers_bytes: u64::MAX,
        upload_delay: Duration::ZERO,
    };
    let config = StoreConfig {
        dir: dir.join("store"),
        memory_backing: MemoryBacking::Files,
        storage_binary: "".into(),
    };
    Store::open_with(config, Some(remote)).unwrap()
}

/// Changes a byte of its first page of data as a disk would: the file's time stays.
fn rot(layer: &Layer) {
    let file = File::options().write(true).open(layer.path()).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[9], PAGE + 5).and_then(|()| file.set_modified(modified)).unwrap();
}

fn byte_of(layers: &[Layer], offset: u64) -> Result<u8, aenv_overlaybd::Error> {
    let (readers, mut byte) = (layers.iter().map(|layer| layer.reader().unwrap()).collect(), [0]);
    aenv_overlaybd::Stack::new(readers)?.read_into(&mut byte, offset).map(|()| byte[0])
}

#[test]
fn a_changed_byte_is_named_by_a_read_an_upload_a_check_and_a_start() {
    let dir = tempfile::tempdir().unwrap();
    let store = with_repository(dir.path());
    let saved = snapshot(layer(&store, 1, 0..3), layer(&store, 2, [0]));
    drop(save(&store, "a", &saved));
    store.sync_layers(saved.layers()).unwrap();
    rot(&saved.memory[0]);
    let (name, damage) =
        (saved.memory[0].id().to_string(), store.check(|_| vec!["a".into()]).unwrap().damage);
    assert_eq!(Vec::from_iter(damage.iter().map(|damage| damage.needed_by.concat())), ["a"]);
    assert_eq!(byte_of(&saved.memory, PAGE).unwrap(), 1);
    let mut errors = vec![
        damage[0].problem.clone(),
        byte_of(&saved.memory, 5).unwrap_err().to_string(),
        store.publish("kind", "a", Default::default(), &saved).unwrap_err().to_string(),
    ];
    drop((saved, store));
    errors.push(load_anew(&dir.path().join("store"), "a").unwrap_err().to_string());
    for error in errors {
        assert!(error.contains(&name) && error.contains("offset 4096 fails its checksum"), "{error}");
    }
}

#[test]
fn a_stored_layer_is_repaired_under_those_who_have_it_open() {
    let dir = tempfile::tempdir().unwrap();
    let store = with_repository(dir.path());
    let saved = snapshot(layer(&store, 1, 0..3), layer(&store, 2, [0]));
    drop(save(&store, "a", &saved));
    store.sync_layers(saved.layers()).unwrap();
    store.publish("kind", "a", Default::default(), &saved).unwrap();
    let (memory, opened) = (&saved.memory[0], saved.memory[0].open().unwrap());
    let finders: [&dyn Fn(); 3] = [
        &|| assert_eq!(byte_of(&saved.memory, 5).unwrap(), 1),
        &|| store.verify_layer(memory.id()).unwrap(),
        &|| assert!(store.check(|_| Vec::new()).unwrap().damage.is_empty()),
    ];
    for find in finders {
        rot(memory);
        find();
        let mut byte = [0];
        opened.read_exact_at(&mut byte, PAGE + 5).unwrap();
        assert_eq!(byte, [1]);
    }
}

#[test]
fn a_layer_without_sound_checksums_gets_them_at_its_first_use() {
    for stale in [None, Some("AENVSUMS and then anything else, for more than a header")] {
        let dir = tempfile::tempdir().unwrap();
        let store = open(dir.path());
        let memory = layer(&store, 1, [0]);
        drop(save(&store, "a", &snapshot(memory.clone(), memory.clone())));
        store.sync().unwrap();
        let path = memory.path().with_extension("sums");
        drop((memory, store));
        stale.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
        let loaded = load_anew(dir.path(), "a").unwrap();
        assert_eq!(byte_of(&loaded.memory, 5).unwrap(), 1);
        rot(&loaded.memory[0]);
        assert!(byte_of(&loaded.memory, 5).is_err());
    }
}

#[test]
fn a_layer_whose_sync_failed_stays_lost() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let (memory, away) = (layer(&store, 1, [0]), dir.path().join("away"));
    let path = memory.path().to_owned();
    // That cannot be synced.
    fs::rename(&path, &away).and_then(|()| std::os::unix::fs::symlink("/dev/null", &path)).unwrap();
    let pins = save(&store, "a", &snapshot(memory, layer(&store, 2, [0])));
    assert!(store.sync_layers(pins.layers()).is_err());
    fs::rename(&away, &path).unwrap();
    assert!(matches!(store.sync_layers(pins.layers()), Err(Error::Lost(_))));
    drop((store, pins));
    assert!(matches!(load_anew(dir.path(), "a"), Err(Error::Lost(_))));
}

/// Adds an upper to which a writer, who then dies, flushes one page.
fn flush(store: &Store, chain: &UpperChain, page: u64, byte: u8) {
    let (upper, mut map) = (store.create_layer().unwrap(), DiskMap::new(SIZE, &[]));
    chain.add(&upper).unwrap();
    let (file, mut log) = (upper.open_writer(false).unwrap(), FlushLog::begin(&mut map));
    let piece = map.reserve(page * PAGE, PAGE)[0];
    let Place::Upper { file_offset } = piece.place else { unreachable!() };
    file.write_all_at(&[byte; PAGE as usize], file_offset).unwrap();
    log.append(&mut map, &file, &[piece]).unwrap();
}

#[test]
fn a_chain_gives_what_was_flushed_after_its_position_and_not_discarded() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let chain = store.upper_chain("volume", 7).unwrap();
    assert!(!chain.has_writes() && chain.replay(SIZE).unwrap().is_empty());
    for (page, byte) in [(0, 1), (1, 2), (1, 3), (2, 4)] {
        flush(&store, &chain, page, byte);
    }
    flush(&store, &store.upper_chain("volume2", 20).unwrap(), 3, 5);
    chain.discard_after(10).unwrap();
    drop((chain, store));

    let chain = open(dir.path()).upper_chain("volume", 8).unwrap();
    let layers = chain.replay(SIZE).unwrap();
    assert_eq!([0, 1, 2, 3].map(|page| byte_of(&layers, page * PAGE).unwrap()), [0, 3, 0, 0]);
    chain.release(chain.last());
    assert_eq!(files(dir.path(), "uppers").len(), 1);
}
