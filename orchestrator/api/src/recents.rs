//! What the node has started sandboxes from lately, and so has the layers of. Gateways place by it.

use std::collections::VecDeque;
use std::sync::Mutex;

use aenv_cluster::wire::hash;
use aenv_common::lock;
use aenv_types::Name;

const REMEMBERED: usize = 256;

/// Stands for an ID, a name with any tag, or an image.
pub fn affinity(reference: &str) -> u64 {
    Name::parse(reference).map_or_else(|_| hash(reference), |name| hash(&name.stem))
}

/// Latest first.
#[derive(Default)]
pub(crate) struct Recents(Mutex<VecDeque<u64>>);

impl Recents {
    pub fn note(&self, affinity: u64) {
        let mut recents = lock(&self.0);
        recents.retain(|other| *other != affinity);
        recents.push_front(affinity);
        recents.truncate(REMEMBERED);
    }

    pub fn all(&self) -> Vec<u64> {
        lock(&self.0).iter().copied().collect()
    }
}
