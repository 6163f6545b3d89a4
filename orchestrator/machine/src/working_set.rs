//! Recording which pages a guest uses soon after its start, and fetching them ahead at later starts.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use aenv_store::WorkingSet;
use aenv_vmm_protocol::{PAGE, PageRun, Request};

use crate::error::Context;
use crate::{Error, Machine, blocking};

/// Bounds on each half of a working set. A page fetched for writing costs a sandbox private memory.
const MOST_PAGES_READ: u32 = 64 << 10;
const MOST_PAGES_WRITTEN: u32 = 16 << 10;
const MOST_RUNS: usize = 4096;

impl Machine {
    /// The pages that the guest has used since it was started from a snapshot without a working set.
    pub async fn working_set(&mut self) -> Result<WorkingSet, Error> {
        let (_, written) = self.vmm.written(MOST_RUNS).await?;
        let (pid, address, bytes) = (self.pid(), self.vmm.ram_address, self.vmm.shape.memory_bytes);
        let read = blocking(move || resident(pid, address, bytes).context("read a VMM's page map")).await?;
        Ok(WorkingSet { read: bounded(read, MOST_PAGES_READ), written: bounded(written, MOST_PAGES_WRITTEN) })
    }
}

/// The request that fetches a working set, unless it is empty.
pub fn prefetch(set: &WorkingSet) -> Option<Request> {
    let runs = |runs: &[(u32, u32)]| runs.iter().map(|&(first, count)| PageRun(first, count)).collect();
    (*set != WorkingSet::default())
        .then(|| Request::Prefetch { read: runs(&set.read), write: runs(&set.written) })
}

fn bounded(runs: Vec<PageRun>, mut pages: u32) -> Vec<(u32, u32)> {
    let within_bounds = |PageRun(first, count)| {
        let count = pages.min(count);
        pages -= count;
        (count > 0).then_some((first, count))
    };
    runs.into_iter().take(MOST_RUNS).map_while(within_bounds).collect()
}

/// The pages of a process's range that are in its page tables.
fn resident(pid: u32, address: u64, bytes: u64) -> io::Result<Vec<PageRun>> {
    /// A MiB's worth, which divides every guest's memory.
    const STEP: usize = 256;
    let pagemap = File::open(format!("/proc/{pid}/pagemap"))?;
    let (mut runs, mut entries) = (Vec::<PageRun>::new(), [[0; 8]; STEP]);
    for first in (0..(bytes / PAGE) as u32).step_by(STEP) {
        pagemap.read_exact_at(entries.as_flattened_mut(), (address / PAGE + u64::from(first)) * 8)?;
        for (page, _) in (first..).zip(entries).filter(|(_, entry)| u64::from_ne_bytes(*entry) >> 63 == 1) {
            match runs.last_mut() {
                Some(last) if last.0 + last.1 == page => last.1 += 1,
                _ => runs.push(PageRun(page, 1)),
            }
        }
    }
    Ok(runs)
}
