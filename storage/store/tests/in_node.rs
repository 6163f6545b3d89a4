//! Memory mapped from ublk, which needs a node.
#![allow(clippy::unwrap_used)]

mod common;

#[test]
fn maps_from_ublk() {
    common::scattered_pages_stay_within_the_budget_and_large_extents_are_shared(
        aenv_store::MemoryBacking::Ublk,
    );
}
