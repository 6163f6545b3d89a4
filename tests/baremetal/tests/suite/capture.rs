//! What a capture stores, what it shares, and that the source and the children need not wait for it.

use std::collections::BTreeSet;
use std::os::unix::fs::{FileExt, MetadataExt};

use aenv_baremetal::{Command, Guest, Pages, Rig};
use aenv_machine::{AfterCapture, BootSpec};
use aenv_store::Stack;

use super::held_writer::HeldWriter;
use super::{MIB, PAGES_PER_MIB, rig};

fn top_layer_on_disk(stack: &Stack) -> u64 {
    std::fs::metadata(stack.last().unwrap().path()).unwrap().blocks() * 512
}

#[tokio::test]
async fn a_capture_stores_what_changed_whatever_the_size_of_the_guest() {
    let rig = rig();
    for memory_mib in [256, 4096] {
        let disks = vec![rig.empty_disk(1 << 20).unwrap()];
        let mut guest = rig.boot(BootSpec { disks, ..rig.spec(memory_mib) }).await.unwrap();
        guest.ask(Command::Write(Pages::run(0, 24 * PAGES_PER_MIB), 1)).await.unwrap();
        guest.ask(Command::DiskWrite { block: 0, count: 6144, page: 0 }).await.unwrap();
        let first = guest.machine.capture(AfterCapture::Resume).await.unwrap();

        guest.ask(Command::Write(Pages::run(1000, 16 * PAGES_PER_MIB), 2)).await.unwrap();
        guest.ask(Command::DiskWrite { block: 9000, count: 4096, page: 1000 }).await.unwrap();
        let second = guest.machine.capture(AfterCapture::Resume).await.unwrap();
        for (before, after) in [(&first.memory, &second.memory), (&first.disks[0], &second.disks[0])] {
            assert_eq!(after[..after.len() - 1], before[..]);
            let stored = top_layer_on_disk(after);
            assert!((16 * MIB..16 * MIB + MIB / 4).contains(&stored), "{stored} bytes at {memory_mib} MiB");
        }

        let third = guest.machine.capture(AfterCapture::Resume).await.unwrap();
        assert!(top_layer_on_disk(&third.memory) < MIB / 16);
        assert_eq!(third.disks, second.disks);
        guest.machine.kill().await;
    }
}

/// The host's page frames behind a guest's test pages.
fn frames(guest: &Guest, pages: Pages, memory_mib: u64) -> BTreeSet<u64> {
    let process = format!("/proc/{}", guest.machine.pid());
    // RAM is the only memory that is kept from huge pages.
    let maps = std::fs::read_to_string(format!("{process}/smaps")).unwrap();
    let mut ram = Vec::new();
    for line in maps.lines() {
        let range = line.split(' ').next().and_then(|range| range.split_once('-'));
        if let Some((start, end)) = range {
            ram.push([start, end].map(|address| u64::from_str_radix(address, 16).unwrap()));
        } else if line.starts_with("VmFlags") && !(line.contains(" dc") && line.contains(" nr")) {
            ram.pop();
        }
    }
    assert_eq!(ram.last().unwrap()[1] - ram[0][0], memory_mib * MIB);
    let pagemap = std::fs::File::open(format!("{process}/pagemap")).unwrap();
    let frame = |page| {
        let mut entry = [0; 8];
        pagemap.read_exact_at(&mut entry, (ram[0][0] / 4096 + 16 * PAGES_PER_MIB + page) * 8).unwrap();
        u64::from_le_bytes(entry) & ((1 << 55) - 1)
    };
    pages.iter().map(frame).collect()
}

#[tokio::test]
async fn two_snapshots_hold_their_common_parent_once_in_the_hosts_memory() {
    let rig = rig();
    let (inherited, own) = (Pages::run(0, 2048), Pages::run(3000, 64));
    let mut root = rig.boot(rig.spec(64)).await.unwrap();
    root.ask(Command::Write(inherited, 1)).await.unwrap();
    let parent = root.machine.capture(AfterCapture::StayFrozen).await.unwrap();
    root.machine.kill().await;

    let mut guests = Vec::new();
    for seed in [2, 3] {
        let mut branch = rig.restore(&parent).await.unwrap();
        branch.ask(Command::Write(own, seed)).await.unwrap();
        let snapshot = branch.machine.capture(AfterCapture::StayFrozen).await.unwrap();
        branch.machine.kill().await;
        let mut guest = rig.restore(&snapshot).await.unwrap();
        assert_eq!(guest.ask(Command::Sum(inherited)).await.unwrap(), inherited.sum_after_write(1));
        assert_eq!(guest.ask(Command::Sum(own)).await.unwrap(), own.sum_after_write(seed));
        guests.push(guest);
    }
    let shared = frames(&guests[0], inherited, 64);
    assert_eq!(shared.len(), 2048);
    assert_eq!(shared, frames(&guests[1], inherited, 64));
    assert!(frames(&guests[0], own, 64).is_disjoint(&frames(&guests[1], own, 64)));
    for guest in guests {
        guest.machine.kill().await;
    }
}

