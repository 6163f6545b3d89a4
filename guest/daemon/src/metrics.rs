//! `GET /metrics`: the guest's use of CPU, memory and disk, measured when asked.

use std::cell::Cell;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io};

use serde::Serialize;

#[derive(Serialize)]
pub struct Metrics {
    ts: u64,
    cpu_count: usize,
    /// Since the previous request.
    cpu_used_pct: f64,
    mem_total: u64,
    mem_used: u64,
    mem_cache: u64,
    disk_used: u64,
    disk_total: u64,
}

/// The busy and the total ticks at the previous request.
#[derive(Default)]
pub struct CpuMeter(Cell<(u64, u64)>);

impl CpuMeter {
    /// Since the previous call, by the text of `/proc/stat`.
    pub fn percent_busy(&self, stat: &str) -> f64 {
        // user, nice, system, idle, iowait, irq, softirq, steal
        let ticks = || stat.split_whitespace().skip(1).take(8).map(|field| field.parse::<u64>().unwrap_or(0));
        let total: u64 = ticks().sum();
        let busy = total - ticks().skip(3).take(2).sum::<u64>();
        let (busy_before, total_before) = self.0.replace((busy, total));
        let share =
            busy.saturating_sub(busy_before) as f64 / total.saturating_sub(total_before).max(1) as f64;
        (share.min(1.0) * 10_000.0).round() / 100.0
    }
}

/// The number after `name` on a line of one of the kernel's tables.
pub fn table_value(table: &str, name: &str) -> Option<u64> {
    table
        .lines()
        .map(str::split_whitespace)
        .find_map(|mut words| if words.next()? == name { words.next()?.parse().ok() } else { None })
}

pub fn measure(cpu: &CpuMeter) -> io::Result<Metrics> {
    let (stat, memory) = (fs::read_to_string("/proc/stat")?, fs::read_to_string("/proc/meminfo")?);
    let bytes = |name| table_value(&memory, name).unwrap_or(0) << 10;
    let disk = rustix::fs::statvfs("/")?;
    Ok(Metrics {
        ts: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        cpu_count: stat.lines().skip(1).take_while(|line| line.starts_with("cpu")).count(),
        cpu_used_pct: cpu.percent_busy(&stat),
        mem_total: bytes("MemTotal:"),
        mem_used: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        mem_cache: bytes("Cached:"),
        disk_used: disk.f_blocks.saturating_sub(disk.f_bavail) * disk.f_frsize,
        disk_total: disk.f_blocks * disk.f_frsize,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_use_covers_the_time_since_the_last_request() {
        let meter = CpuMeter::default();
        assert_eq!(meter.percent_busy("cpu  90 0 10 0 0 0 0 0 0 0\ncpu0 1"), 100.0);
        assert_eq!(meter.percent_busy("cpu  110 0 15 70 5 0 0 0 0 0\ncpu0 1"), 25.0);
        assert_eq!(meter.percent_busy("cpu  110 0 15 70 5 0 0 0 0 0\ncpu0 1"), 0.0);
    }
}
