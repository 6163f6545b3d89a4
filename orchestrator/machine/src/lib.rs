//! Starts, captures, forks and rewinds VMM processes, and keeps their stacks of layers.
//!
//! There is one way to start a guest that has run before, [`Host::fork`], and one way to capture,
//! of which [`Machine::capture`] and [`Machine::fork_point`] are two views. A VMM may have been
//! taken over by its guest: all that it says is bounded and checked, and it is never waited for
//! without a deadline.

mod adoptable;
mod adoption;
mod capture;
mod console;
mod dialer;
mod error;
mod exit;
mod fork_point;
mod host;
mod journal;
mod layer_stack;
mod machine;
mod mapping;
mod paging;
mod pool;
mod process;
mod reactor;
mod repairer;
mod rewind;
mod userfaultfd;
mod vmm;
mod vmm_files;
mod working_set;

pub use adoption::Survivor;
pub use aenv_vmm_protocol::{Baseline, Cpu, GUEST_MAC, IoLimits, MAX_DRIVES, MAX_VCPUS, Shape};
pub use capture::AfterCapture;
pub use console::Console;
pub use dialer::Dialer;
pub use error::Error;
pub use exit::{Cause, Exit};
pub use fork_point::ForkPoint;
pub use host::{Attachments, BootSpec, Host, HostConfig};
pub use machine::Machine;
pub use paging::MemoryCheck;
pub use process::Brake;
pub use rewind::RewindPlan;
pub use vmm_files::has_guests;

/// Runs work that touches the disk off the async threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::Io { action: "finish a task", source: error.into() })?
}

/// Runs work that opens layers: at once if `is_quick`, which it is not if one of them may have to be fetched.
async fn opening<T: Send + 'static>(
    is_quick: bool,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    if is_quick { aenv_common::briefly(work) } else { blocking(work).await }
}
