//! Ranges of a disk and where their bytes live: the vocabulary of [`DiskMap`](crate::DiskMap).

use std::collections::BTreeMap;

use crate::LayerIndex;

/// Where the bytes of a [`Piece`] are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Nowhere: they read as zeros.
    Zero,
    /// In a sealed layer.
    Lower {
        /// The layer's position in the stack, lowest first.
        layer: usize,
        /// The offset in its file.
        file_offset: u64,
    },
    /// In the writable upper.
    Upper {
        /// The offset in its file.
        file_offset: u64,
    },
}

impl Place {
    fn advanced(self, by: u64) -> Self {
        match self {
            Self::Zero => Self::Zero,
            Self::Lower { layer, file_offset } => Self::Lower { layer, file_offset: file_offset + by },
            Self::Upper { file_offset } => Self::Upper { file_offset: file_offset + by },
        }
    }
}

/// A range of the disk that is contiguous in one [`Place`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Where it begins on the disk.
    pub offset: u64,
    /// Its length.
    pub len: u64,
    /// Where its first byte is.
    pub place: Place,
}

impl Piece {
    /// Where it ends on the disk.
    pub fn end(&self) -> u64 {
        self.offset + self.len
    }

    /// Its part within `start..end`, which must touch it.
    pub(crate) fn clipped(&self, start: u64, end: u64) -> Self {
        let offset = self.offset.max(start);
        Self { offset, len: self.end().min(end) - offset, place: self.place.advanced(offset - self.offset) }
    }

    fn continues_into(&self, next: &Self) -> bool {
        self.end() == next.offset && self.place.advanced(self.len) == next.place
    }

    /// Appends it to a sorted list, as part of the last one where it continues that.
    pub(crate) fn append_to(self, pieces: &mut Vec<Self>) {
        match pieces.last_mut() {
            Some(last) if last.continues_into(&self) => last.len += self.len,
            _ => pieces.push(self),
        }
    }
}

/// What a stack defines, in order: for each range, the topmost layer that has it.
///
/// Ranges that no layer mentions are left out; those that a layer zeroes are [`Place::Zero`].
pub fn flatten(lowest_first: &[&LayerIndex]) -> Vec<Piece> {
    flatten_from(0, lowest_first)
}

/// Merges by halves, so that a deep stack costs each extent a logarithm of its depth.
fn flatten_from(layer: usize, indexes: &[&LayerIndex]) -> Vec<Piece> {
    match indexes {
        [] => Vec::new(),
        [index] => (index.extents().iter())
            .map(|extent| Piece {
                offset: extent.offset,
                len: extent.len,
                place: extent.data.map_or(Place::Zero, |file_offset| Place::Lower { layer, file_offset }),
            })
            .collect(),
        _ => {
            let (below, above) = indexes.split_at(indexes.len() / 2);
            overlay(&flatten_from(layer, below), &flatten_from(layer + below.len(), above))
        }
    }
}

fn overlay(mut below: &[Piece], above: &[Piece]) -> Vec<Piece> {
    let mut merged = Vec::with_capacity(below.len() + above.len());
    let mut show_below = |start: u64, end: u64, merged: &mut Vec<Piece>| {
        while let Some(piece) = below.first().filter(|piece| piece.offset < end && start < end) {
            if piece.end() > start {
                piece.clipped(start, end).append_to(merged);
            }
            if piece.end() > end {
                break;
            }
            below = &below[1..];
        }
    };
    let mut covered = 0;
    for piece in above {
        show_below(covered, piece.offset, &mut merged);
        piece.append_to(&mut merged);
        covered = piece.end();
    }
    show_below(covered, u64::MAX, &mut merged);
    merged
}

/// Disjoint, non-empty pieces by their offset.
#[derive(Clone, Debug, Default)]
pub(crate) struct PieceMap(BTreeMap<u64, Piece>);

impl PieceMap {
    pub fn from_sorted(pieces: impl Iterator<Item = Piece>) -> Self {
        Self(pieces.map(|piece| (piece.offset, piece)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Piece> {
        self.0.values()
    }

    /// Walks `start..end` in order, giving each run's offset, length and, unless it is a gap, place.
    pub fn walk(&self, start: u64, end: u64, mut visit: impl FnMut(u64, u64, Option<Place>)) {
        if start >= end {
            return;
        }
        let straddling = self.before(start).filter(|piece| piece.end() > start);
        let mut at = start;
        for piece in straddling.iter().chain(self.0.range(start..end).map(|(_, piece)| piece)) {
            let piece = piece.clipped(start, end);
            if piece.offset > at {
                visit(at, piece.offset - at, None);
            }
            visit(piece.offset, piece.len, Some(piece.place));
            at = piece.end();
        }
        if at < end {
            visit(at, end - at, None);
        }
    }

    /// Puts `new` in place of whatever it overlaps, and joins it with neighbours that it continues.
    pub fn insert(&mut self, mut new: Piece) {
        if new.len == 0 {
            return;
        }
        let (start, end) = (new.offset, new.end());
        while let Some(old) = self.before(end).filter(|old| old.end() > start) {
            self.0.remove(&old.offset);
            if old.end() > end {
                self.0.insert(end, old.clipped(end, old.end()));
            }
            if old.offset < start {
                self.0.insert(old.offset, old.clipped(old.offset, start));
            }
        }
        if let Some(next) = self.0.get(&end).copied().filter(|next| new.continues_into(next)) {
            self.0.remove(&end);
            new.len += next.len;
        }
        if let Some(previous) = self.before(start).filter(|previous| previous.continues_into(&new)) {
            new = Piece { len: previous.len + new.len, ..previous };
        }
        self.0.insert(new.offset, new);
    }

    /// The last piece that begins before `offset`.
    fn before(&self, offset: u64) -> Option<Piece> {
        self.0.range(..offset).next_back().map(|(_, piece)| *piece)
    }
}
