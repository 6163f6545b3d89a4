//! An origin that counts the bytes that it sends. The benchmark uses it too.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aenv_cache::Origin;

pub struct Counted(pub Arc<dyn Origin>, pub Arc<AtomicU64>);

impl Origin for Counted {
    fn fetch(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        self.1.fetch_add(range.end - range.start, Ordering::Relaxed);
        self.0.fetch(range)
    }

    fn verify(&self, chunk: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.verify(chunk, bytes)
    }
}
