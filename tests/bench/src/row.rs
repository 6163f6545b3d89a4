//! What a row of the benchmark is made of.

use crate::scenario::Scenario;

pub struct Row {
    pub name: &'static str,
    pub scenario: Scenario,
    pub setup: Setup,
    pub against: Against,
    pub target: Target,
    pub samples: u32,
    /// How many templates each side makes, to take that many samples from each.
    pub templates: u32,
}

#[derive(Clone, Copy)]
pub enum Against {
    Firecracker,
    /// Our own VMM in another case, which the label names.
    Baseline(&'static str, Scenario),
    Nothing,
}

#[derive(Clone, Copy)]
pub enum Target {
    /// Ours over the other's.
    RatioAtMost(f64),
    AtMost(f64),
    AtLeast(f64),
    Reported,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Setup {
    /// Jailed, with memory mapped from the layers' files.
    Usual,
    /// The snapshot's memory is not kept open, so each start is like its first.
    FirstStart,
    Unjailed,
    Ublk,
    /// Even the bare-metal guest gets the disk of modules.
    WithModules,
    /// Not even Linux does.
    WithoutModules,
    /// The bare-metal guest gets a disk and a network.
    WithDevices,
    /// Firecracker's Linux guests report their free pages, and have no network, so that many can run at once.
    WithBalloon,
}
