//! Rewinds in place: what goes back besides memory and disks, which `model` covers, and what a failure leaves.

use std::os::unix::fs::FileExt;

use aenv_baremetal::protocol::stamp;
use aenv_baremetal::{Command, Guest, Pages};
use aenv_machine::{AfterCapture, BootSpec};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{PAGES_PER_MIB, rig};

const PAGES: Pages = Pages::run(0, 4 * PAGES_PER_MIB);
const CONTROL_PORT: u32 = 1;

async fn write(guest: &mut Guest, seed: u64) {
    assert_eq!(guest.ask(Command::Write(PAGES, seed)).await.unwrap(), 0);
}

#[tokio::test]
async fn registers_devices_and_the_clock_go_back_in_the_same_process() {
    let rig = rig();
    let spec = BootSpec { vcpus: 2, disks: vec![rig.empty_disk(8).unwrap()], ..rig.spec(64) };
    let mut guest = rig.boot(spec).await.unwrap();
    guest.ask(Command::SwapRegister(7)).await.unwrap();
    let target = guest.machine.capture(AfterCapture::Resume).await.unwrap();
    let (pid, mut generations) = (guest.machine.pid(), vec![guest.ask(Command::Generation).await.unwrap()]);
    for _ in 0..3 {
        // The target has set up no disk.
        assert_eq!(guest.ask(Command::DiskWrite { block: 0, count: 1, page: 0 }).await.unwrap(), 0);
        assert_eq!(guest.ask(Command::SwapRegister(8)).await.unwrap(), 7);
        assert_eq!(guest.ask(Command::Ping).await.unwrap(), 1);
        assert!(guest.rewind(&target).await.unwrap());
        let generation = guest.ask(Command::Generation).await.unwrap();
        assert!(!generations.contains(&generation) && guest.machine.pid() == pid);
        generations.push(generation);
    }
    // A fresh start shows what the counter should do. It must have run on for longer before both than since.
    let mut waited = std::time::Duration::from_millis(100);
    loop {
        tokio::time::sleep(waited).await;
        let (before, began) = (guest.ask(Command::Clock).await.unwrap(), std::time::Instant::now());
        assert!(guest.rewind(&target).await.unwrap());
        let after = guest.ask(Command::Clock).await.unwrap();
        let started = rig.restore(&target).await.unwrap().ask(Command::Clock).await.unwrap();
        if began.elapsed() < waited / 2 {
            // Under PVM it goes back in neither case, since ring 3 reads the host's counter.
            return assert_eq!(after < before, started < before, "{after} and {started} after {before}");
        }
        waited *= 2;
    }
}

#[tokio::test]
async fn kvm_forgets_the_page_tables_that_it_has_seen() {
    let rig = rig();
    let mut guest = rig.boot(rig.spec(64)).await.unwrap();
    write(&mut guest, 1).await;
    let mut branches = Vec::new();
    let start = guest.machine.capture(AfterCapture::Resume).await.unwrap();
    for huge_page in [0, 1] {
        assert!(guest.rewind(&start).await.unwrap());
        assert_eq!(guest.ask(Command::Alias(huge_page)).await.unwrap(), stamp(1, 512 * huge_page));
        branches.push(guest.machine.capture(AfterCapture::Resume).await.unwrap());
    }
    for huge_page in [0, 1, 0] {
        assert!(guest.rewind(&branches[huge_page as usize]).await.unwrap());
        assert_eq!(guest.ask(Command::Alias(9)).await.unwrap(), stamp(1, 512 * huge_page));
    }
}

#[tokio::test]
async fn streams_and_dialers_from_before_reach_nothing() {
    let rig = rig();
    let mut guest = rig.boot(rig.spec(64)).await.unwrap();
    let (dialer, mut answer) = (guest.machine.dialer(), String::new());
    let mut open = dialer.connect(CONTROL_PORT).await.unwrap();
    let target = guest.machine.capture(AfterCapture::StayFrozen).await.unwrap();
    let mut waiting = dialer.connect(CONTROL_PORT).await.unwrap();
    waiting.write_all(b"\n").await.unwrap();
    assert!(guest.rewind(&target).await.unwrap());

    for stream in [&mut open, &mut waiting] {
        assert_eq!(stream.read_to_string(&mut answer).await.unwrap_or(0), 0);
    }
    assert!(dialer.connect(CONTROL_PORT).await.is_err());
    let mut new = guest.machine.dialer().connect(CONTROL_PORT).await.unwrap();
    new.write_all(b"\n").await.unwrap();
    new.read_to_string(&mut answer).await.unwrap();
    assert!(answer.contains("ready"), "{answer}");
}

#[tokio::test]
async fn a_snapshot_of_another_boot_or_of_disks_alone_is_refused() {
    let rig = rig();
    let (mut guest, mut other) =
        (rig.boot(rig.spec(64)).await.unwrap(), rig.boot(rig.spec(64)).await.unwrap());
    write(&mut guest, 1).await;
    guest.machine.capture(AfterCapture::Resume).await.unwrap();
    let of_disks = guest.machine.capture_disks(AfterCapture::Resume).await.unwrap();
    for target in [other.machine.capture(AfterCapture::Resume).await.unwrap(), of_disks] {
        assert!(!guest.rewind(&target).await.unwrap());
    }
    assert_eq!(guest.ask(Command::Sum(PAGES)).await.unwrap(), PAGES.sum_after_write(1));
}

#[tokio::test]
async fn a_guest_that_meets_a_damaged_page_halfway_never_runs_again() {
    let rig = rig();
    let mut guest = rig.boot(rig.spec(64)).await.unwrap();
    write(&mut guest, 1).await;
    let target = guest.machine.capture(AfterCapture::Resume).await.unwrap();
    rig.store.sync_layers(target.layers()).unwrap();
    write(&mut guest, 2).await;
    let plan = guest.machine.plan_rewind(&target, Default::default()).await.unwrap().unwrap();
    let layer = &target.memory[0];
    let last =
        layer.index().unwrap().extents().iter().filter_map(|it| Some(it.data? + it.len - 1)).max().unwrap();
    std::fs::File::options().write(true).open(layer.path()).unwrap().write_all_at(b"!", last - 2048).unwrap();

    let error = guest.machine.rewind(plan, &()).await.unwrap_err().to_string();
    assert!(error.contains("the memory to put back is unusable"), "{error}");
    guest.machine.resume().await.unwrap();
    let answer = tokio::time::timeout(std::time::Duration::from_millis(500), guest.ask(Command::Ping)).await;
    assert!(answer.is_err());
}
