//! Low descriptor numbers, through which a child gets what it needs.
//!
//! A child copies its parent's table up to the highest number that it uses. New descriptors get high numbers in a
//! parent that has thousands open, and copying and closing all those would take milliseconds.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use rustix::io::{DupFlags, dup3};

/// Three standard streams and three cgroups, for each of eight starts at once.
const COUNT: usize = 6 * 8;

/// Each slot is a copy of `filler` while it is free.
pub struct Slots {
    filler: OwnedFd,
    free: Mutex<Vec<OwnedFd>>,
}

/// A descriptor's copy in a slot, or the descriptor itself if none was free.
pub struct Lowered<'a> {
    slots: &'a Slots,
    original: BorrowedFd<'a>,
    slot: Option<OwnedFd>,
}

impl Slots {
    pub fn reserve(filler: BorrowedFd<'_>) -> io::Result<Self> {
        let free = (0..COUNT).map(|_| filler.try_clone_to_owned()).collect::<io::Result<Vec<_>>>()?;
        Ok(Self { filler: filler.try_clone_to_owned()?, free: free.into() })
    }

    pub fn lower<'a>(&'a self, original: BorrowedFd<'a>) -> Lowered<'a> {
        let slot = self.free.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let slot = slot.and_then(|mut slot| dup3(original, &mut slot, DupFlags::CLOEXEC).ok().map(|()| slot));
        Lowered { slots: self, original, slot }
    }
}

impl AsFd for Lowered<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.slot.as_ref().map_or(self.original, OwnedFd::as_fd)
    }
}

impl Drop for Lowered<'_> {
    fn drop(&mut self) {
        if let Some(mut slot) = self.slot.take()
            && dup3(&self.slots.filler, &mut slot, DupFlags::CLOEXEC).is_ok()
        {
            self.slots.free.lock().unwrap_or_else(PoisonError::into_inner).push(slot);
        }
    }
}
