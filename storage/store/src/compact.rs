//! Keeping stacks shallow, by size tiers: small recent layers are merged often, large old ones seldom.
//!
//! The lowest layer is the template's, which every sandbox shares in the page cache, and is never merged.

use std::sync::Arc;

use crate::error::in_layer;
use crate::home::Home;
use crate::layer::{WeakLayer, ids};
use crate::{Layer, LayerId, PendingLayer, Result, Stack, lock};

/// The depth at which a stack is compacted.
const DEEP: usize = 16;
/// At most this many layers stay as they are, so that the next compaction is some captures away.
const MAX_KEPT: usize = 8;

/// A merge that siblings can share, for as long as one of them uses it.
pub struct Cached {
    of: Vec<LayerId>,
    merged: Vec<WeakLayer>,
}

pub fn compact(home: &Arc<Home>, stack: &[Layer]) -> Result<Option<Stack>> {
    let Some(top) = stack.last().filter(|_| stack.len() >= DEEP) else { return Ok(None) };
    let (kept, rest) =
        stack.split_at(layers_to_keep(&stack.iter().map(Layer::data_bytes).collect::<Vec<_>>()));
    let mut cached = lock(&top.derived().compacted);
    let shared = (cached.as_ref().filter(|cached| cached.of == ids(rest)))
        .and_then(|cached| cached.merged.iter().map(WeakLayer::upgrade).collect());
    let merged = shared.map_or_else(|| merge(home, rest), Ok)?;
    *cached = Some(Cached { of: ids(rest), merged: merged.iter().map(Layer::downgrade).collect() });
    Ok(Some([kept, &merged].concat()))
}

/// Keeps all up to the highest layer that outweighs everything above it.
fn layers_to_keep(sizes: &[u64]) -> usize {
    (1..MAX_KEPT).rfind(|&i| sizes[i] > sizes[i + 1..].iter().sum()).map_or(1, |i| i + 1)
}

fn merge(home: &Arc<Home>, layers: &[Layer]) -> Result<Stack> {
    let readers = layers.iter().map(Layer::reader).collect::<Result<_>>()?;
    let pending = PendingLayer::create(home)?;
    let out = pending.open_writer(false)?;
    aenv_overlaybd::Stack::new(readers)
        .and_then(|stack| stack.compact(&out))
        .map_err(in_layer(pending.path()))?;
    drop(out);
    pending.seal()
}
