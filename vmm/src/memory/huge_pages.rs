//! Backing a layer on tmpfs with huge pages, whatever the mount's own setting.
//!
//! Most of the cost of writing to tmpfs is taking its pages one by one. `MADV_COLLAPSE` takes 512 at
//! once. They read as zeros until they are written, so no child may have mapped the file.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

pub const HUGE_PAGE: usize = 2 << 20;
/// About what it costs to take a huge page's worth of small ones.
const SMALL_PAGES_TIME: Duration = Duration::from_millis(1);

/// A mapping of a file, which exists only to be advised.
pub struct HugePages<'a> {
    file: &'a File,
    reserved: *mut c_void,
    reserved_bytes: usize,
    /// Starts with some credit, so that one slow page does not end it.
    time_saved: Duration,
}

impl<'a> HugePages<'a> {
    pub fn of(file: &'a File, len: u64) -> io::Result<Self> {
        let reserved_bytes = len as usize + HUGE_PAGE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let reserved = unsafe {
            mmap_anonymous(std::ptr::null_mut(), reserved_bytes, ProtFlags::empty(), MapFlags::PRIVATE)
        }?;
        let this = Self { file, reserved, reserved_bytes, time_saved: 8 * SMALL_PAGES_TIME };
        // SAFETY: it replaces only part of the reservation.
        unsafe {
            mmap(this.at(0), len as usize, ProtFlags::READ, MapFlags::SHARED | MapFlags::FIXED, file, 0)
        }?;
        Ok(this)
    }

    fn at(&self, offset: u64) -> *mut c_void {
        self.reserved.map_addr(|start| start.next_multiple_of(HUGE_PAGE) + offset as usize)
    }

    /// Gives one huge page to the part of the file that starts at `offset`, and is still unwritten.
    /// Returns whether the next is worth asking for: not if the host has none, or is slow to find them.
    pub fn allocate(&mut self, offset: u64) -> bool {
        let began = Instant::now();
        // The kernel collapses no range that is all hole.
        let has_page = self.file.write_all_at(&[0], offset).is_ok();
        // SAFETY: the advice changes no contents.
        let is_huge =
            has_page && unsafe { libc::madvise(self.at(offset), HUGE_PAGE, libc::MADV_COLLAPSE) } == 0;
        self.time_saved = (self.time_saved + SMALL_PAGES_TIME).saturating_sub(began.elapsed());
        is_huge && !self.time_saved.is_zero()
    }
}

impl Drop for HugePages<'_> {
    fn drop(&mut self) {
        // SAFETY: nothing points into the reservation.
        let _ = unsafe { munmap(self.reserved, self.reserved_bytes) };
    }
}
