//! Keeping stacks shallow, by size tiers: small recent layers are merged often, large old ones seldom.
//!
//! The lowest layer is the template's, which every sandbox shares in the page cache, and is never merged.
//! An image's layers below that, which many templates share, are neither merged nor counted.

use std::sync::Arc;

use aenv_common::lock;

use crate::error::in_layer;
use crate::layer::StoreDir;
use crate::layer::{WeakLayer, ids};
use crate::{Layer, LayerId, PendingLayer, Result, Stack};

/// The depth at which a stack is compacted.
const DEEP: usize = 16;
/// At most this many layers stay as they are, so that the next compaction is some captures away.
const MAX_KEPT: usize = 8;

/// A merge that siblings can share, for as long as one of them uses it.
struct Cached {
    of: Vec<LayerId>,
    merged: Vec<WeakLayer>,
}

pub fn compact(root: &Arc<StoreDir>, stack: &[Layer]) -> Result<Option<Stack>> {
    let Some(top) = stack.last() else { return Ok(None) };
    let is_of_image = |layer: &&Layer| {
        layer.virtual_size() != top.virtual_size() || layer.remote().is_some_and(|copy| copy.origin.is_some())
    };
    let shared = stack.iter().take_while(is_of_image).count();
    let sizes: Vec<u64> = stack[shared..].iter().map(Layer::data_bytes).collect();
    if sizes.len() < DEEP {
        return Ok(None);
    }
    let (kept, rest) = stack.split_at(shared + layers_to_keep(&sizes));
    let mut cached = lock(&top.derived().compacted);
    let shared = (cached
        .as_ref()
        .and_then(|cached| cached.downcast_ref::<Cached>())
        .filter(|cached| cached.of == ids(rest)))
    .and_then(|cached| cached.merged.iter().map(WeakLayer::upgrade).collect());
    let merged = shared.map_or_else(|| merge(root, rest), Ok)?;
    *cached = Some(Box::new(Cached { of: ids(rest), merged: merged.iter().map(Layer::downgrade).collect() }));
    Ok(Some([kept, &merged].concat()))
}

/// Keeps all up to the highest layer that outweighs everything above it.
fn layers_to_keep(sizes: &[u64]) -> usize {
    (1..MAX_KEPT).rfind(|&i| sizes[i] > sizes[i + 1..].iter().sum()).map_or(1, |i| i + 1)
}

fn merge(root: &Arc<StoreDir>, layers: &[Layer]) -> Result<Stack> {
    let readers = layers.iter().map(Layer::reader).collect::<Result<_>>()?;
    let pending = PendingLayer::create(root)?;
    let out = pending.open_writer(false)?;
    aenv_overlaybd::Stack::new(readers)
        .and_then(|stack| stack.compact(&out))
        .map_err(in_layer(pending.path()))?;
    drop(out);
    pending.seal()
}
