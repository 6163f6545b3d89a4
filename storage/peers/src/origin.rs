//! A stored layer whose bytes come from its stripes' primaries, or else from the repository.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use aenv_cache::{CHUNK, Origin, Remote};
use aenv_common::in_parallel;

use crate::Peers;
use crate::exchange::STRIPE;

pub struct Shared {
    pub peers: Peers,
    pub layer: Remote,
    pub repository: Arc<dyn Origin>,
}

impl Shared {
    /// `range` lies in one stripe, and starts at a chunk.
    fn ask_primary(&self, range: Range<u64>) -> Option<Vec<u8>> {
        let exchange = self.peers.exchange()?;
        let primary = exchange.primary(&self.layer, range.start / STRIPE)?;
        let checked = exchange.fetch(&primary, &self.layer, range.clone()).and_then(|bytes| {
            let mut chunks = (range.start / CHUNK..).zip(bytes.chunks(CHUNK as usize));
            chunks.try_for_each(|(chunk, bytes)| self.repository.verify(chunk, bytes)).map(|()| bytes)
        });
        checked.inspect_err(|error| primary.shun(error)).ok()
    }
}

impl Origin for Shared {
    fn fetch(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        if self.peers.exchange().is_none() {
            return self.repository.fetch(range);
        }
        let stripes = range.start / STRIPE..range.end.div_ceil(STRIPE);
        let parts =
            stripes.map(|stripe| range.start.max(stripe * STRIPE)..range.end.min((stripe + 1) * STRIPE));
        let fetch =
            |part: Range<u64>| self.ask_primary(part.clone()).map_or_else(|| self.repository.fetch(part), Ok);
        Ok(in_parallel(parts, usize::MAX, fetch)?.concat())
    }

    fn verify(&self, chunk: u64, bytes: &[u8]) -> io::Result<()> {
        self.repository.verify(chunk, bytes)
    }
}
