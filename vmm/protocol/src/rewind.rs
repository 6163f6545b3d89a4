//! The messages of a rewind in place. The VMM says what its guest has changed, and the server, which knows the
//! layers, says where to find what was there at the target.

use serde::{Deserialize, Serialize};

use crate::{Drive, Fd, Mapping, PageRun};

/// The first [`REVISION`](crate::REVISION) whose VMMs can rewind.
pub const REWINDS_SINCE: u32 = 2;
/// With more runs of changed pages than this, the messages would be too long, and a new VMM is no slower.
pub const MOST_CHANGED_RUNS: usize = 128 << 10;

/// See [`Reply::Changed`](crate::Reply::Changed).
#[derive(Debug, Serialize, Deserialize)]
pub struct Changed {
    /// The pages that are in no layer which the server has kept, unless they are too many to list.
    pub pages: Option<Vec<PageRun>>,
    /// For each drive, whether its upper holds anything.
    pub drives: Vec<bool>,
}

/// See [`Request::Rewind`](crate::Request::Rewind).
#[derive(Debug, Serialize, Deserialize)]
pub struct Rewind {
    /// The layers that `patches` name by position, each with its checksums if it has any.
    pub layers: Vec<(Fd, Option<Fd>)>,
    /// Together they cover every page that may differ from the target's.
    pub patches: Vec<Patch>,
    /// For each drive, what takes its place, unless it stays as it is.
    pub drives: Vec<Option<Drive>>,
    /// The target's [`Frozen::state`](crate::Frozen::state).
    #[serde(with = "serde_bytes")]
    pub state: Vec<u8>,
    /// Whether KVM may keep copies of the guest's page tables, as it does without EPT or NPT.
    pub has_shadow_paging: bool,
}

/// A range of RAM to put back.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Patch(
    /// The range, and where the target has its bytes.
    pub Mapping,
    /// Whether those are the bytes that the VMM started with.
    pub bool,
);
