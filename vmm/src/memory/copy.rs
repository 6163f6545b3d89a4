//! Copying changed pages into a memory layer.
//!
//! Every changed page has its place in the file before any is copied, so children can map the layer
//! early and ask for pages out of order. Pages of zeros stay holes, and become zero extents.
//! Memory must not change meanwhile: the guest is frozen, or this is a forked writer. For the
//! writer's sake nothing allocates after [`LayerCopy::new`].

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use aenv_overlaybd::{DATA_START, Extent, write_header, write_index};
use aenv_vmm_protocol::{EarlyIndex, PAGE, PageRun};

use super::Ram;
use super::huge_pages::{HUGE_PAGE, HugePages};

/// Pages in one write. Waiting children are served between writes.
const BATCH_PAGES: u32 = 64;
/// Fewer zero pages than this are stored as data: cutting an extent costs every start two mappings.
const SHORTEST_ZERO_RUN: u32 = 16;
/// From here on a run is worth the padding that aligns it.
const SHORTEST_ALIGNED_RUN_BYTES: u64 = 16 << 20;

/// The pages that a layer's file gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Paging {
    Small,
    /// For a tmpfs file that no child maps before it is whole.
    Huge,
    /// Children also map long runs a huge page at a time. That would blur a template's working set.
    HugeAndAligned,
}

pub struct LayerCopy<'a> {
    source: Source<'a>,
    freed: &'a [PageRun],
    extents: Vec<Extent>,
    wants_huge_pages: bool,
}

/// The changed pages and their places in the file.
pub struct Source<'a> {
    ram: &'a Ram,
    runs: &'a [PageRun],
    /// The file offset of each run, then of the end of the data.
    places: Vec<u64>,
    file: File,
}

impl<'a> Source<'a> {
    fn bytes(&self, run: PageRun) -> io::Result<&'a [u8]> {
        let start = self.ram.pointer(run.offset(), run.bytes())?;
        // SAFETY: the range is mapped for ever, and nothing writes to it during a copy.
        Ok(unsafe { std::slice::from_raw_parts(start.cast(), run.bytes() as usize) })
    }

    /// Writes one page ahead of its turn. A page that is not part of the layer is left alone.
    pub fn write_page(&self, page: u32) -> io::Result<()> {
        let position = self.runs.partition_point(|run| run.0 + run.1 <= page);
        let Some(run) = self.runs.get(position).filter(|run| run.0 <= page) else { return Ok(()) };
        let bytes = self.bytes(PageRun(page, 1))?;
        // If the kernel finds the source absent, children see the page as zeros until it has tried again.
        std::hint::black_box(bytes[0]);
        self.file.write_all_at(bytes, self.places[position] + u64::from(page - run.0) * PAGE)
    }

    /// Visits in order the parts that lie in `range` of the file, each with its place unless it is zeros.
    fn classify(
        &self,
        range: Range<u64>,
        mut visit: impl FnMut(PageRun, Option<u64>) -> io::Result<()>,
    ) -> io::Result<()> {
        let skipped = self.places[1..].partition_point(|end| *end <= range.start);
        let overlapping = self.runs[skipped..].iter().zip(&self.places[skipped..]);
        for (run, &place) in overlapping.take_while(|(_, place)| **place < range.end) {
            let page_at = |at: u64| run.0 + (at.saturating_sub(place).min(run.bytes()) / PAGE) as u32;
            let (first, end) = (page_at(range.start), page_at(range.end));
            let mut page = first;
            while page < end {
                let zeros = self.leading_zero_pages(PageRun(page, end - page))?;
                let is_hole = zeros >= SHORTEST_ZERO_RUN || zeros == end - first;
                let part = PageRun(page, if is_hole { zeros } else { (zeros + 1).min(end - page) });
                visit(part, (!is_hole).then_some(place + u64::from(page - run.0) * PAGE))?;
                page += part.1;
            }
        }
        Ok(())
    }

    fn has_no_hole(&self, range: Range<u64>) -> io::Result<bool> {
        let mut is_whole = true;
        self.classify(range, |_, place| {
            is_whole &= place.is_some();
            Ok(())
        })?;
        Ok(is_whole)
    }

    /// How many pages at the start of `run` are zeros.
    fn leading_zero_pages(&self, run: PageRun) -> io::Result<u32> {
        let is_zeros =
            |page: &&[u8]| page.chunks(64).all(|line| line.iter().fold(0, |all, byte| all | byte) == 0);
        Ok(self.bytes(run)?.chunks(PAGE as usize).take_while(is_zeros).count() as u32)
    }
}

