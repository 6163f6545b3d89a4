//! Reading `/proc/PID/pagemap`, which says of each page of a process whether the process has a copy of its own.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::{PAGE, PageRun};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_A_FILE: u64 = 1 << 61;
const PAGES_PER_READ: u64 = 8 << 10;

/// The anonymous pages, in RAM or in swap, of the `bytes` at `address`, which is page 0 of the runs.
pub fn private_runs(pagemap: &File, address: u64, bytes: u64) -> io::Result<Vec<PageRun>> {
    runs(pagemap, address, bytes, |entry| entry & (PRESENT | SWAPPED) != 0 && entry & OF_A_FILE == 0)
}

/// The same for all pages that are mapped.
pub fn present_runs(pagemap: &File, address: u64, bytes: u64) -> io::Result<Vec<PageRun>> {
    runs(pagemap, address, bytes, |entry| entry & PRESENT != 0)
}

fn runs(pagemap: &File, address: u64, bytes: u64, counts: fn(u64) -> bool) -> io::Result<Vec<PageRun>> {
    let (mut runs, mut buffer) = (Vec::<PageRun>::new(), vec![[0; 8]; PAGES_PER_READ as usize]);
    for first in (0..bytes / PAGE).step_by(PAGES_PER_READ as usize) {
        let entries = &mut buffer[..PAGES_PER_READ.min(bytes / PAGE - first) as usize];
        pagemap.read_exact_at(entries.as_flattened_mut(), (address / PAGE + first) * 8)?;
        for (page, entry) in (first as u32..).zip(entries.iter().copied().map(u64::from_ne_bytes)) {
            match runs.last_mut() {
                _ if !counts(entry) => {}
                Some(last) if last.0 + last.1 == page => last.1 += 1,
                _ => runs.push(PageRun(page, 1)),
            }
        }
    }
    Ok(runs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn swapped_pages_count_and_those_of_files_do_not() {
        let file = File::from(rustix::fs::memfd_create("pagemap", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        let entries = [PRESENT, 0, PRESENT, SWAPPED, PRESENT | OF_A_FILE, PRESENT, PRESENT];
        let last = PAGES_PER_READ as u32;
        file.write_all_at(entries.map(u64::to_ne_bytes).as_flattened(), (5 + u64::from(last) - 3) * 8)
            .unwrap();
        let runs = private_runs(&file, 5 * PAGE, (u64::from(last) + 3) * PAGE).unwrap();
        assert_eq!(runs, [PageRun(last - 3, 1), PageRun(last - 1, 2), PageRun(last + 2, 1)]);
    }
}
