//! Random sequences of writes, snapshots, forks, rewinds, pauses and resumes, against a model in which each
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
const MOST_SNAPSHOTS: usize = 16;
const SHAPE: Shape = Shape { vcpus: 1, memory_bytes: 48 * MIB, drives: 1 };

#[derive(Clone, Debug)]
pub enum Step {
    Do(Command),
    Snapshot,
    Fork(usize),
    PauseAndResume,
    FreezeAndThaw,
    CaptureDisks,
    /// With a write that races it.
    PageOut(Pages, bool),
    Restore(Index),
    Rewind(Index),
}

pub fn step() -> impl Strategy<Value = Step> {
    // Small writes are copied while frozen, larger ones by a writer, the largest into huge pages; seed 0 writes zeros.
    let count = prop_oneof![3 => 1..40u64, 2 => 520..700u64, 1 => 1600..1700u64];
    let pages = (0..800u64, count, 1..4u64).prop_map(|(first, count, stride)| Pages { first, count, stride });
    let page_out =
        (pages.clone(), any::<bool>()).prop_map(|(pages, is_frozen)| Step::PageOut(pages, is_frozen));
    let transfer = || (0..BLOCKS - 100, 1..100u64, 0..PAGES - 100);
    prop_oneof![
        6 => (pages, 0..8u64).prop_map(|(pages, seed)| Step::Do(Command::Write(pages, seed))),
        3 => transfer().prop_map(|(block, count, page)| Step::Do(Command::DiskWrite { block, count, page })),
        3 => transfer().prop_map(|(block, count, page)| Step::Do(Command::DiskRead { block, count, page })),
        1 => transfer().prop_map(|(block, count, _)| Step::Do(Command::DiskZero { block, count })),
        2 => transfer().prop_map(|(_, count, page)| Step::Do(Command::Free { page, count })),
        4 => Just(Step::Snapshot),
        4 => any::<Index>().prop_map(Step::Rewind),
        2 => Just(Step::Fork(super::EARLY)),
        1 => Just(Step::Fork(super::LATE)),
        2 => Just(Step::PauseAndResume),
        1 => Just(Step::FreezeAndThaw),
        1 => Just(Step::CaptureDisks),
        3 => page_out,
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

/// Guests and snapshots, each beside its model. Each is checked when it leaves.
pub struct World<'a> {
    rig: &'a Rig,
    guests: Vec<(Guest, Model)>,
    snapshots: Vec<(Snapshot, Model)>,
}

impl<'a> World<'a> {
    pub async fn new(rig: &'a Rig, warm: usize) -> Self {
        rig.host.keep_warm(SHAPE, warm).await.unwrap();
        let spec = BootSpec { disks: vec![rig.empty_disk(BLOCKS).unwrap()], ..rig.spec(48) };
        let model = Model { memory: vec![0; PAGES as usize], disk: vec![0; BLOCKS as usize] };
        Self { rig, guests: vec![(rig.boot(spec).await.unwrap(), model)], snapshots: Vec::new() }
    }

    pub async fn take(&mut self, which: Index, step: Step) {
        let Self { rig, guests, snapshots } = self;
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
                guest = rig.restore(&rig.through_manifest(&paused).unwrap()).await.unwrap();
            }
            Step::FreezeAndThaw => {
                guest.machine.capture(AfterCapture::StayFrozen).await.unwrap();
                guest.machine.resume().await.unwrap();
            }
            Step::CaptureDisks => drop(guest.machine.capture_disks(AfterCapture::Resume).await.unwrap()),
            Step::PageOut(pages, is_frozen) => {
                let meanwhile = if is_frozen { AfterCapture::StayFrozen } else { AfterCapture::Resume };
                let write = Command::Write(pages, 77);
                let (answer, paged_out) =
                    guest.ask_during(write, async |it| it.page_out(meanwhile).await).await;
                assert_eq!((answer.unwrap(), paged_out.unwrap()), (0, ()));
                model.apply(write);
                if is_frozen {
                    guest.machine.page_in().await.unwrap();
                }
            }
            Step::Restore(_) | Step::Rewind(_) if snapshots.is_empty() => {}
            Step::Rewind(which) => {
                let (snapshot, then) = which.get(snapshots);
                assert!(guest.rewind(snapshot).await.unwrap());
                model = then.clone();
            }
            Step::Restore(which) => {
                let (snapshot, model) = which.get(snapshots);
                guests.push((rig.restore(snapshot).await.unwrap(), model.clone()));
            }
        }
        guests.push((guest, model));
        self.check_all_but(MOST_GUESTS, MOST_SNAPSHOTS).await;
    }

    /// Checks and ends the oldest guests and snapshots, until so many are left.
    async fn check_all_but(&mut self, guests: usize, snapshots: usize) {
        while self.guests.len() > guests {
            let (guest, model) = self.guests.remove(0);
            model.check_and_kill(guest).await;
        }
        while self.snapshots.len() > snapshots {
            let (snapshot, model) = self.snapshots.remove(0);
            model.check_and_kill(self.rig.restore(&snapshot).await.unwrap()).await;
        }
    }

    pub async fn end(mut self) {
        self.check_all_but(0, 0).await;
        self.rig.host.keep_warm(SHAPE, 0).await.unwrap();
    }
}

/// Sequences that stay with one guest for longer, and so reach deep stacks, and rewind across their compactions.
fn search_step() -> impl Strategy<Value = Step> {
    let stays =
        |step: &Step| matches!(step, Step::Do(_) | Step::Snapshot | Step::Rewind(_) | Step::PageOut(..));
    prop_oneof![20 => step().prop_filter("it starts a guest", stays), 5 => Just(Step::Snapshot), 1 => step()]
}

/// `make test-full` asks for thousands.
fn search_cases() -> u32 {
    std::env::var("AENV_REWIND_SEQUENCES").map_or(2 * crate::SEQUENCES, |count| count.parse().unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: search_cases(),
        max_shrink_iters: 20,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn rewound_guests_agree_with_the_model(
        earlier_captures in prop_oneof![3 => Just(0), 1 => 12..18u64],
        steps in prop::collection::vec((any::<Index>(), search_step()), 10..30),
    ) {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let rig = rig_in("/dev/shm".as_ref());
            let mut world = World::new(&rig, 0).await;
            for n in 0..earlier_captures {
                world.take(steps[0].0, Step::Do(Command::Write(Pages::run(7 * n, 9), 9 + n))).await;
                world.take(steps[0].0, Step::Do(Command::DiskWrite { block: n, count: 2, page: 7 * n })).await;
                world.take(steps[0].0, Step::Snapshot).await;
            }
            for (which, step) in steps {
                world.take(which, step).await;
            }
            // Only the latest is started: it holds whatever a rewind before it got wrong.
            world.snapshots.drain(..world.snapshots.len().saturating_sub(1));
            world.end().await;
        });
    }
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
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let rig = rig_in(&parent);
            let mut world = World::new(&rig, warm).await;
            for (which, step) in steps {
                world.take(which, step).await;
            }
            world.end().await;
        });
    }
}
