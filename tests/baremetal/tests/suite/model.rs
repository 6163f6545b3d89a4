//! Random sequences of writes, snapshots, forks, pauses and resumes, against a model in which each
//! guest is two arrays. A guest that saw a relative's later write would differ from its model.

use aenv_baremetal::protocol::{fold, stamp};
use aenv_baremetal::{Command, Guest, Pages, Rig};
use aenv_machine::{AfterCapture, BootSpec, Shape};
use aenv_store::Snapshot;
use proptest::prelude::*;
use proptest::sample::Index;

use super::{MIB, rig_in};

const PAGES: u64 = 6000;
const BLOCKS: u64 = 600;
const MOST_GUESTS: usize = 5;

#[derive(Clone, Debug)]
enum Step {
    Do(Command),
    Snapshot,
    Fork(usize),
    PauseAndResume,
    FreezeAndThaw,
    CaptureDisks,
    Restore(Index),
}

fn step() -> impl Strategy<Value = Step> {
    // Small writes are copied while frozen, larger ones by a writer, the largest into huge pages; seed 0 writes zeros.
    let count = prop_oneof![3 => 1..40u64, 2 => 520..700u64, 1 => 1600..1700u64];
    let pages = (0..800u64, count, 1..4u64).prop_map(|(first, count, stride)| Pages { first, count, stride });
    let transfer = || (0..BLOCKS - 100, 1..100u64, 0..PAGES - 100);
    prop_oneof![
        6 => (pages, 0..8u64).prop_map(|(pages, seed)| Step::Do(Command::Write(pages, seed))),
        3 => transfer().prop_map(|(block, count, page)| Step::Do(Command::DiskWrite { block, count, page })),
        3 => transfer().prop_map(|(block, count, page)| Step::Do(Command::DiskRead { block, count, page })),
        1 => transfer().prop_map(|(block, count, _)| Step::Do(Command::DiskZero { block, count })),
        2 => transfer().prop_map(|(_, count, page)| Step::Do(Command::Free { page, count })),
        2 => Just(Step::Snapshot),
        2 => Just(Step::Fork(super::EARLY)),
        1 => Just(Step::Fork(super::LATE)),
        2 => Just(Step::PauseAndResume),
        1 => Just(Step::FreezeAndThaw),
        1 => Just(Step::CaptureDisks),
        1 => any::<Index>().prop_map(Step::Restore),
    ]
}

#[derive(Clone)]
struct Model {
    memory: Vec<u64>,
    disk: Vec<u64>,
}

impl Model {
    fn apply(&mut self, command: Command) {
        let range = |first: u64, count: u64| first as usize..(first + count) as usize;
        match command {
            Command::Write(pages, seed) => {
                pages.iter().for_each(|page| self.memory[page as usize] = stamp(seed, page))
            }
            Command::DiskWrite { block, count, page } => {
                self.disk[range(block, count)].copy_from_slice(&self.memory[range(page, count)]);
            }
            Command::DiskRead { block, count, page } => {
                self.memory[range(page, count)].copy_from_slice(&self.disk[range(block, count)]);
            }
            Command::DiskZero { block, count } => self.disk[range(block, count)].fill(0),
            Command::Free { page, count } => self.memory[range(page, count)].fill(0),
            other => panic!("{other:?} is not modelled"),
        }
    }

    async fn check_and_kill(&self, mut guest: Guest) {
        let sum = |words: &[u64]| words.iter().copied().fold(0, fold);
        assert_eq!(guest.ask(Command::Sum(Pages::run(0, PAGES))).await.unwrap(), sum(&self.memory), "memory");
        assert_eq!(guest.ask(Command::DiskRead { block: 0, count: BLOCKS, page: PAGES }).await.unwrap(), 0);
        assert_eq!(
            guest.ask(Command::Sum(Pages::run(PAGES, BLOCKS))).await.unwrap(),
            sum(&self.disk),
            "disk"
        );
        guest.machine.kill().await;
    }
}

async fn run(rig: Rig, warm: usize, steps: Vec<(Index, Step)>) {
    let shape = Shape { vcpus: 1, memory_bytes: 48 * MIB, drives: 1 };
    rig.host.keep_warm(shape, warm).await.unwrap();
    let first =
        rig.boot(BootSpec { disks: vec![rig.empty_disk(BLOCKS).unwrap()], ..rig.spec(48) }).await.unwrap();
    let mut guests = vec![(first, Model { memory: vec![0; PAGES as usize], disk: vec![0; BLOCKS as usize] })];
    let mut snapshots: Vec<(Snapshot, Model)> = Vec::new();
    for (which, step) in steps {
        let (mut guest, mut model) = guests.remove(which.index(guests.len()));
        match step {
            Step::Do(command) => {
                assert_eq!(guest.ask(command).await.unwrap(), 0);
                model.apply(command);
            }
            Step::Snapshot => {
                snapshots.push((guest.machine.capture(AfterCapture::Resume).await.unwrap(), model.clone()))
            }
            Step::Fork(children) => {
                let point = guest.machine.fork_point(children).await.unwrap();
                let (one, two) = tokio::join!(rig.fork(&point), rig.fork(&point));
                guests.extend([one, two].map(|child| (child.unwrap(), model.clone())));
            }
            Step::PauseAndResume => {
                let paused = guest.machine.capture(AfterCapture::StayFrozen).await.unwrap();
                guest.machine.kill().await;
                rig.store.save("paused", &paused).unwrap();
                guest = rig.restore(&rig.store.load("paused").unwrap()).await.unwrap();
            }
            Step::FreezeAndThaw => {
                guest.machine.capture(AfterCapture::StayFrozen).await.unwrap();
                guest.machine.resume().await.unwrap();
            }
            Step::CaptureDisks => drop(guest.machine.capture_disks(AfterCapture::Resume).await.unwrap()),
            Step::Restore(_) if snapshots.is_empty() => {}
            Step::Restore(which) => {
                let (snapshot, model) = which.get(&snapshots);
                guests.push((rig.restore(snapshot).await.unwrap(), model.clone()));
            }
        }
        guests.push((guest, model));
        while guests.len() > MOST_GUESTS {
            let (guest, model) = guests.remove(0);
            model.check_and_kill(guest).await;
        }
    }
    for (guest, model) in guests {
        model.check_and_kill(guest).await;
    }
    for (snapshot, model) in snapshots {
        model.check_and_kill(rig.restore(&snapshot).await.unwrap()).await;
    }
    rig.host.keep_warm(shape, 0).await.unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: crate::SEQUENCES,
        max_shrink_iters: 20,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn guests_agree_with_the_model(
        steps in prop::collection::vec((any::<Index>(), step()), 30..50),
        store_in_memory: bool,
        warm in 0..3usize,
    ) {
        // A store on tmpfs takes a fork's layer directly; any other gets a copy of it.
        let parent = if store_in_memory { "/dev/shm".into() } else { std::env::temp_dir() };
        tokio::runtime::Runtime::new().unwrap().block_on(async { run(rig_in(&parent), warm, steps).await });
    }
}
