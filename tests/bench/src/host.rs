//! What the whole host uses, as `/proc` has it.

use std::fs::read_to_string;

use anyhow::{Context, Result};

/// The number after `name`, which begins a line.
pub fn field(text: &str, name: &str) -> Result<f64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    Ok(value.with_context(|| format!("no {name}"))?.parse()?)
}

/// All memory that is neither free nor a cache that can be dropped: processes, page tables, tmpfs, swap that is held
/// in RAM, locked pages, and the kernel's own.
pub fn held_mib() -> Result<f64> {
    let memory = read_to_string("/proc/meminfo")?;
    let droppable =
        ["MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:"].map(|name| field(&memory, name));
    // Each CPU keeps some free pages, which `MemFree` leaves out.
    let zones = read_to_string("/proc/zoneinfo")?;
    let at_hand: f64 = zones.lines().filter_map(|line| field(line.trim_start(), "count:").ok()).sum();
    Ok((field(&memory, "MemTotal:")? - droppable.into_iter().sum::<Result<f64>>()? - 4.0 * at_hand) / 1024.0)
}

/// How long its CPUs have worked, together.
pub fn busy_seconds() -> Result<f64> {
    let ticks = read_to_string("/proc/stat")?;
    let ticks =
        ticks.split_whitespace().skip(1).take(7).map(str::parse::<f64>).collect::<Result<Vec<_>, _>>()?;
    // The fourth and the fifth are idle time.
    Ok((ticks.iter().sum::<f64>() - ticks[3] - ticks[4]) / 100.0)
}
