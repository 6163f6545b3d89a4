//! Which pages have changed: those the guest wrote, those a device wrote for it, and those it freed.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use aenv_vmm_protocol::{EarlyIndex, PAGE, PageRun};
use kvm_bindings::kvm_clear_dirty_log;
use kvm_ioctls::VmFd;
use vm_memory::GuestMemoryBackend;

use super::Ram;
use crate::error::{Context, Error};

const KVM_CLEAR_DIRTY_LOG: libc::Ioctl = 0xC018_AEC0;

/// One bit a page, in two sets. A page in both is read from memory, where it may or may not be zeros.
#[derive(Default)]
pub struct Changes {
    written: Vec<u64>,
    freed: Vec<u64>,
}

impl Changes {
    /// Takes in what KVM and the devices have logged. After an error, what was read is still here.
    pub fn collect(&mut self, ram: &Ram, vm: &VmFd) -> Result<(), Error> {
        let mut first_word = 0;
        for (slot, region) in (0..).zip(ram.guest().iter()) {
            let by_guest = vm.get_dirty_log(slot, region.size()).context("read KVM's dirty log")?;
            merge(&mut self.written, first_word, &by_guest);
            merge(&mut self.written, first_word, &region.get_mmap().bitmap().get_and_reset());
            first_word += by_guest.len();
        }
        merge(&mut self.freed, 0, &ram.take_freed());
        Ok(())
    }

    /// Takes these pages out of KVM's log, which then watches them anew. The guest must have been frozen
    /// since [`Self::collect`]. It is quickest after a fork, which leaves KVM no mappings to protect.
    pub fn restart_log(&mut self, ram: &Ram, vm: &VmFd) {
        let mut rest = self.written.as_mut_slice();
        for (slot, region) in (0..).zip(ram.guest().iter()) {
            let num_pages = (region.size() as u64 / PAGE) as u32;
            let Some(words) = rest.split_off_mut(..num_pages.div_ceil(64) as usize) else { return };
            let mut request = kvm_clear_dirty_log { slot, num_pages, ..Default::default() };
            request.__bindgen_anon_1.dirty_bitmap = words.as_mut_ptr().cast();
            // A failure only puts the pages into the next capture too.
            // SAFETY: KVM reads the request, and one bit for each of the slot's pages.
            unsafe { libc::ioctl(vm.as_raw_fd(), KVM_CLEAR_DIRTY_LOG, &raw const request) };
        }
    }

    pub fn absorb(&mut self, other: &Self) {
        merge(&mut self.written, 0, &other.written);
        merge(&mut self.freed, 0, &other.freed);
    }

    /// The changes as sorted runs, of which none overlap.
    pub fn index(&self) -> EarlyIndex {
        let written = self.written.iter().copied().chain(std::iter::repeat(0));
        let only_freed = self.freed.iter().zip(written).map(|(freed, written)| freed & !written);
        EarlyIndex { written: runs(self.written.iter().copied()), freed: runs(only_freed) }
    }
}

fn merge(set: &mut Vec<u64>, first_word: usize, words: &[u64]) {
    set.resize(set.len().max(first_word + words.len()), 0);
    set[first_word..].iter_mut().zip(words).for_each(|(into, word)| *into |= word);
}

fn runs(words: impl Iterator<Item = u64>) -> Vec<PageRun> {
    let mut runs: Vec<PageRun> = Vec::new();
    for (first_page, mut word) in (0..).step_by(64).zip(words) {
        while word != 0 {
            let skipped = word.trailing_zeros();
            let count = (word >> skipped).trailing_ones();
            word &= u64::MAX.checked_shl(skipped + count).unwrap_or(0);
            match runs.last_mut() {
                Some(last) if last.0 + last.1 == first_page + skipped => last.1 += count,
                _ => runs.push(PageRun(first_page + skipped, count)),
            }
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn words() -> impl Strategy<Value = Vec<u64>> {
        prop::collection::vec(prop_oneof![Just(0), Just(u64::MAX), any::<u64>()], 0..6)
    }

    proptest! {
        #[test]
        fn the_index_names_each_changed_page_once(written in words(), freed in words()) {
            let has = |set: &[u64], page: u32| set.get(page as usize / 64).is_some_and(|w| w >> (page % 64) & 1 == 1);
            let pages = |runs: &[PageRun]| runs.iter().flat_map(|run| run.0..run.0 + run.1).collect::<Vec<_>>();
            let index = Changes { written: written.clone(), freed: freed.clone() }.index();
            prop_assert_eq!(pages(&index.written), (0..384).filter(|&p| has(&written, p)).collect::<Vec<_>>());
            let only_freed: Vec<_> = (0..384).filter(|&p| has(&freed, p) && !has(&written, p)).collect();
            prop_assert_eq!(pages(&index.freed), only_freed);
            prop_assert!(index.written.windows(2).all(|pair| pair[0].0 + pair[0].1 < pair[1].0));
        }
    }
}
