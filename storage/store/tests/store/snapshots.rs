//! Saved snapshots across restarts, damage and power cuts.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use aenv_store::Error;

use crate::{files, layer, layer_count, load, load_anew, open, reopen, save, snapshot};

#[test]
fn snapshots_outlive_the_store_and_share_layers() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let shared = layer(&store, 1, 0..2);
    let shared_id = shared.id();
    let first = save(&store, "a", &snapshot(layer(&store, 2, 0..2), shared.clone()));
    save(&store, "b", &snapshot(layer(&store, 3, 0..2), shared.clone())).release();
    let pins = save(&store, "b", &snapshot(layer(&store, 4, 0..3), shared));
    store.sync().unwrap();
    assert!(files(dir.path(), "pending").is_empty());
    drop((store, first, pins));
    // What a crash leaves.
    fs::write(dir.path().join(format!("layers/{:032x}.lsmt", 7)), "unnamed").unwrap();
    fs::write(dir.path().join(format!("pending/{:032x}.boot", 8)), "unsealed").unwrap();

    let (store, [a, b]) = reopen(dir.path(), ["a", "b"]);
    assert_eq!((layer_count(dir.path()), files(dir.path(), "pending").len()), (3, 0));
    a.release();
    let loaded = load(&store, "b", &b).unwrap();
    assert_eq!((loaded.vcpus, &*loaded.machine_state), (2, &[1, 2, 3][..]));
    assert_eq!((loaded.memory[0].data_bytes(), loaded.disks[0][0].id()), (3 * 4096, shared_id));
    b.release();
    assert_eq!(layer_count(dir.path()), 2);
    drop(loaded);
    assert!(files(dir.path(), "layers").is_empty());
}

#[test]
fn a_damaged_layer_fails_only_its_users() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let [cut, moved, gone, whole] = [1, 2, 3, 4].map(|byte| layer(&store, byte, [0]));
    let writer = |path| File::options().write(true).open(path).unwrap();
    writer(cut.path()).set_len(10_000).unwrap();
    // Still a valid index, but of another page.
    writer(moved.path()).write_all_at(&[8], 8192).unwrap();
    writer(moved.path()).set_modified(std::time::UNIX_EPOCH).unwrap();
    fs::remove_file(gone.path()).unwrap();
    let prepare = |memory: &aenv_store::Layer| store.prepare(&snapshot(memory.clone(), whole.clone()));
    for (layer, cause) in [(cut, "truncated"), (moved, "index"), (gone, "No such file")] {
        for error in
            [prepare(&layer).unwrap_err(), store.memory_map(std::slice::from_ref(&layer)).unwrap_err()]
        {
            let error = error.to_string();
            assert!(error.contains(cause) && error.contains(&layer.id().to_string()), "{error}");
        }
    }
    prepare(&whole).unwrap();
}

#[test]
fn a_layer_unsynced_at_a_power_cut_is_lost_but_not_at_a_crash() {
    let this_boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    for (boot, lost) in [(this_boot.trim(), false), ("an-earlier-boot", true)] {
        let dir = tempfile::tempdir().unwrap();
        let store = open(dir.path());
        let memory = layer(&store, 1, [0]);
        drop(save(&store, "a", &snapshot(memory.clone(), memory.clone())));
        store.sync().unwrap();
        fs::hard_link(memory.path(), dir.path().join(format!("pending/{}.{boot}", memory.id()))).unwrap();
        drop((store, memory));
        for _ in 0..2 {
            let loaded = load_anew(dir.path(), "a");
            assert!(if lost { matches!(loaded, Err(Error::Lost(_))) } else { loaded.is_ok() });
        }
    }
}

/// Every later release must read these bytes.
#[test]
fn reads_a_version_1_manifest() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let bytes = fs::read(layer(&store, 1, [2]).path()).unwrap();
    drop(store);
    fs::write(dir.path().join("layers/0123456789abcdef0123456789abcdef.lsmt"), bytes).unwrap();
    let index_crc = crc32c::crc32c([8192u64, 4096, 4096].map(u64::to_le_bytes).as_flattened());
    let json = format!(
        r#"{{"vcpus":1,"memory_bytes":1073741824,"disks":[[]],"memory":[{{"id":"0123456789abcdef0123456789abcdef",
        "virtual_size":1073741824,"data_bytes":4096,"index_crc32c":{index_crc}}}]}}"#
    );
    let mut manifest =
        [b"AENVSNAP\x01\0\0\0", &(json.len() as u32).to_le_bytes()[..], json.as_bytes(), b"state"].concat();
    manifest.extend(crc32c::crc32c(&manifest).to_le_bytes());
    fs::write(dir.path().join("a"), manifest).unwrap();
    let loaded = load_anew(dir.path(), "a").unwrap();
    assert_eq!((loaded.memory.len(), &*loaded.machine_state), (1, &b"state"[..]));
}
