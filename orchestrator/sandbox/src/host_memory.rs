//! How much memory the host has left. In a container, that is also bounded by the container's cgroup.

use std::fs;

/// A cgroup's limit, its use, its statistics, and the one among those that counts its file cache.
const CGROUP_FILES: [[&str; 4]; 2] = [
    ["memory.max", "memory.current", "memory.stat", "inactive_file"],
    [
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ],
];

/// One reading.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostMemory {
    /// All of it.
    pub total_bytes: u64,
    /// What is free, or is a cache that can be dropped.
    pub available_bytes: u64,
    /// How much of the last ten seconds all work waited for memory; 0 if the kernel does not say.
    pub stalled_percent: f32,
}

/// The word after `name`.
pub(crate) fn value<T: std::str::FromStr>(text: &str, name: &str) -> Option<T> {
    text.split([' ', '\t', '\n', '='])
        .skip_while(|word| *word != name)
        .skip(1)
        .find(|word| !word.is_empty())?
        .parse()
        .ok()
}

impl HostMemory {
    /// Asks the kernel, which touches no disk.
    pub fn read() -> HostMemory {
        HostMemory::parse(|path| fs::read_to_string(path).unwrap_or_default())
    }

    fn parse(read: impl Fn(&str) -> String) -> HostMemory {
        let (meminfo, pressure) = (read("/proc/meminfo"), read("/proc/pressure/memory"));
        let bytes = |name| value(&meminfo, name).unwrap_or(0u64) * 1024;
        let mut memory = HostMemory {
            total_bytes: bytes("MemTotal:"),
            available_bytes: bytes("MemAvailable:"),
            stalled_percent: pressure
                .split_once("full")
                .and_then(|(_, full)| value(full, "avg10"))
                .unwrap_or(0.0),
        };
        let read = |name| read(&format!("/sys/fs/cgroup/{name}"));
        for [limit, used, statistics, cache] in CGROUP_FILES {
            if let Some(limit) = read(limit).trim().parse().ok().filter(|limit| *limit < memory.total_bytes) {
                let used = read(used).trim().parse().unwrap_or(0u64);
                let needed = used.saturating_sub(value(&read(statistics), cache).unwrap_or(0));
                memory.total_bytes = limit;
                memory.available_bytes = memory.available_bytes.min(limit.saturating_sub(needed));
            }
        }
        memory
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_limit_bounds_the_hosts_memory() {
        let read = |limit: &str| {
            HostMemory::parse(|path| {
                String::from(match path {
                    "/proc/meminfo" => "MemTotal:       100 kB\nMemFree:   1 kB\nMemAvailable:    50 kB\n",
                    "/proc/pressure/memory" => "some avg10=9.00 avg60=0.00\nfull avg10=2.50 avg60=0.00\n",
                    "/sys/fs/cgroup/memory.max" => limit,
                    "/sys/fs/cgroup/memory.current" => "9000\n",
                    "/sys/fs/cgroup/memory.stat" => "active_file 7\ninactive_file 2000\n",
                    _ => "",
                })
            })
        };
        assert_eq!(
            read("max\n"),
            HostMemory { total_bytes: 102_400, available_bytes: 51_200, stalled_percent: 2.5 }
        );
        assert_eq!(
            read("10000\n"),
            HostMemory { total_bytes: 10_000, available_bytes: 3000, stalled_percent: 2.5 }
        );
    }
}
