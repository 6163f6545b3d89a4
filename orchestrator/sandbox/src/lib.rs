//! The lifecycle of a node's sandboxes.
//!
//! A [`Node`] creates sandboxes and finds them. One task, its *driver*, owns each sandbox: it takes operations from
//! the [`Sandbox`] handles one at a time, asks the pure [`Lifecycle`] what each one means, and carries that out.
//! What is stored is the catalog's, and who owns it is the cluster's. Three rules hold throughout:
//!
//! - A failed operation leaves the sandbox as it was. Only a rewind in place can get past the point of return.
//! - Any future of this crate may be dropped. An operation on a sandbox then still runs to its end,
//!   and a sandbox that its caller never learned of is destroyed.
//! - Whatever a guest sends is bounded in size and time.

mod admission;
mod build_vm;
mod checkpoints;
mod command;
mod config;
mod control;
mod disk_reserve;
mod driver;
mod egress;
mod error;
#[cfg(test)]
mod fuzz;
mod guest_client;
mod helper_vm;
mod hooks;
mod host_limits;
mod host_memory;
mod http;
mod idle;
mod instance;
mod launcher;
mod lifecycle;
mod metrics;
mod node;
mod operation;
mod record;
mod registry;
mod rewind;
mod sandbox;
mod sandbox_log;
mod starting_volumes;
mod startup;
mod templates;
mod timings;
mod usage;
mod warm_sizes;

#[cfg(test)]
mod fake_machine;
#[cfg(test)]
mod tests;

// The tests of this crate put a machine that fails on demand in the real one's place.
#[cfg(not(test))]
use aenv_machine as machine;
#[cfg(test)]
use fake_machine as machine;

pub use build_vm::BuildVm;
pub use checkpoints::{CheckpointPolicy, MAX_KEPT_CHECKPOINTS};
pub use command::Output;
pub use config::Config;
pub use error::{Error, Result};
pub use guest_client::{Ending, GuestClient, GuestClientError};
pub use hooks::Hooks;
pub use host_limits::{HostLimit, host_limits};
pub use host_memory::HostMemory;
pub use lifecycle::{Cause, Lifecycle, OnTimeout, PauseReason, Seconds, State};
pub use metrics::Sample;
pub use node::{Counts, NewSandbox, NewTemplate, Node, Serving, Statistics, Volumes};
pub use operation::{Connect, Outcome};
pub use record::{Ingress, Record};
pub use rewind::Rewind;
pub use sandbox::Sandbox;
pub use sandbox_log::{Level, LogEntry, SandboxLog};
pub use timings::{StageHistograms, Timings, Totals};
