//! How a node is set up.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::Member;
use aenv_machine::{Baseline, IoLimits};
use aenv_types::Size;

use crate::hooks::Hooks;

/// How a node is set up.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where its records are.
    pub data_dir: PathBuf,
    /// The guests' kernel.
    pub kernel: PathBuf,
    /// The guests' initramfs, which holds their daemon.
    pub initramfs: Option<PathBuf>,
    /// The layer with the kernel's modules.
    pub modules: Option<PathBuf>,
    /// The layer that the template `base` boots.
    pub base_disk: PathBuf,
    /// The size of `base`.
    pub default_size: Size,
    /// The largest size that a client may choose.
    pub max_size: Size,
    /// How many sandboxes may run at once.
    pub max_running: Option<usize>,
    /// How many files the node may have open; the process's limit if absent.
    pub open_files: Option<u64>,
    /// The bytes of the host's memory that a start must leave available; a tenth if absent.
    pub memory_reserve: Option<u64>,
    /// The bytes of the disk that are kept for pausing sandboxes; a twentieth, up to 8 GiB, if absent.
    pub disk_reserve: Option<u64>,
    /// How long a guest may take to answer.
    pub guest_timeout: Duration,
    /// Bounds on each guest's I/O.
    pub io_limits: IoLimits,
    /// How many VMMs are kept ready, of the default size and of each that was used lately.
    pub warm_pool: usize,
    /// Guests' way out. Without it they reach nothing, which meets every policy.
    pub network: Option<Arc<aenv_network::Network>>,
    /// The operator's extension.
    pub hooks: Option<Hooks>,
    /// The most that guests are offered of the host's processor.
    pub cpu_baseline: Option<Baseline>,
    /// The node's place in a cluster, if it is in one. See [`crate::Node::join`].
    pub member: Option<Arc<Member>>,
}
