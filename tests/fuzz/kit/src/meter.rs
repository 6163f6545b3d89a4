//! Counting what each thread allocates, in any program that links this crate.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// What the thread has allocated less what it has freed, and the most that this has been.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Meter;

#[global_allocator]
static METER: Meter = Meter;

fn count(change: isize) {
    let (held, peak) = HELD.get();
    HELD.set((held.saturating_add(change), peak.max(held.saturating_add(change))));
}

// SAFETY: every call goes on to the system's allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for Meter {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are those that the system's allocator asks for.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: as in `alloc`.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Does `work`, and also gives the most bytes that it held at any moment.
pub fn with_peak_bytes<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let (before, outer_peak) = HELD.get();
    HELD.set((before, before));
    let result = work();
    let (held, peak) = HELD.get();
    HELD.set((held, peak.max(outer_peak)));
    (result, peak.abs_diff(before))
}

/// Does `work`, and panics if it held more than `bytes` at any moment.
pub fn allocating_at_most<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    let (result, peak) = with_peak_bytes(work);
    assert!(peak <= bytes, "{peak} bytes were allocated, of at most {bytes}");
    result
}
