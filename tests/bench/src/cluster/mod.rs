//! The rows for clusters. The gateway, etcd and the exchange of layers are real; the nodes are simulated.

mod peers;
mod scale;
mod simulated;

use anyhow::{Context, Result};

use self::scale::Figures;
use crate::row::Row;
use crate::scenario::ClusterRow;
use crate::{Options, report};

/// One run at each size gives all but the last row, and is kept in `scales`.
pub fn measure(
    row: &Row,
    kind: ClusterRow,
    options: &Options,
    scales: &mut Option<[Figures; 2]>,
) -> Result<()> {
    let samples = if let ClusterRow::RepositoryReads = kind {
        [vec![peers::copies_read(16)?], vec![peers::copies_read(2)?]]
    } else {
        if scales.is_none() {
            *scales = Some([scale::run(200, 100_000)?, scale::run(20, 10_000)?]);
        }
        scales.as_ref().context("nothing was measured")?.each_ref().map(|figures| match kind {
            ClusterRow::Placements => vec![figures.placements_a_second],
            ClusterRow::Routing => figures.routing_ms.clone(),
            ClusterRow::Listing => figures.listing_ms.clone(),
            ClusterRow::Memory => vec![figures.memory_mib],
            ClusterRow::IdleLoad => vec![figures.idle_percent],
            ClusterRow::PlainWrites => vec![figures.plain_writes],
            ClusterRow::StoredWrites => vec![figures.stored_writes],
            ClusterRow::StoredCycles | ClusterRow::RepositoryReads => vec![figures.stored_cycles_a_second],
        })
    };
    report::print_row(row, &samples, options);
    Ok(())
}
