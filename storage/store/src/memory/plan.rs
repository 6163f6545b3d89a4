//! Choosing what each range of guest memory is mapped from.
//!
//! The page cache is per file or device, so a range mapped from its own layer is shared with every
//! snapshot that has the layer. But each mapping costs microseconds at every start, and a process may
//! have only so many. Past the budget, the largest pieces keep their own mappings, and each stretch of
//! fragments between them becomes one mapping of a merged view.

use std::cmp::Reverse;

use aenv_overlaybd::{Piece, Place};

use super::Mapping;

/// The most mappings in a plan.
pub const BUDGET: usize = 4096;
/// Once a view is needed anyway, sharing a smaller piece is not worth two more mappings.
const WORTH_A_MAPPING: u64 = 32 << 10;

/// Disjoint mappings in order, whose sources are the stack's layers and then the view.
pub struct Plan {
    pub mappings: Vec<Mapping>,
    /// What the view must hold; empty if none is needed.
    pub in_view: Vec<Piece>,
}

impl Plan {
    pub fn new(mut pieces: Vec<Piece>, depth: usize, budget: usize) -> Self {
        pieces.retain(|piece| piece.place != Place::Zero);
        let alone = choose_alone(&pieces, budget);
        let mut plan = Self { mappings: Vec::new(), in_view: Vec::new() };
        let mut rest = pieces.as_slice();
        for run in alone.chunk_by(|a, b| !a && !b) {
            let (stretch, after) = rest.split_at(run.len());
            rest = after;
            let (offset, end) = (stretch[0].offset, stretch[stretch.len() - 1].end());
            let source = match stretch {
                [Piece { place: Place::Lower { layer, file_offset }, .. }] => (*layer, *file_offset),
                _ => {
                    plan.in_view.extend_from_slice(stretch);
                    (depth, offset)
                }
            };
            plan.mappings.push(Mapping { offset, len: end - offset, source: Some(source) });
        }
        plan
    }
}

/// For each piece, whether it gets a mapping of its own.
fn choose_alone(pieces: &[Piece], budget: usize) -> Vec<bool> {
    if pieces.len() <= budget {
        return vec![true; pieces.len()];
    }
    let mut largest: Vec<usize> = (0..pieces.len()).filter(|&i| pieces[i].len >= WORTH_A_MAPPING).collect();
    largest.sort_by_key(|&i| Reverse(pieces[i].len));
    let mut alone = vec![false; pieces.len()];
    let mut mappings = 1;
    for i in largest {
        // It cuts its stretch, and what remains on either side needs a mapping.
        let sides =
            [i.wrapping_sub(1), i + 1].iter().filter(|&&side| alone.get(side) == Some(&false)).count();
        if mappings + sides <= budget {
            mappings += sides;
            alone[i] = true;
        }
    }
    alone
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_piece_is_mapped_within_the_budget(
            shapes in prop::collection::vec((0..3u64, 1..20u64), 0..60),
            budget in 3..40usize,
        ) {
            let mut end = 0;
            let pieces: Vec<Piece> = shapes.iter().enumerate().map(|(layer, (gap, pages))| {
                let offset = end + gap * 4096;
                end = offset + pages * 4096;
                Piece { offset, len: pages * 4096, place: Place::Lower { layer, file_offset: 4096 } }
            }).collect();
            let plan = Plan::new(pieces.clone(), 99, budget);
            prop_assert!(plan.mappings.len() <= budget);
            prop_assert!(plan.mappings.windows(2).all(|pair| pair[0].offset + pair[0].len <= pair[1].offset));
            let largest = pieces.iter().min_by_key(|piece| Reverse(piece.len));
            for (layer, piece) in pieces.iter().enumerate() {
                let covers = |m: &&Mapping| m.offset <= piece.offset && piece.end() <= m.offset + m.len;
                let mapping = plan.mappings.iter().find(covers).unwrap();
                if plan.in_view.contains(piece) {
                    prop_assert_eq!(mapping.source, Some((99, mapping.offset)));
                    prop_assert!(pieces.len() > budget);
                    prop_assert!(Some(piece) != largest || piece.len < WORTH_A_MAPPING);
                } else {
                    prop_assert_eq!((mapping.len, mapping.source), (piece.len, Some((layer, 4096))));
                }
            }
        }
    }
}