impl<'a> LayerCopy<'a> {
    pub fn new(ram: &'a Ram, index: &'a EarlyIndex, file: File, paging: Paging) -> io::Result<Self> {
        let mut places = Vec::with_capacity(index.written.len() + 1);
        let mut end = DATA_START;
        for run in &index.written {
            if paging == Paging::HugeAndAligned && run.bytes() >= SHORTEST_ALIGNED_RUN_BYTES {
                end += run.offset().wrapping_sub(end) % HUGE_PAGE as u64;
            }
            places.push(end);
            end += run.bytes();
        }
        places.push(end);
        // Children may map the file at once, and must fault on a missing page, not past its end.
        file.set_len(end)?;
        let most_cuts = 2 * ((end / PAGE) as usize / SHORTEST_ZERO_RUN as usize + end as usize / HUGE_PAGE);
        let extents = Vec::with_capacity(index.written.len() + index.freed.len() + most_cuts);
        Ok(Self {
            source: Source { ram, runs: &index.written, places, file },
            freed: &index.freed,
            extents,
            wants_huge_pages: paging != Paging::Small,
        })
    }

    pub fn runs(&self) -> &'a [PageRun] {
        self.source.runs
    }

    pub fn pages(&self) -> u64 {
        (self.data_end() - DATA_START) / PAGE
    }

    fn data_end(&self) -> u64 {
        self.source.places.last().copied().unwrap_or(DATA_START)
    }

    /// Writes the whole layer, calling `between` around each write.
    pub fn run(&mut self, mut between: impl FnMut(&Source) -> io::Result<()>) -> io::Result<()> {
        let data_end = self.data_end();
        let Self { source, extents, wants_huge_pages, .. } = self;
        let mut huge_pages = wants_huge_pages.then(|| HugePages::of(&source.file, data_end).ok()).flatten();
        let mut batch = Batch::new();
        between(source)?;
        for start in (0..data_end).step_by(HUGE_PAGE) {
            let chunk = start..start + HUGE_PAGE as u64;
            if chunk.end <= data_end && huge_pages.is_some() && source.has_no_hole(chunk.clone())? {
                huge_pages.take_if(|huge_pages| !huge_pages.allocate(start));
            }
            source.classify(chunk, |part, place| {
                extend(extents, part, place);
                let Some(file_offset) = place else { return Ok(()) };
                if !batch.takes(file_offset) {
                    batch.write(&source.file).and_then(|()| between(source))?;
                }
                batch.add(file_offset, source, part)
            })?;
            batch.write(&source.file).and_then(|()| between(source))?;
        }
        drop(huge_pages);
        let zeros = |run: &PageRun| Extent { offset: run.offset(), len: run.bytes(), data: None };
        self.extents.extend(self.freed.iter().map(zeros));
        self.extents.sort_unstable_by_key(|extent| extent.offset);
        let Source { file, ram, .. } = &self.source;
        write_header(file, ram.bytes())?;
        write_index(file, ram.bytes(), self.data_end(), self.extents.iter().copied())
    }
}

impl AsFd for LayerCopy<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.source.file.as_fd()
    }
}

