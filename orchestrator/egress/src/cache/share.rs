//! How much of the cache one guest holds. What is being read or fetched cannot make room, so a guest that asks for much
//! and reads nothing would otherwise keep all others out.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// One guest's.
#[derive(Clone)]
pub struct Share {
    pub(super) held: Arc<AtomicU64>,
    pub(super) bound: u64,
}

/// One request's part of a share, which is given back when this is dropped.
pub struct Hold {
    share: Share,
    bytes: AtomicU64,
}

impl Share {
    pub(super) fn hold(&self) -> Arc<Hold> {
        Arc::new(Hold { share: self.clone(), bytes: AtomicU64::new(0) })
    }
}

impl Hold {
    /// Says whether the guest is still within its share. Either way the bytes count, until this is dropped.
    pub fn grow_to(&self, bytes: u64) -> bool {
        let bytes = bytes.min(self.share.bound + 1);
        let more = bytes.saturating_sub(self.bytes.fetch_max(bytes, Relaxed));
        self.share.held.fetch_add(more, Relaxed) + more <= self.share.bound
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.share.held.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}
