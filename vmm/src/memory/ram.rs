//! The guest's RAM in the VMM's address space.
//!
//! It is one range, in which an offset is also the offset in a memory layer; the guest sees it with
//! a hole below 4 GiB. Once a guest has started the range is never unmapped, so pointers into it stay
//! valid whatever is mapped over its parts. All of it is `MADV_DONTFORK`, but for a moment when a
//! writer is forked.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use aenv_common::lock;
use aenv_vmm_protocol::{Mapping, PAGE};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use vm_memory::bitmap::Bitmap;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap};

use super::huge_pages::HUGE_PAGE;
use super::page_set::Marks;
use crate::error::{Context, Error};
use crate::layout;

/// Guest memory as devices see it. Their writes through it are tracked, since KVM's log misses them.
pub type GuestMemory = GuestMemoryMmap<Marks>;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);
/// `STACK` means only "no huge pages". With them, one written byte would cost each sibling 2 MiB.
const ZEROS: MapFlags = PRIVATE.union(MapFlags::STACK);

/// Zeros between layers keep their mapping from this length on. With shadow paging, KVM visits every
/// page of a range that is unmapped, touched or not, so a start would grow with the guest's size.
const LONG_GAP: u64 = 16 << 20;

#[derive(Clone)]
pub struct Ram(Arc<Inner>);

struct Inner {
    address: usize,
    bytes: u64,
    guest: GuestMemory,
    freed: Marks,
    /// Each huge page's worth in which something has been mapped over what the guest started with.
    remapped: Mutex<BTreeSet<u64>>,
    /// Where layers have been mapped.
    mapped: Mutex<Vec<Range<u64>>>,
}

/// The numbers of the huge pages that a range touches.
fn huge_pages(offset: u64, len: u64) -> Range<u64> {
    offset / HUGE_PAGE as u64..(offset + len).div_ceil(HUGE_PAGE as u64)
}

/// The ranges that `mappings` cover with the short gaps between them, as far as they come in order.
fn spans(mappings: &[Mapping]) -> impl Iterator<Item = Range<u64>> {
    let mut rest = mappings.iter().filter(|mapping| mapping.1 > 0).peekable();
    std::iter::from_fn(move || {
        let first = rest.peek()?.0;
        let mut span = first..first;
        while let Some(next) = rest.next_if(|next| next.0.saturating_sub(span.end) < LONG_GAP) {
            span.end = span.end.max(next.0.saturating_add(next.1));
        }
        Some(span)
    })
}

/// The same in whatever order they come.
fn covered(mappings: &[Mapping]) -> Vec<Range<u64>> {
    let mut sorted = mappings.to_vec();
    sorted.sort_unstable_by_key(|mapping| mapping.0);
    spans(&sorted).collect()
}

impl Ram {
    pub fn new(bytes: u64) -> Result<Self, Error> {
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let reserved =
            unsafe { mmap_anonymous(std::ptr::null_mut(), bytes as usize + HUGE_PAGE, ACCESS, ZEROS) };
        let address =
            reserved.context("reserve the guest's memory")?.expose_provenance().next_multiple_of(HUGE_PAGE);
        let mut regions = Vec::new();
        let mut start = address;
        for (guest_address, len) in layout::ram_ranges(bytes) {
            let builder = MmapRegionBuilder::new_with_bitmap(len as usize, Marks::for_bytes(len));
            // SAFETY: the region lies in the reservation, which is never unmapped.
            let builder =
                unsafe { builder.with_raw_mmap_pointer(std::ptr::with_exposed_provenance_mut(start)) };
            let region = builder.build().map_err(io::Error::other).context("describe the guest's memory")?;
            regions.extend(GuestRegionMmap::new(region, GuestAddress(guest_address)));
            start += len as usize;
        }
        let guest = GuestMemory::from_regions(regions)
            .map_err(io::Error::other)
            .context("describe the guest's memory")?;
        let (freed, remapped, mapped) = (Marks::for_bytes(bytes), Mutex::default(), Mutex::default());
        let ram = Self(Arc::new(Inner { address, bytes, guest, freed, remapped, mapped }));
        ram.advise(0, bytes, Advice::LinuxDontFork).context("reserve the guest's memory")?;
        Ok(ram)
    }

