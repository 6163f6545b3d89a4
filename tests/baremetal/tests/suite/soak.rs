//! Long runs, after which this process, which does a server's part, must hold what it held before.
//!
//! They measure the whole process, so `make soak` runs them one at a time.

use std::fs;
use std::time::{Duration, Instant};

use aenv_baremetal::Rig;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::capture::chain;
use super::model::{Step, World, step};
use super::rig;

/// What the allocator may keep for later.
const SPARE_KIB: u64 = 4 << 10;
/// Idle threads of the runtime end after ten seconds.
const SETTLING: Duration = Duration::from_secs(15);

#[derive(Debug, PartialEq)]
struct Held {
    descriptors: usize,
    threads: usize,
    children: usize,
    files: usize,
}

/// What is held at rest, and the anonymous memory in KiB.
async fn at_rest(rig: &Rig) -> (Held, u64) {
    rig.store.sync().unwrap();
    tokio::time::sleep(SETTLING).await;
    let list = |dir: &std::path::Path| Vec::from_iter(fs::read_dir(dir).unwrap().map(|e| e.unwrap().path()));
    let (threads, store) = (list("/proc/self/task".as_ref()), list(&rig.dir().join("store")));
    let children = |thread: &std::path::PathBuf| fs::read_to_string(thread.join("children")).unwrap();
    let held = Held {
        descriptors: list("/proc/self/fd".as_ref()).len(),
        threads: threads.len(),
        children: threads.iter().map(|thread| children(thread).split_whitespace().count()).sum(),
        files: store.iter().filter(|path| path.is_dir()).map(|dir| list(dir).len()).sum(),
    };
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let memory = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
    (held, memory.unwrap().parse().unwrap())
}

/// A tenth of the work comes first, and starts whatever is made on first use.
async fn soak(amount: u64, work: impl AsyncFn(&Rig, u64)) {
    aenv_common::allocator::give_back_freed_memory();
    let rig = rig();
    work(&rig, amount / 10).await;
    let (before, memory_before) = at_rest(&rig).await;
    let began = Instant::now();
    work(&rig, amount).await;
    let took = began.elapsed();
    let (after, memory_after) = at_rest(&rig).await;
    println!(
        "{amount} in {took:.0?}: {before:?} and {memory_before} KiB; then {after:?} and {memory_after} KiB"
    );
    assert_eq!(after, before);
    assert!(memory_after <= memory_before + SPARE_KIB);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make soak runs it"]
async fn ten_thousand_lifecycle_operations_lose_and_leak_nothing() {
    soak(10_000, async |rig, operations| {
        let (mut world, mut runner, mut done) = (World::new(rig, 2).await, TestRunner::deterministic(), 0);
        let steps = (any::<prop::sample::Index>(), step());
        while done < operations {
            let (which, step) = steps.new_tree(&mut runner).unwrap().current();
            done += u64::from(!matches!(step, Step::Do(_)));
            world.take(which, step).await;
        }
        world.end().await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make soak runs it"]
async fn a_chain_of_a_thousand_captures_loses_and_leaks_nothing() {
    soak(1000, chain).await;
}
