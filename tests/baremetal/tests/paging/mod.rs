//! Paging a running guest out to its layers.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use aenv_baremetal::{Command, Guest, Pages};
use aenv_machine::AfterCapture;

use crate::suite::rig_in;

const WRITTEN: Pages = Pages::run(0, 16 << 10);

fn private_mib(guest: &Guest) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", guest.machine.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

fn maps(guest: &Guest) -> String {
    fs::read_to_string(format!("/proc/{}/maps", guest.machine.pid())).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_guest_that_is_paged_out_holds_next_to_nothing_and_loses_nothing() {
    let rig = rig_in("/var/tmp".as_ref());
    let mut guest = rig.boot(rig.spec(128)).await.unwrap();
    guest.ask(Command::Write(WRITTEN, 1)).await.unwrap();
    assert!(guest.machine.can_page_out() && private_mib(&guest) >= 64);
    guest.machine.page_out(AfterCapture::Resume).await.unwrap();
    assert_eq!(guest.ask(Command::Sum(WRITTEN)).await.unwrap(), WRITTEN.sum_after_write(1));
    assert!(private_mib(&guest) < 4, "{} MiB", private_mib(&guest));
    assert!(!rig_in("/dev/shm".as_ref()).boot(rig.spec(128)).await.unwrap().machine.can_page_out());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_guest_that_writes_all_the_while_misses_none_of_its_writes() {
    let rig = rig_in("/var/tmp".as_ref());
    let mut guest = rig.boot(rig.spec(64)).await.unwrap();
    guest.ask(Command::Churn(Pages { first: 0, count: 3000, stride: 2 })).await.unwrap();
    for _ in 0..40 {
        guest.machine.page_out(AfterCapture::Resume).await.unwrap();
    }
    assert_eq!(guest.ask(Command::Ping).await.unwrap(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn scattered_pages_take_no_more_mappings_than_a_process_may_have() {
    let (rig, pages) = (rig_in("/var/tmp".as_ref()), Pages { first: 0, count: 40_000, stride: 2 });
    let mut guest = rig.boot(rig.spec(512)).await.unwrap();
    guest.ask(Command::Write(pages, 1)).await.unwrap();
    for _ in 0..3 {
        guest.machine.page_out(AfterCapture::StayFrozen).await.unwrap();
    }
    assert!((8000..17_000).contains(&maps(&guest).lines().count()));
    assert_eq!(guest.ask(Command::Sum(pages)).await.unwrap(), pages.sum_after_write(1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_guest_whose_layer_was_damaged_on_the_disk_is_ended_when_it_wakes() {
    let rig = rig_in("/var/tmp".as_ref());
    let mut guest = rig.boot(rig.spec(128)).await.unwrap();
    guest.ask(Command::Write(WRITTEN, 1)).await.unwrap();
    guest.machine.page_out(AfterCapture::StayFrozen).await.unwrap();
    // From then on the layer has its checksums.
    rig.store.sync_layers(&guest.machine.capture(AfterCapture::Resume).await.unwrap().memory).unwrap();
    let layer = maps(&guest).split_whitespace().find(|word| word.ends_with(".lsmt")).unwrap().to_owned();
    let file = fs::File::options().write(true).open(layer).unwrap();
    file.write_all_at(b"rot", 32 << 20).and_then(|()| file.sync_all()).unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    // A check of a layer holds for a second.
    tokio::time::sleep(Duration::from_millis(1100)).await;
    guest.machine.memory_check().pass().await;
    let exit =
        tokio::time::timeout(Duration::from_secs(120), guest.machine.exited()).await.unwrap().to_string();
    assert!(exit.contains("its memory was damaged on the host's disk"), "{exit}");
}
