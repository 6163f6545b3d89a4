//! How many sandboxes each of the host's settings allows a node.

use std::fs;

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use crate::admission::{PROMISED_BYTES, sandboxes_within};
use crate::host_memory::HostMemory;

/// A file under `/proc/sys`, and how much of it a sandbox with two vCPUs takes.
const SYSCTLS: [(&str, u64); 6] = [
    ("kernel/pid_max", 6),
    ("kernel/threads-max", 6),
    ("fs/file-max", 64),
    ("fs/epoll/max_user_watches", 8),
    // One for its network, and an empty one for its VMM.
    ("user/max_net_namespaces", 2),
    ("user/max_pid_namespaces", 1),
];

/// One bound on the number of running sandboxes.
#[derive(Debug, Serialize)]
pub struct HostLimit {
    /// What to change for more.
    pub setting: String,
    /// What it is now.
    pub value: u64,
    /// How many it allows.
    pub sandboxes: u64,
}

/// The bounds on a server with default settings that this process would start, the tightest first.
pub fn host_limits() -> Vec<HostLimit> {
    let limit = |setting: &str, value, sandboxes| HostLimit { setting: setting.into(), value, sandboxes };
    let (memory, open_files) = (HostMemory::read(), getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX));
    let spare = memory.available_bytes.saturating_sub(memory.default_reserve());
    let mut limits = vec![
        limit(
            "MiB of available memory, at 32 a sandbox",
            memory.available_bytes >> 20,
            spare / PROMISED_BYTES,
        ),
        limit("ulimit -Hn, or the service's LimitNOFILE", open_files, sandboxes_within(open_files)),
    ];
    limits.extend(SYSCTLS.iter().filter_map(|(path, each)| {
        let value: u64 = fs::read_to_string(format!("/proc/sys/{path}")).ok()?.trim().parse().ok()?;
        Some(limit(&path.replace('/', "."), value, value / each))
    }));
    limits.sort_by_key(|limit| limit.sandboxes);
    limits
}