    pub fn guest(&self) -> &GuestMemory {
        &self.0.guest
    }

    pub fn address(&self) -> usize {
        self.0.address
    }

    pub fn bytes(&self) -> u64 {
        self.0.bytes
    }

    /// The start of a range, if it is whole pages inside the RAM.
    pub(super) fn pointer(&self, offset: u64, len: u64) -> io::Result<*mut c_void> {
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= self.0.bytes);
        if !is_inside || !(offset | len).is_multiple_of(PAGE) {
            return Err(Errno::FAULT.into());
        }
        Ok(std::ptr::with_exposed_provenance_mut(self.0.address + offset as usize))
    }

    /// Gives advice that leaves the range's contents as they are.
    pub fn advise(&self, offset: u64, len: u64, advice: Advice) -> io::Result<()> {
        // SAFETY: the range is guest RAM, which holds no Rust values.
        Ok(unsafe { madvise(self.pointer(offset, len)?, len as usize, advice) }?)
    }

    /// For a cold boot, which shares nothing and fills memory quickly.
    pub fn prefer_huge_pages(&self) {
        let _ = self.advise(0, self.0.bytes, Advice::LinuxHugepage);
    }

    fn map_one(&self, offset: u64, len: u64, source: Option<(&File, u64)>) -> io::Result<()> {
        let (at, len) = (self.pointer(offset, len)?, len as usize);
        // SAFETY: the range is guest RAM, which holds no Rust values.
        let mapped = unsafe {
            match source {
                Some((file, file_offset)) => {
                    mmap(at, len, ACCESS, PRIVATE | MapFlags::FIXED, file, file_offset)
                }
                None => mmap_anonymous(at, len, ACCESS, ZEROS | MapFlags::FIXED),
            }
        };
        Ok(mapped.map(drop)?)
    }

    /// Makes the RAM of a guest that has not started these layers, and zeros elsewhere. A mapping covers
    /// those before it. After an error the RAM must never be used.
    pub fn map(&self, sources: &[File], mappings: &[Mapping]) -> io::Result<()> {
        let former = std::mem::replace(&mut *lock(&self.0.mapped), covered(mappings));
        former.into_iter().try_for_each(|span| self.map_one(span.start, span.end - span.start, None))?;
        // Filling a hole in order takes a third of the time of cutting mappings out of one another.
        for span in spans(mappings) {
            let len = span.end - span.start;
            // SAFETY: nothing refers to the RAM yet, and nothing else can take its place: the other
            // threads are parked, and this one allocates nothing until the holes are filled.
            unsafe { munmap(self.pointer(span.start, len)?, len as usize) }?;
        }
        let mut filled = 0;
        for &Mapping(offset, len, source) in mappings.iter().filter(|mapping| mapping.1 > 0) {
            if (1..LONG_GAP).contains(&offset.saturating_sub(filled)) {
                self.map_one(filled, offset - filled, None)?;
            }
            let find =
                |(index, at): (usize, u64)| sources.get(index).map(|file| (file, at)).ok_or(Errno::BADF);
            self.map_one(offset, len, source.map(find).transpose()?)?;
            filled = filled.max(offset + len);
        }
        self.advise(0, self.0.bytes, Advice::LinuxDontFork)
    }

    /// Gives pages that the guest no longer uses back to the host; they read as zeros from now on.
    /// Merely dropping them would bring back the bytes of the layer beneath.
    pub fn free(&self, address: GuestAddress, len: usize) -> io::Result<()> {
        let slice = self.guest().get_slice(address, len).map_err(|_| Errno::FAULT)?;
        let offset = (slice.ptr_guard().as_ptr().addr() - self.0.address) as u64;
        self.remap(offset, len as u64, None).map(|()| self.0.freed.mark_dirty(offset as usize, len))
    }

    /// Maps part of a layer, or else zeros, over pages of a guest that has started. That is not logged.
    pub fn remap(&self, offset: u64, len: u64, source: Option<(&File, u64)>) -> io::Result<()> {
        self.map_one(offset, len, source)?;
        lock(&self.0.remapped).extend(huge_pages(offset, len));
        // Failing here only makes a fork copy more page tables.
        let _ = self.advise(offset, len, Advice::LinuxDontFork);
        Ok(())
    }

    /// Drops the guest's own copies of these pages, so that it sees those that it started with. False if they are
    /// no longer mapped beneath.
    pub fn revert(&self, offset: u64, len: u64) -> io::Result<bool> {
        let start = self.pointer(offset, len)?;
        if lock(&self.0.remapped).range(huge_pages(offset, len)).next().is_some() {
            return Ok(false);
        }
        // SAFETY: the range is guest RAM, which holds no Rust values.
        unsafe { madvise(start, len as usize, Advice::LinuxDontNeed) }?;
        Ok(true)
    }

    /// Lets `change` write to whole pages of a frozen guest. That is not logged.
    pub fn change<T>(&self, offset: u64, len: u64, change: impl FnOnce(&mut [u8]) -> T) -> io::Result<T> {
        let start = self.pointer(offset, len)?;
        // SAFETY: the range is mapped for ever, and nothing else touches it while the guest is frozen.
        Ok(change(unsafe { std::slice::from_raw_parts_mut(start.cast(), len as usize) }))
    }

    /// Like [`Self::change`], but a page that has these bytes already stays shared.
    pub fn overwrite(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.change(offset, bytes.len() as u64, |present| {
            let pages = present.chunks_mut(PAGE as usize).zip(bytes.chunks(PAGE as usize));
            pages
                .filter(|(page, wanted)| page != wanted)
                .for_each(|(page, wanted)| page.copy_from_slice(wanted));
        })
    }

    /// Like [`Self::overwrite`] with zeros. Only long runs get a mapping, since a process may have only so many.
    pub fn zero(&self, offset: u64, len: u64) -> io::Result<()> {
        if len >= HUGE_PAGE as u64 {
            return self.remap(offset, len, None);
        }
        (offset..offset + len)
            .step_by(PAGE as usize)
            .try_for_each(|page| self.overwrite(page, &[0; PAGE as usize]))
    }

    /// The pages freed since the last call, as words of a bitmap.
    pub fn take_freed(&self) -> impl Iterator<Item = (u32, u64)> + use<'_> {
        self.0.freed.take()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;
    use vm_memory::Bytes;

    use super::*;

    const MIB: u64 = 1 << 20;

    proptest! {
        #[test]
        fn every_page_holds_its_last_mapping_or_zeros(
            parts in prop::collection::vec((0..120u64, 0..4u64, any::<bool>()), 0..12),
            in_order in 0..12usize,
            earlier in prop::collection::vec(0..120u64, 0..6),
        ) {
            let mut parts = parts;
            let sorted = in_order.min(parts.len());
            parts[..sorted].sort();
            let mut file = tempfile::tempfile().unwrap();
            (1..=4).for_each(|byte| file.write_all(&vec![byte; MIB as usize]).unwrap());
            let mut expected = [0; 128];
            let mut mappings = Vec::new();
            for (first, count, is_data) in parts {
                mappings.push(Mapping(first * MIB, count * MIB, is_data.then_some((0, 0))));
                (0..count).for_each(|n| expected[(first + n) as usize] = u8::from(is_data) * (n as u8 + 1));
            }

            let ram = Ram::new(128 * MIB).unwrap();
            let sources = [file];
            let earlier = Vec::from_iter(earlier.into_iter().map(|mib| Mapping(mib * MIB, 4 * MIB, Some((0, 0)))));
            ram.map(&sources, &earlier).unwrap();
            ram.map(&sources, &mappings).unwrap();
            let read = |at| ram.guest().read_obj::<u8>(GuestAddress(at)).unwrap();
            for (mib, byte) in (0..).zip(expected) {
                prop_assert_eq!((read(mib * MIB), read((mib + 1) * MIB - 1)), (byte, byte), "at {} MiB", mib);
            }
        }
    }

    #[test]
    fn long_gaps_are_not_unmapped() {
        let mappings = [0, 2, 40, 1, 41].map(|mib| Mapping(mib * MIB, MIB, None));
        assert_eq!(spans(&mappings).collect::<Vec<_>>(), [0..3 * MIB, 40 * MIB..42 * MIB]);
    }
}
