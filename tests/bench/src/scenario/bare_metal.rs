//! Starts, captures, forks and rewinds of the bare-metal guest.

use std::time::{Duration, Instant};

use aenv_baremetal::{Command, Pages};
use anyhow::{Result, ensure};
use futures_util::future::try_join_all;

use super::{Children, Dirty, Stage};
use crate::vmm::{Guest, Vmm};
use crate::warm::{settle, warm_free_memory};

const PAGES_PER_MIB: u64 = 256;
const WORKING_SET: Pages = Pages::run(0, 32 * PAGES_PER_MIB);
/// Warmed beyond what a sample copies, for page tables and the like.
const SPARE_MIB: u64 = 128;
/// Beyond the working set.
const CHANGED: Pages = Pages::run(32 * PAGES_PER_MIB, PAGES_PER_MIB);

impl Dirty {
    fn pages(self) -> Pages {
        Pages { first: 0, count: self.mib * PAGES_PER_MIB, stride: self.stride }
    }
}

pub(super) async fn expect(guest: &mut impl Guest, command: Command, expected: u64) -> Result<()> {
    let answer = guest.ask(command).await?;
    ensure!(answer == expected, "the guest answered {command:?} with {answer}, not {expected}");
    Ok(())
}

fn verify(pages: Pages, seed: u64, samples: u64, sampler: u64) -> Command {
    Command::Verify { pages, seed, samples, sampler }
}

/// Captures again and again, each time after writing another MiB, apart from all the others.
async fn capture_often<V: Vmm>(vmm: &V, guest: &mut V::Guest, times: u64) -> Result<()> {
    for time in 0..times {
        expect(guest, Command::Write(Pages::run((16 + 2 * time) * PAGES_PER_MIB, PAGES_PER_MIB), 9), 0)
            .await?;
        vmm.capture(guest).await?;
    }
    Ok(())
}

/// A guest that has answered one ping.
pub async fn template<V: Vmm>(vmm: &V, memory_mib: u64, earlier_captures: u64) -> Result<V::Snapshot> {
    let mut guest = vmm.boot(memory_mib).await?;
    capture_often(vmm, &mut guest, earlier_captures).await?;
    expect(&mut guest, Command::Ping, 1).await?;
    vmm.snapshot(guest).await
}

pub async fn template_with_working_set<V: Vmm>(vmm: &V) -> Result<V::Snapshot> {
    let mut guest = vmm.boot(2048).await?;
    expect(&mut guest, Command::Write(WORKING_SET, 1), 0).await?;
    let mut snapshot = vmm.snapshot(guest).await?;
    let mut trial = vmm.start(&snapshot).await?;
    expect(&mut trial, Command::Write(WORKING_SET, 2), 0).await?;
    vmm.learn(&mut snapshot, &mut trial).await?;
    trial.stop().await?;
    Ok(snapshot)
}

async fn start_and_ask<V: Vmm>(
    vmm: &V,
    from: &V::Snapshot,
    is_warm: bool,
    command: Command,
    answer: u64,
) -> Result<(V::Guest, Duration)> {
    vmm.warm_up(from, is_warm.into()).await?;
    warm_free_memory(SPARE_MIB)?;
    settle().await;
    let began = Instant::now();
    let mut guest = vmm.start(from).await?;
    expect(&mut guest, command, answer).await?;
    Ok((guest, began.elapsed()))
}

pub async fn start<V: Vmm>(vmm: &V, from: &V::Snapshot, is_warm: bool) -> Result<Duration> {
    let (guest, time) = start_and_ask(vmm, from, is_warm, Command::Ping, 2).await?;
    guest.stop().await?;
    Ok(time)
}

pub async fn start_and_touch<V: Vmm>(vmm: &V, from: &V::Snapshot) -> Result<Duration> {
    let (mut guest, time) = start_and_ask(vmm, from, true, Command::Write(WORKING_SET, 3), 0).await?;
    expect(&mut guest, Command::Sum(WORKING_SET), WORKING_SET.sum_after_write(3)).await?;
    guest.stop().await?;
    Ok(time)
}

pub async fn capture<V: Vmm>(
    vmm: &V,
    from: &V::Snapshot,
    earlier_captures: u64,
    dirty: Dirty,
    stage: Stage,
) -> Result<Duration> {
    let mut guest = vmm.start(from).await?;
    capture_often(vmm, &mut guest, earlier_captures).await?;
    expect(&mut guest, Command::Write(dirty.pages(), 1), 0).await?;
    vmm.warm_up(from, 0).await?;
    warm_free_memory(dirty.mib + SPARE_MIB)?;
    settle().await;
    let times = vmm.capture(&mut guest).await?;
    let began = Instant::now();
    let (time, seed) = match stage {
        Stage::Freeze => (times.frozen, 1),
        Stage::Complete => (times.complete, 1),
        Stage::Rewrite => {
            expect(&mut guest, Command::Write(dirty.pages(), 2), 0).await.map(|()| (began.elapsed(), 2))?
        }
    };
    expect(&mut guest, verify(dirty.pages(), seed, 1000, 0), 0).await?;
    guest.stop().await?;
    Ok(time)
}

/// The guest answers as in a start, with a count that it has in its memory; or with the sum of its working set.
pub async fn rewind<V: Vmm>(vmm: &V, from: &V::Snapshot, reads_again: bool) -> Result<Duration> {
    let (written, question, answer) = match reads_again {
        true => (
            Pages::run(0, WORKING_SET.count + CHANGED.count),
            Command::Sum(WORKING_SET),
            WORKING_SET.sum_after_write(1),
        ),
        false => (CHANGED, Command::Ping, 2),
    };
    let mut guest = vmm.start(from).await?;
    expect(&mut guest, Command::Write(written, 1), 0).await?;
    let mark = vmm.mark(&mut guest, from).await?;
    expect(&mut guest, question, answer).await?;
    expect(&mut guest, Command::Write(CHANGED, 2), 0).await?;
    vmm.warm_up(from, 1).await?;
    warm_free_memory(SPARE_MIB)?;
    settle().await;
    let began = Instant::now();
    let replaced = vmm.rewind(&mut guest, &mark).await?;
    expect(&mut guest, question, answer).await?;
    let time = began.elapsed();
    expect(&mut guest, Command::Sum(written), written.sum_after_write(1)).await?;
    try_join_all(replaced.into_iter().chain([guest]).map(Guest::stop)).await?;
    Ok(time)
}

/// Each child checks its own random pages.
pub async fn fork<V: Vmm>(
    vmm: &V,
    from: &V::Snapshot,
    dirty: Dirty,
    Children { count: children, samples }: Children,
    may_start_early: bool,
) -> Result<Duration> {
    let announced = if may_start_early { children as usize } else { usize::MAX };
    let mut source = vmm.start(from).await?;
    expect(&mut source, Command::Write(dirty.pages(), 1), 0).await?;
    let plan = vmm.plan_fork(from).await?;
    vmm.warm_up(from, children as usize).await?;
    warm_free_memory(dirty.mib * dirty.stride + SPARE_MIB)?;
    settle().await;
    let began = Instant::now();
    let start_child = vmm.fork(&mut source, plan, announced).await?;
    let checked_child = async |sampler| {
        let mut child = start_child().await?;
        expect(&mut child, verify(dirty.pages(), 1, samples, sampler), 0).await.map(|()| child)
    };
    let children = try_join_all((1..=children).map(checked_child)).await?;
    let time = began.elapsed();
    try_join_all(children.into_iter().chain([source]).map(Guest::stop)).await?;
    Ok(time)
}
