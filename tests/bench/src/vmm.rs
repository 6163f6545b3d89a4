//! What a scenario asks of a VMM, in terms that both have.

use std::path::PathBuf;
use std::time::Duration;

use aenv_baremetal::Command;
use anyhow::Result;
use tokio::net::UnixStream;

/// What Linux guests boot from.
#[derive(Clone)]
pub struct Images {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub modules: PathBuf,
    pub base_disk: PathBuf,
}

/// The size of a Linux guest's second disk, which starts empty.
pub const SCRATCH_DISK_BYTES: u64 = 2 << 30;

/// How long a capture took, from its request.
pub struct CaptureTimes {
    /// Until the caller heard that the guest runs again.
    pub frozen: Duration,
    pub complete: Duration,
}

/// A VMM that runs Linux if it was given [`Images`], and the bare-metal guest if not.
pub trait Vmm {
    type Guest: Guest;
    type Snapshot;
    /// What a fork needs, made before the clock starts.
    type ForkPlan;

    /// Returns once the guest has booted.
    async fn boot(&self, memory_mib: u64) -> Result<Self::Guest>;

    /// Ends the guest, and returns what starts where it stood.
    async fn snapshot(&self, guest: Self::Guest) -> Result<Self::Snapshot>;

    /// Does ahead whatever this VMM can for `count` starts of `snapshot`.
    async fn warm_up(&self, snapshot: &Self::Snapshot, count: usize) -> Result<()>;

    /// Only one guest at a time may have the network.
    async fn start(&self, snapshot: &Self::Snapshot) -> Result<Self::Guest>;

    /// Lets later starts of `snapshot` profit from what `trial`, which started from it, has touched.
    async fn learn(&self, snapshot: &mut Self::Snapshot, trial: &mut Self::Guest) -> Result<()>;

    /// Captures what changed, and lets the guest run on.
    async fn capture(&self, guest: &mut Self::Guest) -> Result<CaptureTimes>;

    /// Captures `guest`, which started from `origin` and runs on, as something to rewind to.
    async fn mark(&self, guest: &mut Self::Guest, origin: &Self::Snapshot) -> Result<Self::Snapshot>;

    /// Makes `guest` go back to its mark. Gives the guest that it has replaced, if any, for the caller to stop.
    async fn rewind(&self, guest: &mut Self::Guest, mark: &Self::Snapshot) -> Result<Option<Self::Guest>>;

    async fn plan_fork(&self, origin: &Self::Snapshot) -> Result<Self::ForkPlan>;

    /// Captures `source`, which started from the plan's origin, and returns a way to start children.
    async fn fork(
        &self,
        source: &mut Self::Guest,
        plan: Self::ForkPlan,
        children: usize,
    ) -> Result<impl AsyncFn() -> Result<Self::Guest> + use<'_, Self>>;
}

pub trait Guest {
    /// Of the VMM.
    fn pid(&self) -> u32;

    /// Has the bare-metal guest carry out a command.
    async fn ask(&mut self, command: Command) -> Result<u64>;

    /// A stream to a vsock port of a Linux guest.
    async fn connect(&self, port: u32) -> Result<UnixStream>;

    /// Returns once the VMM is gone.
    async fn stop(self) -> Result<()>;
}
