//! How much memory the host has left. In a container, that is also bounded by the container's cgroup.

use std::fs;

/// For each version of cgroups: its directory, the files of a limit and of the use, and how statistics are prefixed.
const CGROUP_FILES: [[&str; 4]; 2] = [
    ["", "memory.max", "memory.current", ""],
    ["memory/", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"],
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

    pub(crate) fn default_reserve(self) -> u64 {
        self.total_bytes / 10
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
        // On version 1 the VMMs are inside our own cgroup. In a container that is the mount's root.
        let cgroups = read("/proc/self/cgroup");
        let own = cgroups.lines().find_map(|line| Some(line.split_once(":memory:/")?.1));
        let own = own.filter(|own| !own.is_empty()).map(|own| (format!("{own}/"), CGROUP_FILES[1]));
        for (own, [dir, limit, used, prefix]) in
            CGROUP_FILES.map(|files| (String::new(), files)).into_iter().chain(own)
        {
            let read = |name| read(&format!("/sys/fs/cgroup/{dir}{own}{name}"));
            if let Some(limit) = read(limit).trim().parse().ok().filter(|limit| *limit < memory.total_bytes) {
                let (used, statistics) = (read(used).trim().parse().unwrap_or(0u64), read("memory.stat"));
                let cache = |list| value(&statistics, &format!("{prefix}{list}")).unwrap_or(0);
                let needed = used.saturating_sub(cache("active_file") + cache("inactive_file"));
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
                    "/sys/fs/cgroup/memory.stat" => "active_file 500\ninactive_file 1500\n",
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