#[tokio::test]
async fn a_capture_of_very_many_scattered_pages_restores() {
    let rig = rig();
    let scattered = Pages { first: 0, count: crate::SCATTERED_PAGES, stride: 2 };
    let between = Pages { first: 1, count: 1024, stride: 2 };
    let mut source = rig.boot(rig.spec(1024)).await.unwrap();
    source.ask(Command::Write(Pages::run(0, 2048), 1)).await.unwrap();
    source.machine.capture(AfterCapture::Resume).await.unwrap();
    source.ask(Command::Write(scattered, 2)).await.unwrap();
    let point = source.machine.fork_point(super::EARLY).await.unwrap();
    let mut child = rig.fork(&point).await.unwrap();
    source.machine.kill().await;
    assert_eq!(child.ask(Command::Sum(scattered)).await.unwrap(), scattered.sum_after_write(2));
    assert_eq!(child.ask(Command::Sum(between)).await.unwrap(), between.sum_after_write(1));
    child.machine.kill().await;
}

#[tokio::test]
async fn a_guest_that_never_stops_writing_is_captured_at_one_instant() {
    let rig = rig();
    let mut source = rig.boot(rig.spec(64)).await.unwrap();
    source.ask(Command::Churn(Pages::run(0, 3 * PAGES_PER_MIB))).await.unwrap();
    for _ in 0..crate::SEQUENCES.min(4) {
        let point = source.machine.fork_point(super::EARLY).await.unwrap();
        let mut early = rig.fork(&point).await.unwrap();
        let mut late = rig.restore(&point.snapshot().await.unwrap()).await.unwrap();
        for child in [&mut early, &mut late] {
            assert_eq!(child.ask(Command::Ping).await.unwrap(), 0, "pages from different instants");
        }
        early.machine.kill().await;
        late.machine.kill().await;
    }
    assert_eq!(source.ask(Command::Ping).await.unwrap(), 0);
    source.machine.kill().await;
}

#[tokio::test]
async fn source_and_children_run_while_the_copy_stands_still() {
    let rig = rig();
    let (pages, some) = (Pages::run(0, 8 * PAGES_PER_MIB), Pages { first: 7, count: 50, stride: 40 });
    let mut source = rig.boot(rig.spec(64)).await.unwrap();
    source.ask(Command::Write(pages, 1)).await.unwrap();
    let writer = HeldWriter::of(source.machine.pid());
    let point = source.machine.fork_point(super::EARLY).await.unwrap();

    source.ask(Command::Write(pages, 2)).await.unwrap();
    let mut child = rig.fork(&point).await.unwrap();
    assert_eq!(child.ask(Command::Sum(some)).await.unwrap(), some.sum_after_write(1));
    // The source's end must not cut the copy short.
    tokio::join!(source.machine.kill(), async move { drop(writer) });
    assert_eq!(child.ask(Command::Sum(pages)).await.unwrap(), pages.sum_after_write(1));
    child.machine.kill().await;
}

#[tokio::test]
async fn a_working_set_is_fetched_ahead_and_changes_nothing() {
    let rig = rig();
    let (read, written) = (Pages::run(0, 500), Pages::run(1000, 500));
    let mut source = rig.boot(rig.spec(64)).await.unwrap();
    source.ask(Command::Write(Pages::run(0, 4000), 1)).await.unwrap();
    let mut snapshot = source.machine.capture(AfterCapture::StayFrozen).await.unwrap();
    source.machine.kill().await;
    let mut trial = rig.restore(&snapshot).await.unwrap();
    trial.ask(Command::Sum(read)).await.unwrap();
    trial.ask(Command::Write(written, 2)).await.unwrap();
    snapshot.working_set = trial.machine.working_set().await.unwrap().into();
    trial.machine.kill().await;
    assert!(snapshot.working_set.written.contains(&(4096 + 1000, 500)), "{:?}", snapshot.working_set);

    let mut guest = rig.restore(&rig.through_manifest(&snapshot).unwrap()).await.unwrap();
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(120);
    while [read, written].iter().any(|pages| frames(&guest, *pages, 64).len() < 500) {
        assert!(std::time::Instant::now() < deadline, "the untouched pages never came");
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    let next = guest.machine.capture(AfterCapture::Resume).await.unwrap();
    assert!(top_layer_on_disk(&next.memory) < MIB / 16);
    assert_eq!(guest.ask(Command::Sum(written)).await.unwrap(), written.sum_after_write(1));
    guest.machine.kill().await;
}

#[tokio::test]
async fn a_long_chain_of_captures_stays_shallow_and_whole() {
    chain(&rig(), 10 * u64::from(crate::SEQUENCES) + 60).await;
}

/// Captures a guest so many times, each after a write to a new page and a new block.
pub async fn chain(rig: &Rig, captures: u64) {
    let mut guest =
        rig.boot(BootSpec { disks: vec![rig.empty_disk(captures).unwrap()], ..rig.spec(32) }).await.unwrap();
    let mut snapshot = guest.machine.capture(AfterCapture::Resume).await.unwrap();
    let pages = Pages::run(0, captures);
    for page in pages.iter() {
        guest.ask(Command::Write(Pages::run(page, 1), 5)).await.unwrap();
        guest.ask(Command::DiskWrite { block: page, count: 1, page }).await.unwrap();
        snapshot = guest.machine.capture(AfterCapture::Resume).await.unwrap();
        assert!(snapshot.memory.len() <= 64 && snapshot.disks[0].len() <= 64);
    }
    for mut guest in [guest, rig.restore(&snapshot).await.unwrap()] {
        assert_eq!(guest.ask(Command::Sum(pages)).await.unwrap(), pages.sum_after_write(5));
        guest.ask(Command::DiskRead { block: 0, count: pages.count, page: 1000 }).await.unwrap();
        assert_eq!(
            guest.ask(Command::Sum(Pages::run(1000, pages.count))).await.unwrap(),
            pages.sum_after_write(5)
        );
        guest.machine.kill().await;
    }
}
