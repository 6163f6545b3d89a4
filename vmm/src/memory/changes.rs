//! Which pages have changed: those the guest wrote, those a device wrote for it, and those it freed.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use aenv_vmm_protocol::{EarlyIndex, PAGE};
use kvm_bindings::{kvm_clear_dirty_log, kvm_dirty_log};
use kvm_ioctls::VmFd;
use vm_memory::GuestMemoryBackend;

use super::Ram;
use super::page_set::{PageSet, runs};
use crate::error::{Context, Error};

const KVM_GET_DIRTY_LOG: libc::Ioctl = 0x4010_AE42;
const KVM_CLEAR_DIRTY_LOG: libc::Ioctl = 0xC018_AEC0;

/// A page in both sets is read from memory, where it may or may not be zeros.
#[derive(Default)]
pub struct Changes {
    written: PageSet,
    freed: PageSet,
}

/// KVM's log of the pages that the guest writes. Its buffer is kept, since a new one costs more than the rest of a look.
#[derive(Default)]
pub struct DirtyLog(Vec<u64>);

impl DirtyLog {
    /// Adds what KVM and the devices have logged to `changes`. After an error, what was read is still there.
    pub fn collect(&mut self, changes: &mut Changes, ram: &Ram, vm: &VmFd) -> Result<(), Error> {
        let mut first_word = 0;
        for (slot, region) in (0..).zip(ram.guest().iter()) {
            self.0.resize(region.size().div_ceil(64 * PAGE as usize), 0);
            let mut request = kvm_dirty_log { slot, ..Default::default() };
            request.__bindgen_anon_1.dirty_bitmap = self.0.as_mut_ptr().cast();
            // SAFETY: KVM reads the request, and writes one bit for each of the slot's pages.
            if unsafe { libc::ioctl(vm.as_raw_fd(), KVM_GET_DIRTY_LOG, &raw const request) } < 0 {
                return Err(io::Error::last_os_error()).context("read KVM's dirty log");
            }
            changes.written.add((first_word..).zip(self.0.iter().copied()));
            changes.written.add(region.get_mmap().bitmap().take().map(|(at, word)| (first_word + at, word)));
            first_word += self.0.len() as u32;
        }
        changes.freed.add(ram.take_freed());
        Ok(())
    }

    /// Takes these pages out of KVM's log, which then watches them anew. The guest must have been frozen
    /// since [`Self::collect`]. It is quickest after a fork, which leaves KVM no mappings to protect.
    pub fn restart(&mut self, changes: &Changes, ram: &Ram, vm: &VmFd) {
        let mut first_word = 0;
        for (slot, region) in (0..).zip(ram.guest().iter()) {
            let pages = (region.size() as u64 / PAGE) as u32;
            let in_slot = first_word..first_word + pages.div_ceil(64);
            self.0.clear();
            for (position, word) in changes.written.words().filter(|(position, _)| in_slot.contains(position))
            {
                self.0.resize((position - first_word) as usize, 0);
                self.0.push(word);
            }
            let num_pages = pages.min(64 * self.0.len() as u32);
            let mut request = kvm_clear_dirty_log { slot, num_pages, ..Default::default() };
            request.__bindgen_anon_1.dirty_bitmap = self.0.as_mut_ptr().cast();
            // A failure only puts the pages into the next capture too.
            // SAFETY: KVM reads the request, and one bit for each of `num_pages`.
            unsafe { libc::ioctl(vm.as_raw_fd(), KVM_CLEAR_DIRTY_LOG, &raw const request) };
            first_word = in_slot.end;
        }
    }
}

impl Changes {
    pub fn absorb(&mut self, other: &Self) {
        self.written.add(other.written.words());
        self.freed.add(other.freed.words());
    }

    pub fn add_written(&mut self, pages: impl Iterator<Item = u32>) {
        self.written.add(pages.map(|page| (page / 64, 1 << (page % 64))));
    }

    /// Whether a page has been written or freed.
    pub fn contains(&self, page: u32) -> bool {
        self.written.contains(page) || self.freed.contains(page)
    }

    /// Whether every page of a range has been written.
    pub fn has_written(&self, offset: u64, len: u64) -> bool {
        (offset / PAGE..(offset + len) / PAGE).all(|page| self.written.contains(page as u32))
    }

    /// If the written pages are in more than `most` runs, counts the shortest gaps as written too, unless that would
    /// more than double them.
    pub fn join_runs(&mut self, most: usize) {
        let runs = runs(self.written.words());
        if runs.len() <= most {
            return;
        }
        let mut gaps = Vec::from_iter(runs.windows(2).map(|pair| pair[0].0 + pair[0].1..pair[1].0));
        // Gaps of one length go together, or pages at even distances would still be thousands of runs.
        let longest = gaps.select_nth_unstable_by_key(runs.len() - most - 1, |gap| gap.len()).1.len();
        gaps.retain(|gap| gap.len() <= longest);
        if gaps.iter().map(|gap| gap.len()).sum::<usize>() <= runs.iter().map(|run| run.1 as usize).sum() {
            self.add_written(gaps.into_iter().flatten());
        }
    }

    /// The changes as sorted runs, of which none overlap.
    pub fn index(&self) -> EarlyIndex {
        let only_freed =
            self.freed.words().map(|(position, word)| (position, word & !self.written.word(position)));
        EarlyIndex { written: runs(self.written.words()), freed: runs(only_freed) }
    }
}

#[cfg(test)]
mod tests {
    use aenv_vmm_protocol::PageRun;
    use proptest::prelude::*;

    use super::*;

    fn words() -> impl Strategy<Value = Vec<u64>> {
        prop::collection::vec(prop_oneof![Just(0), Just(u64::MAX), any::<u64>()], 0..6)
    }

    fn changes(written: &[u64], freed: &[u64]) -> Changes {
        let mut changes = Changes::default();
        changes.written.add((0..).zip(written.iter().copied()));
        changes.freed.add((0..).zip(freed.iter().copied()));
        changes
    }

    proptest! {
        #[test]
        fn joining_runs_keeps_every_page_and_at_most_doubles_them(written in words(), most in 1..40usize) {
            let (before, mut after) = (changes(&written, &[]).written, changes(&written, &[]));
            after.join_runs(most);
            let pages = |set: &PageSet| set.words().map(|(_, word)| word.count_ones()).sum::<u32>();
            prop_assert!(before.words().all(|(position, word)| word & !after.written.word(position) == 0));
            prop_assert!(pages(&after.written) <= 2 * pages(&before));
            prop_assert!(after.written == before || after.index().written.len() <= most);
        }

        #[test]
        fn the_index_names_each_changed_page_once(written in words(), freed in words()) {
            let has = |set: &[u64], page: u32| set.get(page as usize / 64).is_some_and(|w| w >> (page % 64) & 1 == 1);
            let pages = |runs: &[PageRun]| runs.iter().flat_map(|run| run.0..run.0 + run.1).collect::<Vec<_>>();
            let index = changes(&written, &freed).index();
            prop_assert_eq!(pages(&index.written), (0..384).filter(|&p| has(&written, p)).collect::<Vec<_>>());
            let only_freed: Vec<_> = (0..384).filter(|&p| has(&freed, p) && !has(&written, p)).collect();
            prop_assert_eq!(pages(&index.freed), only_freed);
            prop_assert!(index.written.windows(2).all(|pair| pair[0].0 + pair[0].1 < pair[1].0));
        }
    }
}
