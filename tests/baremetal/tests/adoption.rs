//! A server is killed again and again while it captures and forks, and each next one checks what it adopts.
//!
//! The server is this program, run again with `ROUND` set. It reports on its standard output.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeSet, VecDeque};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use aenv_baremetal::{Command, Guest, Pages, Rig};
use aenv_machine::{AfterCapture, BootSpec};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

const TEST: &str = "whenever_the_server_dies_the_next_has_every_guest_whole";
const PAGES: Pages = Pages::run(0, 2048);
const BLOCKS: u64 = 64;
const STEPS: [&str; 3] = ["capture.journaled", "capture.frozen", "capture.sealed"];
const ROUNDS: u64 = 24;
/// In this round the server only ends what it adopts.
const LAST: u64 = u64::MAX;

/// The sums of the test pages and of the disk.
type Contents = [u64; 2];
/// A child's contents, which never change. The source has none.
type Owner = Option<Contents>;

fn random(round: u64) -> impl FnMut(u64) -> u64 {
    let mut source = TestRng::from_seed(RngAlgorithm::ChaCha, [round.to_le_bytes(); 4].as_flattened());
    move |bound| source.next_u64() % bound
}

async fn contents(guest: &mut Guest) -> Contents {
    let scratch = Pages::run(PAGES.count, BLOCKS);
    guest.ask(Command::DiskRead { block: 0, count: BLOCKS, page: scratch.first }).await.unwrap();
    [guest.ask(Command::Sum(PAGES)).await.unwrap(), guest.ask(Command::Sum(scratch)).await.unwrap()]
}

fn make_adoptable(guest: &mut Guest, owner: Owner) {
    guest.machine.make_adoptable(&owner).unwrap();
    println!("\n+{}", guest.machine.pid());
}

async fn end(guest: Guest) {
    println!("\n-{}", guest.machine.pid());
    guest.machine.kill().await;
}

async fn serve(dir: &Path, round: u64) {
    let rig = Rig::lasting(dir).unwrap();
    let (mut source, mut children, mut below) = (None, VecDeque::new(), random(round));
    let survivors = rig.host.adopt::<Owner>().await.unwrap();
    rig.store.sweep();
    for mut survivor in survivors {
        println!("\n={}", survivor.machine.pid());
        if round == LAST {
            survivor.machine.kill().await;
            continue;
        }
        if survivor.is_frozen {
            survivor.machine.resume().await.unwrap();
        }
        let mut guest = Guest::adopted(survivor.machine, (1 << 40) + round).await.unwrap();
        let found = contents(&mut guest).await;
        assert_eq!(found, survivor.owner.unwrap_or(found));
        // Some are left with the journal that they came with.
        if below(3) > 0 {
            let snapshot = guest.machine.capture(AfterCapture::Resume).await.unwrap();
            let mut copy = rig.restore(&snapshot).await.unwrap();
            assert_eq!(contents(&mut copy).await, found, "its journal has lost something");
            copy.machine.kill().await;
        }
        if survivor.owner.is_some() { children.push_back(guest) } else { source = Some(guest) }
    }
    if round == LAST {
        return rig.store.sync().unwrap();
    }
    if round == 0 {
        let spec = BootSpec { disks: vec![rig.empty_disk(BLOCKS).unwrap()], ..rig.spec(64) };
        make_adoptable(source.insert(rig.boot(spec).await.unwrap()), None);
    }
    let mut source = source.unwrap();
    println!("\nready");
    for seed in round << 32.. {
        let first = below(PAGES.count);
        source.ask(Command::Write(Pages::run(first, below(PAGES.count - first) + 1), seed)).await.unwrap();
        source.ask(Command::DiskWrite { block: below(BLOCKS), count: 1, page: first }).await.unwrap();
        match below(4) {
            0 => drop(source.machine.capture_disks(AfterCapture::Resume).await.unwrap()),
            1 => {
                source.machine.capture(AfterCapture::StayFrozen).await.unwrap();
                source.machine.resume().await.unwrap();
            }
            _ => {
                let expected = contents(&mut source).await;
                // For no children, starting early always pays.
                let mut child = rig.fork(&source.machine.fork_point(0).await.unwrap()).await.unwrap();
                make_adoptable(&mut child, Some(expected));
                aenv_common::failpoint::reach("forked");
                children.push_back(child);
            }
        }
        while children.len() > 2 {
            end(children.pop_front().unwrap()).await;
        }
    }
}

/// Ends every VMM, even after a failure.
struct Node(tempfile::TempDir);

impl Node {
    fn start(&self, round: u64) -> std::process::Child {
        let mut server = std::process::Command::new(std::env::current_exe().unwrap());
        server.args(["--exact", TEST, "--nocapture"]).stdout(Stdio::piped());
        server.env("ROUND", round.to_string()).env("AENV_FAILPOINTS", self.0.path()).spawn().unwrap()
    }

    fn files(&self, dir: &str) -> usize {
        std::fs::read_dir(self.0.path().join(dir)).unwrap().count()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.start(LAST).wait_with_output();
        // The VMMs of dead servers have fallen to this process.
        while let Ok(Some(_)) = rustix::process::wait(rustix::process::WaitOptions::NOHANG) {}
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn whenever_the_server_dies_the_next_has_every_guest_whole() {
    if let Ok(round) = std::env::var("ROUND") {
        return serve(&PathBuf::from(std::env::var_os("AENV_FAILPOINTS").unwrap()), round.parse().unwrap())
            .await;
    }
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).unwrap();
    let (node, mut owed) = (Node(tempfile::tempdir().unwrap()), BTreeSet::new());
    for round in 0..std::env::var("AENV_TEST_ROUNDS").map_or(ROUNDS, |rounds| rounds.parse().unwrap()) {
        let (mut server, mut adopted, mut is_ready) = (node.start(round), BTreeSet::new(), false);
        for line in BufReader::new(server.stdout.take().unwrap()).lines().map(Result::unwrap) {
            match line.split_at_checked(1) {
                Some(("=", pid)) => drop(adopted.insert(pid.to_owned())),
                Some(("+", pid)) => drop((adopted.insert(pid.to_owned()), owed.insert(pid.to_owned()))),
                Some(("-", pid)) => drop(owed.remove(pid)),
                _ if line == "ready" => {
                    is_ready = true;
                    std::thread::sleep(Duration::from_micros(random(round)(60_000)));
                    match STEPS.iter().chain(&["forked"]).nth(round as usize % 6) {
                        Some(step) => std::fs::write(node.0.path().join(step), "kill").unwrap(),
                        None => server.kill().unwrap(),
                    }
                }
                _ => {}
            }
        }
        assert!(server.wait().unwrap().code().is_none() && is_ready, "the server of round {round} failed");
        assert!(owed.is_subset(&adopted), "round {round} adopted {adopted:?} of {owed:?}");
    }
    assert!(node.start(LAST).wait_with_output().unwrap().status.success());
    assert_eq!(["vmms", "store/layers", "store/pending"].map(|dir| node.files(dir)), [0; 3]);
}
