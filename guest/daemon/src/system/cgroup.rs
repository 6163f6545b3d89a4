//! The cgroup that all commands run in, which leaves the daemon memory, process IDs and CPU.
//!
//! The daemon stays in the root cgroup, so the scheduler weighs it against all commands together.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::watch_readiness;
use crate::metrics::table_value;

const PATH: &str = "/sys/fs/cgroup/commands";
/// For the daemon's buffers, and what the kernel needs in order to serve it.
const RESERVED_BYTES: u64 = 32 << 20;

pub struct Cgroup {
    members: File,
    oom_kills_seen: Cell<u64>,
}

impl Cgroup {
    pub fn create() -> io::Result<Self> {
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +memory +pids")?;
        fs::create_dir(PATH)?;
        let available = table_value(&fs::read_to_string("/proc/meminfo")?, "MemFree:").unwrap_or(0) << 10;
        let memory = available - RESERVED_BYTES.min(available / 4);
        fs::write(format!("{PATH}/memory.max"), memory.to_string())?;
        let tasks = kernel_limit("threads-max")?.min(kernel_limit("pid_max")?);
        fs::write(format!("{PATH}/pids.max"), (tasks / 4 * 3).to_string())?;
        let members = File::options().write(true).open(format!("{PATH}/cgroup.procs"))?;
        Ok(Self { members, oom_kills_seen: Cell::new(0) })
    }

    /// Has all commands stand still, or go on.
    pub fn freeze(is_frozen: bool) {
        // This fails only if root in the sandbox has removed the cgroup.
        let _ = fs::write(format!("{PATH}/cgroup.freeze"), if is_frozen { "1" } else { "0" });
    }

    /// A process joins by writing `0` to this.
    pub fn members(&self) -> BorrowedFd<'_> {
        self.members.as_fd()
    }

    /// Ends once commands hold `bytes` of memory, however briefly. The kernel holds them back from then
    /// until this is polled.
    pub fn when_memory_reaches(&self, bytes: u64) -> io::Result<impl Future<Output = ()> + use<>> {
        let events = watch_readiness(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)?;
        inotify::add_watch(&events, format!("{PATH}/memory.events"), WatchFlags::MODIFY)?;
        fs::write(format!("{PATH}/memory.high"), bytes.to_string())?;
        Ok(async move {
            let _ = events.readable().await;
            // This fails only if root in the sandbox has removed the cgroup.
            let _ = fs::write(format!("{PATH}/memory.high"), "max");
        })
    }

    /// Whether the kernel has killed a process for lack of memory since this was last asked.
    pub fn has_new_oom_kill(&self) -> bool {
        let events = fs::read_to_string(format!("{PATH}/memory.events")).unwrap_or_default();
        table_value(&events, "oom_kill").is_some_and(|kills| self.oom_kills_seen.replace(kills) < kills)
    }
}

fn kernel_limit(name: &str) -> io::Result<u64> {
    fs::read_to_string(format!("/proc/sys/kernel/{name}"))?.trim().parse().map_err(io::Error::other)
}
