//! The kernel's settings and the limits of every process, where its defaults are not what tasks expect.

use std::{fs, io};

use rustix::process::{Resource, Rlimit, setrlimit};

const SYSCTLS: [(&str, &str); 8] = [
    // As Docker sets them: any account may listen on port 80, and ping.
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    // As on a server. The kernel would scale the first two to a sandbox's small memory.
    ("fs/file-max", "9223372036854775807"),
    ("fs/inotify/max_user_watches", "524288"),
    ("fs/inotify/max_user_instances", "1024"),
    ("vm/max_map_count", "1048576"),
    // Pages that are moved in the background become private, and part of the next capture.
    ("vm/compaction_proactiveness", "0"),
    // Left to tune themselves, the CPUs' own lists keep up to an eighth of memory from the balloon.
    ("vm/percpu_pagelist_high_fraction", "256"),
];

pub fn apply() -> io::Result<()> {
    for (name, value) in SYSCTLS {
        // A user's own kernel may lack some.
        let _ = fs::write(format!("/proc/sys/{name}"), value);
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1 << 20) })?;
    // The commands' cgroup bounds their number.
    Ok(setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None })?)
}
