//! Remote layers as ublk devices, which need a node.
#![allow(clippy::unwrap_used)]

mod common;

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::process::Command;
use std::time::Duration;

use aenv_overlaybd::{DATA_START, LayerIndex, MARGIN};
use aenv_store::MemoryBacking;
use common::{Node, contents, noise};

const MIB: usize = 1 << 20;

#[test]
fn a_device_fetches_what_is_read_and_outlasts_its_origin_and_its_process() {
    let place = tempfile::tempdir().unwrap();
    let repository = aenv_storage::repository(place.path().to_str().unwrap()).unwrap();
    let node = Node::with(&repository, MemoryBacking::Ublk, Duration::from_secs(600));
    let (layer, data) = ([node.layer(1, 8 << 10)], noise(1, 8 << 10));
    node.publish("id", 1, &layer).unwrap();
    node.store.evict();
    let device = node.take_up("id").unwrap()[0].open().unwrap();
    assert!(device.metadata().unwrap().file_type().is_block_device());
    assert_eq!(
        LayerIndex::read_file_or_device(&device).unwrap().extents()[0].data,
        Some(MARGIN + DATA_START)
    );
    let read = |mib: usize| {
        let mut page = [0; 4096];
        device.read_exact_at(&mut page, MARGIN + DATA_START + (mib * MIB) as u64)?;
        assert!(page == data[mib * MIB..][..4096]);
        Ok::<_, std::io::Error>(())
    };
    let forget_pages = || rustix::fs::fadvise(&device, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    read(2).unwrap();
    assert!(fs::read_dir(node.dir.path().join("cache")).unwrap().count() < 8, "of 33");

    let object = fs::read_dir(place.path().join("layers")).unwrap().next().unwrap().unwrap().path();
    let aside = place.path().join("aside");
    fs::rename(&object, &aside).unwrap();
    assert_eq!(read(4).unwrap_err().raw_os_error(), Some(rustix::io::Errno::IO.raw_os_error()));

    // Opening a pipe waits for a writer, like an origin that does not answer.
    assert!(Command::new("mkfifo").arg(&object).status().unwrap().success());
    std::thread::scope(|scope| {
        let stalled = scope.spawn(|| read(6));
        let number = std::os::unix::fs::MetadataExt::rdev(&device.metadata().unwrap());
        let inflight =
            format!("/sys/dev/block/{}:{}/inflight", rustix::fs::major(number), rustix::fs::minor(number));
        while fs::read_to_string(&inflight).unwrap().trim().starts_with('0') {
            std::thread::sleep(Duration::from_millis(10));
        }
        forget_pages();
        read(2).unwrap();
        assert!(!stalled.is_finished());

        fs::rename(&aside, &object).unwrap();
        let ours = format!("{}\0", node.dir.path().join("store/devices").display());
        let is_ours = |entry: &fs::DirEntry| {
            fs::read(entry.path().join("cmdline")).is_ok_and(|line| line.ends_with(ours.as_bytes()))
        };
        let pid = fs::read_dir("/proc").unwrap().flatten().find(is_ours).unwrap().file_name();
        assert!(Command::new("kill").arg("-KILL").arg(pid).status().unwrap().success());
        stalled.join().unwrap().unwrap();
    });
    assert!(contents(&layer[0]).unwrap() == data);
    assert!(File::open(layer[0].path()).is_err());
}
