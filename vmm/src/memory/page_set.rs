//! Sets of pages: one that threads mark as they write, and one whose size follows its members.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use aenv_vmm_protocol::{PAGE, PageRun};
use vm_memory::bitmap::{Bitmap, RefSlice, WithBitmapSlice};

/// The words of a bitmap that are not zero, by their positions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PageSet(BTreeMap<u32, u64>);

impl PageSet {
    pub fn words(&self) -> impl DoubleEndedIterator<Item = (u32, u64)> + use<'_> {
        self.0.iter().map(|(position, word)| (*position, *word))
    }

    pub fn add(&mut self, words: impl IntoIterator<Item = (u32, u64)>) {
        for (position, word) in words.into_iter().filter(|(_, word)| *word != 0) {
            *self.0.entry(position).or_default() |= word;
        }
    }

    pub fn word(&self, position: u32) -> u64 {
        self.0.get(&position).copied().unwrap_or(0)
    }

    pub fn contains(&self, page: u32) -> bool {
        self.word(page / 64) >> (page % 64) & 1 == 1
    }
}

/// The pages of `words`, which are in order, as sorted runs that do not touch.
pub fn runs(words: impl Iterator<Item = (u32, u64)>) -> Vec<PageRun> {
    let mut runs: Vec<PageRun> = Vec::new();
    for (position, mut word) in words {
        while word != 0 {
            let skipped = word.trailing_zeros();
            let (first, count) = (64 * position + skipped, (word >> skipped).trailing_ones());
            word &= u64::MAX.checked_shl(skipped + count).unwrap_or(0);
            match runs.last_mut() {
                Some(last) if last.0 + last.1 == first => last.1 += count,
                _ => runs.push(PageRun(first, count)),
            }
        }
    }
    runs
}

/// One bit for each page. `vm-memory` has one too, but emptying that takes a locked instruction for every word.
#[derive(Debug, Default)]
pub struct Marks(Vec<AtomicU64>);

impl Marks {
    pub fn for_bytes(bytes: u64) -> Self {
        Self((0..bytes.div_ceil(64 * PAGE)).map(|_| AtomicU64::new(0)).collect())
    }

    /// Empties it, and gives the words that were not zero, with their positions.
    pub fn take(&self) -> impl Iterator<Item = (u32, u64)> + use<'_> {
        let marked = (0..).zip(&self.0).filter(|(_, word)| word.load(Ordering::Relaxed) != 0);
        marked.map(|(position, word)| (position, word.swap(0, Ordering::SeqCst)))
    }
}

impl<'a> WithBitmapSlice<'a> for Marks {
    type S = RefSlice<'a, Self>;
}

impl Bitmap for Marks {
    fn mark_dirty(&self, offset: usize, len: usize) {
        let end = if len == 0 { 0 } else { offset.saturating_add(len).div_ceil(PAGE as usize) };
        for page in offset / PAGE as usize..end.min(64 * self.0.len()) {
            self.0[page / 64].fetch_or(1 << (page % 64), Ordering::SeqCst);
        }
    }

    fn dirty_at(&self, offset: usize) -> bool {
        let page = offset / PAGE as usize;
        self.0.get(page / 64).is_some_and(|word| word.load(Ordering::SeqCst) >> (page % 64) & 1 == 1)
    }

    fn slice_at(&self, offset: usize) -> RefSlice<'_, Self> {
        RefSlice::new(self, offset)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_write_marks_exactly_the_pages_that_it_touches(offset in 0..600_000usize, len in 0..300_000usize) {
            let marks = Marks::for_bytes(128 * PAGE);
            marks.mark_dirty(offset, len);
            let touched = |page: &u32| (offset..offset + len).step_by(64).chain((offset..offset + len).last()).any(|at| at / 4096 == *page as usize);
            let marked = runs(marks.take()).into_iter().flat_map(|run| run.0..run.0 + run.1);
            prop_assert_eq!(Vec::from_iter(marked), Vec::from_iter((0..128).filter(touched)));
            prop_assert_eq!(marks.take().count(), 0);
        }
    }
}
