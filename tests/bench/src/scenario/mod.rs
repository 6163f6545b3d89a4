//! What is measured. Each scenario is written once for both VMMs, and checks its guest's answers.

mod bare_metal;
mod devices;
mod footprint;
mod linux;
mod others;

use anyhow::Result;

pub use self::others::{ApiRow, ClusterRow, DensityRow, EgressRow, Growth, ImageRow, Work};
use crate::vmm::Vmm;

/// Pages that the bare-metal guest writes: so many MiB, every `stride`th page.
#[derive(Clone, Copy)]
pub struct Dirty {
    pub mib: u64,
    pub stride: u64,
}

/// How many children a fork has, and how many of the dirty pages each checks.
#[derive(Clone, Copy)]
pub struct Children {
    pub count: u64,
    pub samples: u64,
}

pub const SIXTEEN: Children = Children { count: 16, samples: 1000 };

/// The part of a capture that is timed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Freeze,
    Complete,
    /// The source's writing the same pages again, afterwards.
    Rewrite,
}

#[derive(Clone, Copy)]
pub enum Transfer {
    DiskRead { is_random: bool },
    DiskWrite { is_random: bool },
    Send,
    Receive,
}

#[derive(Clone, Copy)]
pub enum Scenario {
    Start {
        memory_mib: u64,
        earlier_captures: u64,
        is_warm: bool,
    },
    StartAndTouch,
    Capture {
        memory_mib: u64,
        earlier_captures: u64,
        dirty: Dirty,
        stage: Stage,
    },
    Fork(Dirty, Children),
    /// The same with children that wait for the copy, whatever its size.
    ForkAfterCopy(Dirty),
    Rewind {
        reads_again: bool,
    },
    /// The bare-metal guest drives a device itself.
    Drive(Transfer),
    Api(ApiRow),
    StartPython,
    Boot,
    Transfer(Transfer),
    FreezeDisk {
        mib: u64,
    },
    Density,
    AfterWork(DensityRow),
    IdleWakeups,
    Reclaim,
    ResumeOnEmptyDisk,
    ShortCommands,
    Diff,
    Image(ImageRow),
    Cluster(ClusterRow),
    Growth(Growth),
}

impl Scenario {
    pub fn needs_linux(self) -> bool {
        !matches!(
            self,
            Self::Start { .. }
                | Self::StartAndTouch
                | Self::Capture { .. }
                | Self::Fork(..)
                | Self::ForkAfterCopy(_)
                | Self::Rewind { .. }
                | Self::Drive(_)
                | Self::Api(_)
        )
    }

    pub fn needs_network(self) -> bool {
        matches!(self, Self::Drive(_) | Self::Api(_))
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Density | Self::AfterWork(DensityRow::Diverged | DensityRow::SharedFiles) => "MiB",
            Self::Api(ApiRow::Egress(EgressRow::Streams)) => "MiB",
            Self::Api(ApiRow::Overcommit) => "a core",
            Self::IdleWakeups => "wake-ups",
            Self::Reclaim => "%",
            Self::ResumeOnEmptyDisk => "trips",
            Self::Api(ApiRow::Creates) => "a second",
            Self::Image(row) => row.unit(),
            Self::Cluster(row) => row.unit(),
            _ => "ms",
        }
    }

    pub fn is_timed(self) -> bool {
        self.unit() == "ms"
    }
}

/// A scenario on one VMM, with the snapshot that its samples start from.
pub struct Prepared<'a, V: Vmm> {
    pub scenario: Scenario,
    vmm: &'a V,
    snapshot: V::Snapshot,
}

impl<'a, V: Vmm> Prepared<'a, V> {
    pub async fn new(vmm: &'a V, scenario: Scenario) -> Result<Self> {
        let snapshot = match scenario {
            Scenario::Start { memory_mib, earlier_captures, .. } => {
                bare_metal::template(vmm, memory_mib, earlier_captures).await?
            }
            Scenario::Capture { memory_mib, .. } => bare_metal::template(vmm, memory_mib, 0).await?,
            Scenario::Fork(..) | Scenario::ForkAfterCopy(_) | Scenario::Rewind { .. } => {
                bare_metal::template(vmm, 2048, 0).await?
            }
            Scenario::Drive(_) => devices::template(vmm).await?,
            Scenario::StartAndTouch => bare_metal::template_with_working_set(vmm).await?,
            _ => linux::template(vmm, scenario).await?,
        };
        Ok(Self { scenario, vmm, snapshot })
    }

    /// One figure, in the scenario's unit.
    pub async fn sample(&self, round: u32) -> Result<f64> {
        let (vmm, from) = (self.vmm, &self.snapshot);
        let time = match self.scenario {
            Scenario::Start { is_warm, .. } => bare_metal::start(vmm, from, is_warm).await?,
            Scenario::StartAndTouch => bare_metal::start_and_touch(vmm, from).await?,
            Scenario::Capture { earlier_captures, dirty, stage, .. } => {
                bare_metal::capture(vmm, from, earlier_captures, dirty, stage).await?
            }
            Scenario::Rewind { reads_again } => bare_metal::rewind(vmm, from, reads_again).await?,
            Scenario::Drive(transfer) => devices::transfer(vmm, from, transfer, round).await?,
            Scenario::Fork(dirty, children) => bare_metal::fork(vmm, from, dirty, children, true).await?,
            Scenario::ForkAfterCopy(dirty) => bare_metal::fork(vmm, from, dirty, SIXTEEN, false).await?,
            Scenario::StartPython => linux::start_python(vmm, from).await?,
            Scenario::Boot => linux::boot(vmm).await?,
            Scenario::Transfer(transfer) => linux::transfer(vmm, from, transfer, round).await?,
            Scenario::FreezeDisk { mib } => linux::freeze_disk(vmm, from, mib).await?,
            Scenario::Density => return footprint::density(vmm, from).await,
            Scenario::IdleWakeups => return footprint::idle_wakeups(vmm, from).await,
            Scenario::Reclaim => return footprint::reclaim(vmm, from).await,
            Scenario::Api(_)
            | Scenario::AfterWork(_)
            | Scenario::ResumeOnEmptyDisk
            | Scenario::ShortCommands
            | Scenario::Diff
            | Scenario::Image(_)
            | Scenario::Cluster(_)
            | Scenario::Growth(_) => {
                anyhow::bail!("it takes whole nodes")
            }
        };
        Ok(time.as_secs_f64() * 1000.0)
    }
}
