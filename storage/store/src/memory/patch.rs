//! Working out how to turn a running guest's memory into that of another stack.
//!
//! Only what the guest has changed, and what lies in layers that the two stacks do not share, can differ. So the
//! cost follows those, and not the size of the layers beneath.

use std::fs::File;
use std::ops::Range;

use aenv_overlaybd::{LayerIndex, MARGIN};

use super::Mapping;
use crate::difference::{Ranges, differing_ranges, merged, shared_depth};
use crate::{Layer, Result};

/// What to put into a guest's memory.
#[derive(Default)]
pub struct MemoryPatch {
    /// Read-only files or devices, each with the checksums that its reads must pass.
    pub sources: Vec<(File, Option<File>)>,
    /// The layer that each source is.
    pub layers: Vec<Layer>,
    /// Disjoint ranges. Each says whether its bytes are also those that the guest started with.
    pub parts: Vec<(Mapping, bool)>,
}

impl MemoryPatch {
    /// For a guest whose memory is `present` but for the ranges `changed`, and that mapped `started` when it started,
    /// if that is known. Blocks.
    pub fn new(
        present: &[Layer],
        mut changed: Ranges,
        started: Option<&[Layer]>,
        target: &[Layer],
    ) -> Result<Self> {
        changed.extend(differing_ranges(present, target)?);
        let shared = started.map_or(0, |started| shared_depth(started, target));
        let mut patch = Self::default();
        let mut beneath = patch.take_from(&target[shared..], merged(changed), false)?;
        let mut hidden = if started.is_none() { std::mem::take(&mut beneath) } else { Ranges::new() };
        for layer in started.map_or(&[][..], |started| &started[shared..]) {
            beneath = cut(&beneath, &*layer.index()?, |range, _| hidden.push(range));
        }
        for (ranges, is_as_started) in [(merged(hidden), false), (beneath, true)] {
            let zeros = patch.take_from(&target[..shared], ranges, is_as_started)?;
            patch.parts.extend(zeros.into_iter().map(|range| (mapping(range, None), is_as_started)));
        }
        Ok(patch)
    }

    /// Adds what `stack` has of `ranges`, and gives the rest.
    fn take_from(&mut self, stack: &[Layer], mut ranges: Ranges, is_as_started: bool) -> Result<Ranges> {
        for layer in stack.iter().rev() {
            if ranges.is_empty() {
                break;
            }
            let mut found = Vec::new();
            ranges = cut(&ranges, &*layer.index()?, |range, data| found.push((range, data)));
            let (position, mut start) = (self.sources.len(), 0);
            if found.iter().any(|(_, data)| data.is_some()) {
                let (file, is_device) = layer.open_either()?;
                start = if is_device { MARGIN } else { 0 };
                self.sources.push((file, if is_device { None } else { layer.open_checksums()? }));
                self.layers.push(layer.clone());
            }
            let source = |data: Option<u64>| data.map(|at| (position, start + at));
            self.parts
                .extend(found.into_iter().map(|(range, data)| (mapping(range, source(data)), is_as_started)));
        }
        Ok(ranges)
    }
}

fn mapping(range: Range<u64>, source: Option<(usize, u64)>) -> Mapping {
    Mapping { offset: range.start, len: range.end - range.start, source }
}

/// Reports each part of `ranges` that a layer has, with the place of its data, and gives the other parts.
fn cut(ranges: &[Range<u64>], index: &LayerIndex, mut found: impl FnMut(Range<u64>, Option<u64>)) -> Ranges {
    let (extents, mut rest) = (index.extents(), Ranges::new());
    for &Range { mut start, end } in ranges {
        let reaching = &extents[extents.partition_point(|extent| extent.end() <= start)..];
        for extent in reaching.iter().take_while(|extent| extent.offset < end) {
            let part = start.max(extent.offset)..end.min(extent.end());
            rest.extend((start < part.start).then_some(start..part.start));
            start = part.end;
            found(part.clone(), extent.data.map(|at| at + part.start - extent.offset));
        }
        rest.extend((start < end).then_some(start..end));
    }
    rest
}
