//! What a VMM uses, as `/proc` has it. Nothing here walks its page tables. One that has gone uses nothing.

use std::fs;
use std::time::Duration;

/// The unit of the times in `stat`, on every architecture that we run on.
const TICK: Duration = Duration::from_millis(10);

fn read(path: impl AsRef<std::path::Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn field(text: &str, position: usize) -> u64 {
    text.split_whitespace().nth(position).and_then(|number| number.parse().ok()).unwrap_or(0)
}

/// The memory that it holds alone, and that the host cannot drop.
pub(crate) fn private_bytes(pid: u32) -> u64 {
    let pages = read(format!("/proc/{pid}/statm"));
    field(&pages, 1).saturating_sub(field(&pages, 2)) * 4096
}

/// How long it has computed or waited for a CPU. On a crowded host, a guest at work does mostly the second.
pub(crate) fn runnable_time(pid: u32) -> Duration {
    let stat = read(format!("/proc/{pid}/stat"));
    // After the name come eleven other fields, then the user and the system time.
    let times = stat.rsplit(')').next().unwrap_or_default();
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let waited = threads.map(|thread| field(&read(thread.path().join("schedstat")), 1)).sum();
    TICK.mul_f64((field(times, 11) + field(times, 12)) as f64) + Duration::from_nanos(waited)
}
