//! Each failure is told by its cause, loses nothing, and spares every other guest.

use std::fs::File;
use std::path::Path;

use aenv_baremetal::{Command, Pages};
use aenv_machine::{AfterCapture, BootSpec};
use aenv_store::Snapshot;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::held_writer::HeldWriter;
use super::{PAGES_PER_MIB, rig, rig_in};

#[track_caller]
fn assert_says<T>(outcome: anyhow::Result<T>, cause: &str) {
    let message = format!("{:#}", outcome.err().expect("it succeeded"));
    assert!(message.contains(cause), "{message}");
}

#[tokio::test]
async fn bad_kernels_and_shapes_are_refused_by_name() {
    let rig = rig();
    let with_kernel = |kernel: &Path| BootSpec { kernel: kernel.into(), ..rig.spec(32) };
    let (missing, text) = (rig.dir().join("missing"), rig.dir().join("text"));
    std::fs::write(&text, "not a kernel\n".repeat(100)).unwrap();
    assert_says(
        rig.boot(with_kernel(&missing)).await,
        &format!("cannot open the guest kernel {}", missing.display()),
    );
    assert_says(rig.boot(with_kernel(&text)).await, "no x86-64 ELF file");
    assert_says(rig.boot(BootSpec { vcpus: 33, ..rig.spec(32) }).await, "1 to 32 vCPUs, not 33");
    assert_says(rig.boot(rig.spec(1)).await, "from 16 MiB");
}

#[tokio::test]
async fn a_damaged_snapshot_is_refused_by_name_and_its_source_runs_on() {
    let rig = rig();
    let mut source = rig.boot(rig.spec(32)).await.unwrap();
    let good = source.machine.capture(AfterCapture::Resume).await.unwrap();
    let with_state = |change: fn(&mut Vec<u8>)| {
        let mut state = good.machine_state.to_vec();
        change(&mut state);
        Snapshot { machine_state: state.into(), ..good.clone() }
    };
    assert_says(
        rig.restore(&with_state(|state| state[5000] ^= 1)).await,
        "corrupt: its checksum does not match",
    );
    assert_says(rig.restore(&with_state(|state| state.truncate(9))).await, "corrupt: it is cut short");
    assert_says(rig.restore(&with_state(|state| state[8] = 9)).await, "format version 9");
    assert_says(rig.restore(&Snapshot { vcpus: 2, ..good.clone() }).await, "a guest of another size");

    let layer = &good.memory[0];
    File::options().write(true).open(layer.path()).unwrap().set_len(8192).unwrap();
    assert_says(rig.restore(&good).await, &layer.id().to_string());
    assert_eq!(source.ask(Command::Ping).await.unwrap(), 1);
    source.machine.kill().await;
}

struct SmallDisk(tempfile::TempDir);

impl Drop for SmallDisk {
    fn drop(&mut self) {
        unmount(self.0.path(), UnmountFlags::DETACH).unwrap();
    }
}

#[tokio::test]
async fn an_early_child_sees_no_zeros_where_the_store_has_huge_pages() {
    let disk = SmallDisk(tempfile::tempdir().unwrap());
    mount("tmpfs", disk.0.path(), "tmpfs", MountFlags::empty(), c"size=200m,huge=always").unwrap();
    let rig = rig_in(disk.0.path());
    let (pages, some) = (Pages::run(0, 8 * PAGES_PER_MIB), Pages { first: 7, count: 50, stride: 40 });
    let mut source = rig.boot(rig.spec(64)).await.unwrap();
    source.ask(Command::Write(pages, 1)).await.unwrap();
    let writer = HeldWriter::of(source.machine.pid());
    let point = source.machine.fork_point(super::EARLY).await.unwrap();
    let mut child = rig.fork(&point).await.unwrap();
    assert_eq!(child.ask(Command::Sum(some)).await.unwrap(), some.sum_after_write(1));
    drop(writer);
    tokio::join!(source.machine.kill(), child.machine.kill());
}

#[tokio::test]
async fn a_full_disk_fails_a_capture_and_the_next_one_has_everything() {
    let small = SmallDisk(tempfile::tempdir().unwrap());
    mount("tmpfs", small.0.path(), "tmpfs", MountFlags::empty(), c"size=40m").unwrap();
    let rig = rig_in(small.0.path());
    let mut guest =
        rig.boot(BootSpec { disks: vec![rig.empty_disk(64).unwrap()], ..rig.spec(64) }).await.unwrap();
    guest.machine.capture(AfterCapture::Resume).await.unwrap();
    let (pages, ballast) = (Pages::run(0, 8 * PAGES_PER_MIB), small.0.path().join("ballast"));

    // With no room the disk's index cannot be written; with a little, the memory layer cannot.
    for (seed, room, after) in
        [(1, 0, AfterCapture::Resume), (2, 1, AfterCapture::Resume), (3, 1, AfterCapture::StayFrozen)]
    {
        guest.ask(Command::Write(pages, seed)).await.unwrap();
        guest.ask(Command::DiskWrite { block: 0, count: 64, page: 0 }).await.unwrap();
        rig.store.sync().unwrap();
        std::fs::write(&ballast, vec![1; 40 << 20]).unwrap_err();
        let file = File::options().write(true).open(&ballast).unwrap();
        file.set_len(file.metadata().unwrap().len() - (room << 20)).unwrap();
        assert_says(guest.machine.capture(after).await.map_err(Into::into), "No space left on device");
        assert_eq!(guest.ask(Command::Ping).await.unwrap(), seed);
        file.set_len(0).unwrap();

        let snapshot = guest.machine.capture(AfterCapture::Resume).await.unwrap();
        let mut child = rig.restore(&snapshot).await.unwrap();
        assert_eq!(child.ask(Command::Sum(pages)).await.unwrap(), pages.sum_after_write(seed));
        child.ask(Command::DiskRead { block: 0, count: 64, page: 5000 }).await.unwrap();
        let from_disk = child.ask(Command::Sum(Pages::run(5000, 64))).await.unwrap();
        assert_eq!(from_disk, Pages::run(0, 64).sum_after_write(seed));
        child.machine.kill().await;
    }
    guest.machine.kill().await;
}

#[tokio::test]
async fn if_the_writer_dies_the_children_fail_and_the_source_loses_nothing() {
    let rig = rig();
    let pages = Pages::run(0, 8 * PAGES_PER_MIB);
    let mut source = rig.boot(rig.spec(64)).await.unwrap();
    source.ask(Command::Write(pages, 1)).await.unwrap();
    let writer = HeldWriter::of(source.machine.pid());
    let point = source.machine.fork_point(super::EARLY).await.unwrap();
    let mut child = rig.fork(&point).await.unwrap();
    assert_eq!(child.ask(Command::Ping).await.unwrap(), 1);

    writer.kill();
    let exit = child.machine.exited().await.to_string();
    assert!(exit.contains("forked from a capture that failed"), "{exit}");
    assert_says(point.snapshot().await.map_err(Into::into), "the process that copies memory died");

    let snapshot = source.machine.capture(AfterCapture::StayFrozen).await.unwrap();
    source.machine.kill().await;
    let mut child = rig.restore(&snapshot).await.unwrap();
    assert_eq!(child.ask(Command::Sum(pages)).await.unwrap(), pages.sum_after_write(1));
    child.machine.kill().await;
}
