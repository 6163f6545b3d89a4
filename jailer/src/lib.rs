//! Starts a VMM in a jail, on the assumption that its guest will take it over.
//!
//! The VMM is PID 1 of its own PID, mount, network, IPC, UTS and cgroup namespaces. Its root is empty and
//! read-only, its uid is its alone, it has no capability and can gain none, and a cgroup bounds it. It
//! inherits three descriptors and no environment. So it must be linked statically.
//!
//! A start is one `clone3` that shares our memory until its `execveat`: no helper program runs and no
//! page table is copied. A side effect is that the calling process is no longer dumpable.

mod cgroup;
mod child;
mod clone;
mod launcher;
mod process;
mod root;
mod slots;

pub use cgroup::{CgroupSupport, Limits, cgroup_support};
pub use launcher::Jailer;
pub use process::Process;

/// A jailed process's uid and gid are this plus its PID on the host. That makes them unique among all
/// nodes of a host without bookkeeping, in a range that account managers leave unused.
pub const FIRST_UID: u32 = 0x7000_0000;

/// A process could not be started or confined.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct Error {
    action: String,
    cause: std::io::Error,
}

fn failed<E: Into<std::io::Error>>(action: impl std::fmt::Display) -> impl FnOnce(E) -> Error {
    move |cause| Error { action: action.to_string(), cause: cause.into() }
}