fn extend(extents: &mut Vec<Extent>, part: PageRun, data: Option<u64>) {
    match extents.last_mut() {
        Some(last) if last.offset + last.len == part.offset() && last.data.is_some() == data.is_some() => {
            last.len += part.bytes();
        }
        _ => extents.push(Extent { offset: part.offset(), len: part.bytes(), data }),
    }
}

/// Parts of memory that follow one another in the file.
struct Batch<'a> {
    parts: [IoSlice<'a>; BATCH_PAGES as usize],
    count: usize,
    /// The pages in the last part, which the next may continue.
    last: PageRun,
    start: u64,
    end: u64,
}

impl<'a> Batch<'a> {
    fn new() -> Self {
        Self { parts: [IoSlice::new(&[]); _], count: 0, last: PageRun(0, 0), start: 0, end: 0 }
    }

    fn takes(&self, file_offset: u64) -> bool {
        self.count == 0 || (file_offset == self.end && self.end - self.start < u64::from(BATCH_PAGES) * PAGE)
    }

    fn add(&mut self, file_offset: u64, source: &Source<'a>, part: PageRun) -> io::Result<()> {
        if self.count == 0 {
            self.start = file_offset;
        }
        if self.count > 0 && self.last.0 + self.last.1 == part.0 {
            self.last.1 += part.1;
        } else {
            self.last = part;
            self.count += 1;
        }
        self.parts[self.count - 1] = IoSlice::new(source.bytes(self.last)?);
        self.end = file_offset + part.bytes();
        Ok(())
    }

    fn write(&mut self, file: &File) -> io::Result<()> {
        let mut parts = &mut self.parts[..std::mem::take(&mut self.count)];
        while !parts.is_empty() {
            // SAFETY: `IoSlice` has the layout of `iovec`, and the slices outlive the call.
            let written = unsafe {
                let fd = file.as_raw_fd();
                libc::pwritev(
                    fd,
                    parts.as_ptr().cast(),
                    parts.len() as libc::c_int,
                    self.start as libc::off_t,
                )
            };
            let written = usize::try_from(written).map_err(|_| io::Error::last_os_error())?;
            IoSlice::advance_slices(&mut parts, written);
            self.start += written as u64;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use aenv_overlaybd::LayerIndex;
    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    #[test]
    fn long_runs_of_zeros_and_freed_pages_are_stored_without_data() {
        let ram = Ram::new(16 << 20).unwrap();
        for page in (10..110).chain([115, 200, 300]) {
            ram.guest().write_obj(page, GuestAddress(page * PAGE + 4088)).unwrap();
        }
        let written = vec![PageRun(10, 191), PageRun(250, 1), PageRun(300, 1)];
        let index = EarlyIndex { written, freed: vec![PageRun(0, 4), PageRun(512, 512)] };
        let file = tempfile::tempfile().unwrap();
        let mut copy = LayerCopy::new(&ram, &index, file.try_clone().unwrap(), Paging::Huge).unwrap();
        let capacity = copy.extents.capacity();
        copy.run(|source| source.write_page(200)).unwrap();
        assert_eq!(copy.extents.capacity(), capacity);

        let layer = LayerIndex::read(&file).unwrap();
        let found: Vec<_> =
            layer.extents().iter().map(|e| (e.offset / PAGE, e.len / PAGE, e.data.is_some())).collect();
        let expected = [
            (0, 4, false),
            (10, 106, true),
            (116, 84, false),
            (200, 1, true),
            (250, 1, false),
            (300, 1, true),
        ];
        assert_eq!(found, [&expected[..], &[(512, 512, false)]].concat());
        for extent in layer.extents() {
            let (mut stored, mut live) = (vec![0; extent.len as usize], vec![1; extent.len as usize]);
            if let Some(file_offset) = extent.data {
                file.read_exact_at(&mut stored, file_offset).unwrap();
            }
            ram.guest().read_slice(&mut live, GuestAddress(extent.offset)).unwrap();
            assert!(stored == live);
        }
    }
}
