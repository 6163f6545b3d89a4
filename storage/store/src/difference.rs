//! Where two stacks can differ, which their indexes tell without any data being read.

use std::ops::Range;

use crate::{Layer, Result};

pub(crate) type Ranges = Vec<Range<u64>>;

pub(crate) fn shared_depth(one: &[Layer], other: &[Layer]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}

/// The bytes that lie in layers which two stacks do not share. Blocks.
pub fn differing_ranges(one: &[Layer], other: &[Layer]) -> Result<Ranges> {
    let (shared, mut ranges) = (shared_depth(one, other), Ranges::new());
    for layer in one[shared..].iter().chain(&other[shared..]) {
        ranges.extend(layer.index()?.extents().iter().map(|extent| extent.offset..extent.end()));
    }
    Ok(merged(ranges))
}

/// The same bytes as sorted ranges that do not touch.
pub(crate) fn merged(mut ranges: Ranges) -> Ranges {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    ranges
}
