//! Faulting a working set in ahead of the running guest.
//!
//! One call populates many pages for much less than the guest pays to fault on each. It changes no
//! contents, so a wrong guess costs only time and memory. A page fetched for writing goes into the
//! next capture even if the guest never writes it, since KVM maps it writable.

use std::collections::VecDeque;

use aenv_vmm_protocol::PageRun;
use rustix::mm::Advice;

use super::Ram;
use crate::arch::Platform;

/// Pages in one step. A request from the server waits for one step at most.
const STEP_PAGES: u32 = 256;

#[derive(Default)]
pub struct Prefetch(VecDeque<(PageRun, Advice)>);

impl Prefetch {
    pub fn plan(&mut self, read: Vec<PageRun>, write: Vec<PageRun>) {
        self.0.extend(write.into_iter().map(|run| (run, Advice::LinuxPopulateWrite)));
        self.0.extend(read.into_iter().map(|run| (run, Advice::LinuxPopulateRead)));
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
            if let Some(premapper) = &platform.premapper {
                premapper.map(part);
            }
            if part.1 < run.1 {
                self.0.push_front((PageRun(run.0 + part.1, run.1 - part.1), advice));
            }
        }
    }
}
