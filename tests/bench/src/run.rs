//! Measuring rows. The two sides take turns, and swap who goes first, so that drift in the machine
//! falls on both. A first round is thrown away: it warms caches.

use anyhow::{Context, Result};

use crate::Options;
use crate::firecracker::Firecracker;
use crate::ours::Ours;
use crate::report;
use crate::row::Setup;
use crate::row::{Against, Row};
use crate::scenario::{Prepared, Scenario};
use crate::vmm::{Images, Vmm};

pub async fn measure(rows: &[&Row], options: &Options, images: Option<&Images>) -> Result<()> {
    for row in rows {
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..row.templates {
            let more =
                measure_row(row, options, images).await.with_context(|| format!("in row {}", row.name))?;
            samples.iter_mut().zip(more).for_each(|(all, more)| all.extend(more));
        }
        report::print_row(row, &samples, options);
    }
    Ok(())
}

/// Ours, then the other side's.
async fn measure_row(row: &Row, options: &Options, images: Option<&Images>) -> Result<[Vec<f64>; 2]> {
    let ours = |setup| Ours::new(&options.dir, setup, images);
    let (first, rounds) = (ours(row.setup)?, options.samples.unwrap_or(row.samples));
    let first = Prepared::new(&first, row.scenario).await?;
    match (row.against, &options.firecracker) {
        (Against::Firecracker, Some(binary)) => {
            let other = Firecracker::new(binary, &options.dir, row.setup, images)?;
            interleave(first, Some((&other, row.scenario)), rounds).await
        }
        (Against::Baseline(_, scenario), _) => {
            let setup = if row.setup == Setup::WithModules { Setup::WithoutModules } else { Setup::Usual };
            interleave(first, Some((&ours(setup)?, scenario)), rounds).await
        }
        _ => interleave::<Ours>(first, None, rounds).await,
    }
}

async fn interleave<V: Vmm>(
    ours: Prepared<'_, Ours>,
    other: Option<(&V, Scenario)>,
    rounds: u32,
) -> Result<[Vec<f64>; 2]> {
    let other = match other {
        Some((vmm, scenario)) => Some(Prepared::new(vmm, scenario).await?),
        None => None,
    };
    let mut samples = [Vec::new(), Vec::new()];
    // What is counted, not timed, needs no warming.
    for round in u32::from(!ours.scenario.is_timed())..=rounds {
        for side in [round as usize % 2, 1 - round as usize % 2] {
            let value = match (side, &other) {
                (0, _) => ours.sample(round).await?,
                (_, Some(other)) => other.sample(round).await?,
                (_, None) => continue,
            };
            samples[side].extend((round > 0).then_some(value));
        }
    }
    Ok(samples)
}
