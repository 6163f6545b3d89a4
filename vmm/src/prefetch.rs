//! Faulting a working set in ahead of the running guest.
//!
//! One call populates many pages for much less than the guest pays to fault on each. It changes no
//! contents, so a wrong guess costs only time and memory. A page fetched for writing goes into the
//! next capture as soon as KVM maps it, so that is left until the guest touches it.

use std::collections::VecDeque;

use aenv_vmm_protocol::PageRun;
use rustix::mm::Advice;

use crate::arch::Platform;
use crate::memory::Ram;

/// Pages in one step. A request from the server waits for one step at most.
const STEP_PAGES: u32 = 256;

#[derive(Default)]
pub struct Prefetch(VecDeque<(PageRun, Advice)>);

impl Prefetch {
    /// Each list is in order.
    pub fn plan(&mut self, read: Vec<PageRun>, write: Vec<PageRun>) {
        self.0.extend(write.iter().map(|run| (*run, Advice::LinuxPopulateWrite)));
        self.0.extend(without(&read, &write).into_iter().map(|run| (run, Advice::LinuxPopulateRead)));
    }

    pub fn is_pending(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn step(&mut self, ram: &Ram, platform: &Platform) {
        let mut budget = STEP_PAGES;
        while budget > 0
            && let Some((run, advice)) = self.0.pop_front()
        {
            let part = PageRun(run.0, run.1.min(budget));
            budget -= part.1;
            if ram.advise(part.offset(), part.bytes(), advice).is_err() {
                continue;
            }
            if let (Some(premapper), Advice::LinuxPopulateRead) = (&platform.premapper, advice) {
                premapper.map(part);
            }
            if part.1 < run.1 {
                self.0.push_front((PageRun(run.0 + part.1, run.1 - part.1), advice));
            }
        }
    }
}

/// The parts of `runs` that are in none of `holes`.
fn without(runs: &[PageRun], holes: &[PageRun]) -> Vec<PageRun> {
    let end = |run: &PageRun| run.0.saturating_add(run.1);
    let mut parts = Vec::new();
    for run in runs {
        let mut start = run.0;
        let reaching = &holes[holes.partition_point(|hole| end(hole) <= run.0)..];
        for hole in reaching.iter().take_while(|hole| hole.0 < end(run)).chain([&PageRun(end(run), 0)]) {
            parts.extend((start < hole.0).then(|| PageRun(start, hole.0 - start)));
            start = start.max(end(hole));
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_cut_runs_at_their_ends_and_in_between() {
        let (runs, holes) = (
            [PageRun(2, 10), PageRun(13, 2), PageRun(20, 1)],
            [PageRun(0, 3), PageRun(5, 1), PageRun(11, 5)],
        );
        assert_eq!(without(&runs, &holes), [PageRun(3, 2), PageRun(6, 5), PageRun(20, 1)]);
    }
}
