//! What a machine is made of, and that all of it survives a capture.

use aenv_baremetal::{Command, Pages, Rig};
use aenv_machine::{AfterCapture, Attachments, BootSpec, Cause, IoLimits, Shape};
use aenv_store::{Layer, MemoryBacking};

use super::{MIB, PAGES_PER_MIB, rig};

#[tokio::test]
async fn a_restored_guest_has_its_memory_and_registers_and_a_new_generation() {
    let rig = rig();
    let mut source = rig.boot(rig.spec(64)).await.unwrap();
    let pages = Pages::run(10, 100);
    source.ask(Command::Write(pages, 7)).await.unwrap();
    source.ask(Command::SwapRegister(0xFEED)).await.unwrap();
    assert_eq!(source.ask(Command::Ping).await.unwrap(), 1);
    let mut unique =
        vec![source.ask(Command::Generation).await.unwrap(), source.ask(Command::Random).await.unwrap()];
    let snapshot = source.machine.capture(AfterCapture::Resume).await.unwrap();
    assert_eq!(source.ask(Command::Generation).await.unwrap(), unique[0]);

    for _ in 0..2 {
        let mut child = rig.restore(&snapshot).await.unwrap();
        assert_eq!(child.ask(Command::Ping).await.unwrap(), 2);
        assert_eq!(child.ask(Command::SwapRegister(1)).await.unwrap(), 0xFEED);
        assert_eq!(child.ask(Command::Sum(pages)).await.unwrap(), pages.sum_after_write(7));
        for command in [Command::Generation, Command::Random] {
            let value = child.ask(command).await.unwrap();
            assert!(!unique.contains(&value), "{command:?} repeated {value:#x}");
            unique.push(value);
        }
        child.machine.kill().await;
    }
    source.machine.kill().await;
}

#[tokio::test]
async fn the_largest_number_of_vcpus_and_memory_beyond_the_hole_are_captured() {
    let rig = rig();
    let mut source = rig.boot(BootSpec { vcpus: 32, ..rig.spec(5 << 10) }).await.unwrap();
    let across_the_hole = Pages::run((3072 - 16) * PAGES_PER_MIB - 50, 100);
    let at_the_top = Pages::run((5120 - 16) * PAGES_PER_MIB - 3, 3);
    for pages in [across_the_hole, at_the_top] {
        source.ask(Command::Write(pages, 3)).await.unwrap();
    }
    let snapshot = source.machine.capture(AfterCapture::StayFrozen).await.unwrap();
    source.machine.kill().await;
    let mut child = rig.restore(&snapshot).await.unwrap();
    for pages in [across_the_hole, at_the_top] {
        assert_eq!(child.ask(Command::Sum(pages)).await.unwrap(), pages.sum_after_write(3));
    }
    child.machine.kill().await;
}

#[tokio::test]
async fn a_guest_that_ends_says_how() {
    let rig = rig();
    for (command, cause) in [(Command::PowerOff, Cause::PowerOff), (Command::Crash, Cause::Reset)] {
        let mut guest = rig.boot(rig.spec(32)).await.unwrap();
        assert!(guest.ask(command).await.is_err());
        assert_eq!(guest.machine.exited().await.cause, cause);
    }
}

#[tokio::test]
async fn a_warm_vmm_starts_a_guest_like_a_new_one() {
    let rig = rig();
    let mut source = rig.boot(rig.spec(32)).await.unwrap();
    source.ask(Command::Ping).await.unwrap();
    let snapshot = source.machine.capture(AfterCapture::StayFrozen).await.unwrap();
    source.machine.kill().await;
    let shape = Shape { vcpus: 1, memory_bytes: 32 * MIB, drives: 0 };
    rig.host.keep_warm(shape, 2).await.unwrap();
    for _ in 0..3 {
        let mut child = rig.restore(&snapshot).await.unwrap();
        assert_eq!(child.ask(Command::Ping).await.unwrap(), 2);
        child.machine.kill().await;
    }
    rig.host.keep_warm(shape, 0).await.unwrap();
}

/// How many of the rig's VMMs have mapped a layer.
fn mappers_of(layer: &Layer) -> usize {
    let maps = std::fs::read_dir("/proc").unwrap().map(|process| process.unwrap().path().join("maps"));
    let maps = maps.filter_map(|path| std::fs::read_to_string(path).ok());
    let name = layer.id().to_string();
    maps.filter(|maps| maps.contains(&name)).count()
}

