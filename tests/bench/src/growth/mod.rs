//! The rows that show cost to follow work: each does one thing at a usual size and at ten times that.

pub mod work;

use std::time::Duration;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

use crate::row::Row;
use crate::sampling::in_turns;
use crate::scenario::{Growth, Work};
use crate::{Options, report};

/// Prints one line for time and one for memory.
pub fn measure(row: &Row, Growth { prepare, usual }: Growth, options: &Options) -> Result<()> {
    let directories = [tempfile::tempdir_in(&options.dir)?, tempfile::tempdir_in(&options.dir)?];
    let sides = [prepare(directories[0].path(), 10 * usual)?, prepare(directories[1].path(), usual)?];
    let costs = in_turns(options.samples.unwrap_or(row.samples), |side, _| cost(&sides[side]))?;
    for (place, unit) in ["CPU ms", "MiB"].into_iter().enumerate() {
        let samples = costs.each_ref().map(|side| side.iter().map(|cost| cost[place]).collect());
        report::print_in(unit, row, &samples, options);
    }
    Ok(())
}

/// Milliseconds of processor time, and the peak of the heap in MiB. A busy machine changes neither much.
fn cost(work: &Work) -> Result<[f64; 2]> {
    let began = clock_gettime(ClockId::ThreadCPUTime);
    let (outcome, peak) = aenv_fuzz_kit::with_peak_bytes(work);
    let time = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime) - began)?;
    outcome.map(|()| [time.as_secs_f64() * 1e3, peak as f64 / f64::from(1 << 20)])
}