#[tokio::test]
async fn warm_vmms_map_popular_memory_ahead_show_it_to_no_other_guest_and_let_go_of_it() {
    let rig = Rig::new(&std::env::temp_dir(), MemoryBacking::Files, true).unwrap();
    let (secret, other) = (Pages::run(3000, 100), Pages::run(10, 100));
    let mut snapshots = Vec::new();
    for pages in [secret, other] {
        let mut source = rig.boot(rig.spec(64)).await.unwrap();
        source.ask(Command::Write(pages, 7)).await.unwrap();
        snapshots.push(source.machine.capture(AfterCapture::StayFrozen).await.unwrap());
        source.machine.kill().await;
    }
    let (popular, shape) = (&snapshots[0], Shape { vcpus: 1, memory_bytes: 64 * MIB, drives: 0 });
    let map = rig.store.memory_map(&popular.memory).unwrap();
    for mappers in [0, 1, 1] {
        rig.host.keep_warm(shape, 1).await.unwrap();
        let mut child = rig.restore(popular).await.unwrap();
        assert_eq!(child.ask(Command::Sum(secret)).await.unwrap(), secret.sum_after_write(7));
        child.ask(Command::Write(secret, 8)).await.unwrap();
        child.machine.kill().await;
        rig.host.keep_warm(shape, 1).await.unwrap();
        assert_eq!(mappers_of(&popular.memory[0]), mappers);
    }

    for restores in [true, false] {
        let started = if restores { rig.restore(&snapshots[1]).await } else { rig.boot(rig.spec(64)).await };
        let mut stranger = started.unwrap();
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", stranger.machine.pid())).unwrap();
        assert!(!maps.contains(&popular.memory[0].id().to_string()));
        assert_eq!(stranger.ask(Command::Sum(secret)).await.unwrap(), secret.sum_after_write(0));
        stranger.machine.kill().await;
        rig.host.keep_warm(shape, 1).await.unwrap();
        assert_eq!(mappers_of(&popular.memory[0]), 1);
    }

    drop(map);
    while mappers_of(&popular.memory[0]) > 0 {
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    rig.host.keep_warm(shape, 0).await.unwrap();
}

#[tokio::test]
async fn writes_beyond_the_bound_on_an_upper_fail_in_the_guest_alone() {
    let rig = rig();
    let mut source =
        rig.boot(BootSpec { disks: vec![rig.empty_disk(1024).unwrap()], ..rig.spec(32) }).await.unwrap();
    let snapshot = source.machine.capture(AfterCapture::StayFrozen).await.unwrap();
    source.machine.kill().await;
    let limits = IoLimits { upper_bytes: Some(MIB), ..IoLimits::default() };
    let machine =
        rig.host.restore(&snapshot, Attachments { limits, ..Attachments::default() }).await.unwrap();
    let mut guest = aenv_baremetal::Guest::new(machine);
    let write = |block, count| Command::DiskWrite { block, count, page: 0 };
    assert_eq!(guest.ask(write(0, 256)).await.unwrap(), 0);
    assert_eq!(guest.ask(write(256, 1)).await.unwrap(), 1);
    assert_eq!(guest.ask(write(100, 100)).await.unwrap(), 0, "overwriting takes no room");
    guest.machine.kill().await;
}

#[tokio::test]
async fn every_thread_is_confined_and_a_killed_machine_leaves_nothing() {
    let rig = rig();
    let disks = vec![rig.empty_disk(16).unwrap()];
    let guest = rig.boot(BootSpec { vcpus: 2, disks, ..rig.spec(32) }).await.unwrap();
    let process = format!("/proc/{}", guest.machine.pid());
    let mut threads = 0;
    for task in std::fs::read_dir(format!("{process}/task")).unwrap() {
        let status = std::fs::read_to_string(task.unwrap().path().join("status")).unwrap();
        assert!(status.contains("Seccomp:\t2") && status.contains("CapEff:\t0000000000000000"), "{status}");
        threads += 1;
    }
    assert!(threads >= 4);
    let limits = std::fs::read_to_string(format!("{process}/limits")).unwrap();
    let file_size = limits.lines().find_map(|line| line.strip_prefix("Max file size")).unwrap();
    assert_eq!(file_size.split_whitespace().nth(1), Some(&*(128 * MIB).to_string()));
    assert!(
        std::fs::read_to_string("/proc/thread-self/status").unwrap().contains("Uid:\t0\t0\t0\t0\nGid:\t0\t")
    );
    guest.machine.kill().await;
    assert!(!std::fs::exists(process).unwrap());
    rig.store.sync().unwrap();
    for dir in ["pending", "layers"] {
        assert_eq!(std::fs::read_dir(rig.dir().join("store").join(dir)).unwrap().count(), 0, "{dir}");
    }
}
