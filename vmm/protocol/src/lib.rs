//! The control protocol between the server and a VMM.
//!
//! A VMM opens nothing by name, so every resource travels as a descriptor beside its message. Its
//! standard input is the control socket and its standard output the guest's console. Each
//! [`Request`] gets one [`Reply`], in order; [`Reply::GuestBooted`], [`Reply::Damaged`] and [`Reply::Stopped`]
//! may come at any time. The order of requests is:
//!
//! ```text
//! Prepare ─> MapMemory* ─┬─> Boot ────┬─> (any other)*
//!                        └─> Restore ─┘
//! ```
//!
//! A VMM that has a listening socket outlives a server that closes the control socket. The next server connects
//! there, hears [`Reply::Adopted`], and goes on with requests. So a server must keep speaking to the
//! VMMs of earlier releases: nothing here is removed or renamed, and a new field has a default.
//!
//! The VMM may have been taken over, so the server trusts nothing in a reply.

mod cpu;
mod frame;
pub mod pagemap;
mod rewind;
pub mod side_channel;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use cpu::{Baseline, Cpu, FEATURE_WORDS};
pub use frame::{Descriptors, Fd, FrameError, Incoming, Outgoing};
pub use rewind::{Changed, MOST_CHANGED_RUNS, Patch, REWINDS_SINCE, Rewind};

/// The unit in which memory is tracked and disks are addressed.
pub const PAGE: u64 = 4096;
/// The most vCPUs that a guest may have.
pub const MAX_VCPUS: u8 = 32;
/// The most drives that a guest may have: each takes one of the I/O APIC's 24 lines.
pub const MAX_DRIVES: u8 = 14;
/// The least memory that a guest may have.
pub const MIN_MEMORY_BYTES: u64 = 16 << 20;
/// The most memory that a guest may have.
pub const MAX_MEMORY_BYTES: u64 = 512 << 30;
/// The most sealed layers under one drive.
pub const MAX_LOWERS: usize = 255;

/// Counts the additions to this protocol. From 1 on, a VMM knows [`Request::SetFreeBytes`].
pub const REVISION: u32 = 3;
/// The first [`REVISION`] whose VMMs know [`Request::Remap`].
pub const REMAPS_SINCE: u32 = 3;

/// Every guest's Ethernet address; each has a link of its own.
pub const GUEST_MAC: [u8; 6] = [0x02, 0xAE, 0, 0, 0, 0x02];

/// What the server asks of a VMM.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Make all that does not depend on the guest, then confine every thread.
    Prepare(Prepare),
    /// Load a kernel and run it.
    Boot(Boot),
    /// Make the guest's RAM a snapshot's memory, without touching it. What was mapped before goes.
    MapMemory {
        /// The files that `mappings` name by position.
        sources: Vec<Fd>,
        /// Applied in order; a later one may cover an earlier one.
        mappings: Vec<Mapping>,
    },
    /// Load saved state and run the guest.
    Restore {
        /// [`Captured::state`] of an earlier capture.
        #[serde(with = "serde_bytes")]
        state: Vec<u8>,
        /// The guest's disks and network.
        backends: Backends,
    },
    /// Freeze the guest and put what changed into new layers.
    Capture(Capture),
    /// Freeze the guest, and report what it has changed since its last capture.
    BeginRewind {
        /// See [`MemoryTarget::previous_kept`].
        previous_kept: bool,
        /// See [`Rewind::has_shadow_paging`]. The VMM then begins that work while the server plans.
        #[serde(default)]
        has_shadow_paging: bool,
    },
    /// Make that guest another one of the same boot, and run it. After a failure no guest runs any more.
    Rewind(Rewind),
    /// Map ranges of RAM from layers that hold the same bytes, and so free the guest's own copies. Pages that have
    /// changed since the last capture stay as they are.
    Remap {
        /// The files that `mappings` name by position.
        sources: Vec<Fd>,
        /// Where the stack of the last capture has these ranges.
        mappings: Vec<Mapping>,
        /// See [`MemoryTarget::previous_kept`].
        previous_kept: bool,
    },
    /// Let a frozen guest run.
    Resume,
    /// Swap a drive's sealed layers for fewer that hold the same bytes.
    ReplaceLowers {
        /// The drive's position.
        drive: u8,
        /// Lowest first.
        lowers: Vec<Fd>,
        /// See [`Drive::checksums`].
        #[serde(default)]
        checksums: Vec<Option<Fd>>,
    },
    /// Swap a drive that the guest has let go of for another of the same size.
    ReplaceDrive {
        /// The drive's position.
        drive: u8,
        /// What takes its place.
        with: Drive,
    },
    /// Change [`IoLimits::free_bytes`].
    SetFreeBytes(u64),
    /// Fault pages in ahead of the running guest. Answered before the work is done.
    Prefetch {
        /// Pages that it is expected to read.
        read: Vec<PageRun>,
        /// Pages that it is expected to write.
        write: Vec<PageRun>,
    },
    /// Report the pages written since the last capture or the start, and go on tracking them.
    Written {
        /// How many runs of them to list, from the lowest.
        most_runs: usize,
    },
}

/// What a VMM says.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// Answers [`Request::Prepare`].
    Prepared {
        /// Where the guest's RAM lies in the VMM's address space.
        ram_address: u64,
        /// A userfaultfd for that address space, if the device was given. The VMM keeps no copy.
        userfaultfd: Option<Fd>,
        /// What the host offers.
        cpu: Cpu,
    },
    /// Answers [`Request::Capture`].
    Captured(Captured),
    /// Answers [`Request::BeginRewind`].
    Changed(Changed),
    /// Answers [`Request::Written`].
    Written {
        /// How many there are.
        pages: u64,
        /// The first of them.
        runs: Vec<PageRun>,
    },
    /// Answers any other request.
    Done,
    /// The request failed, for this reason. A guest that was running still is.
    Failed(String),
    /// The guest has dialled the host over vsock for the first time.
    GuestBooted,
    /// A page of the layer with this ID fails its checksum. The read waits a while for it to be repaired.
    Damaged([u8; 16]),
    /// The guest has stopped for good.
    Stopped(StopReason),
    /// The first words to each server after the first. No writer is at work by then.
    Adopted(Standing),
}

/// Descriptors that a VMM only holds, by name, and gives to each next server. It can use them, so none
/// may give it a power that it must not have.
pub type StoredFds = BTreeMap<String, Fd>;

/// See [`Reply::Adopted`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Standing {
    /// Whether the guest stands still.
    pub is_frozen: bool,
    /// For each drive, how many uppers captures have sealed.
    pub seals: Vec<u64>,
    /// All that it was given.
    #[serde(rename = "keepsakes")]
    pub stored_fds: StoredFds,
    /// Its [`REVISION`].
    #[serde(default)]
    pub revision: u32,
}

/// Why a guest stopped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopReason {
    /// It turned itself off.
    PowerOff,
    /// It asked for a reset, as Linux does after a panic, or it triple-faulted.
    Reset,
    /// KVM could not go on running it.
    Fault(String),
}

/// What a VMM can be made ahead for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    /// 1 to [`MAX_VCPUS`].
    pub vcpus: u8,
    /// Whole MiB, from [`MIN_MEMORY_BYTES`] to [`MAX_MEMORY_BYTES`].
    pub memory_bytes: u64,
    /// Up to [`MAX_DRIVES`].
    pub drives: u8,
}

/// A [`Shape`] that no guest can have.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ShapeError {
    #[error("a guest has 1 to {MAX_VCPUS} vCPUs, not {0}")]
    Vcpus(u8),
    #[error("a guest's memory is whole MiB, from 16 MiB to 512 GiB, not {0} bytes")]
    Memory(u64),
    #[error("a guest has at most {MAX_DRIVES} drives, not {0}")]
    Drives(u8),
}

impl Shape {
    /// Checks the limits that the fields state.
    pub fn validate(&self) -> Result<(), ShapeError> {
        if !(1..=MAX_VCPUS).contains(&self.vcpus) {
            return Err(ShapeError::Vcpus(self.vcpus));
        }
        let memory = self.memory_bytes;
        if !(MIN_MEMORY_BYTES..=MAX_MEMORY_BYTES).contains(&memory) || !memory.is_multiple_of(1 << 20) {
            return Err(ShapeError::Memory(memory));
        }
        if self.drives > MAX_DRIVES {
            return Err(ShapeError::Drives(self.drives));
        }
        Ok(())
    }
}

/// See [`Request::Prepare`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Prepare {
    /// The guest's size.
    pub shape: Shape,
    /// No start is waiting for this VMM, so it has time to map its own code ahead.
    #[serde(default)]
    pub is_for_pool: bool,
    /// `/dev/kvm`.
    pub kvm: Fd,
    /// `/dev/userfaultfd`.
    pub userfaultfd_device: Option<Fd>,
    /// A non-blocking pipe whose bytes go to the guest's serial port.
    pub console_input: Fd,
    /// The socket on which [`side_channel::dial`] brings vsock connections.
    pub dials: Fd,
    /// A listening socket. With one, a VMM whose guest has started waits there when its server has gone.
    #[serde(rename = "door")]
    pub listener: Option<Fd>,
    /// To hold.
    #[serde(rename = "keepsakes")]
    pub stored_fds: StoredFds,
}

/// See [`Request::Boot`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Boot {
    /// An ELF kernel.
    pub kernel: Fd,
    /// Its initramfs.
    pub initramfs: Option<Fd>,
    /// Appended to the arguments that the machine itself needs.
    pub extra_cmdline: String,
    /// What the guest is offered, if that is to be less than all that the host has.
    pub cpu: Option<Cpu>,
    /// The VMM's own `/proc/PID/pagemap`. With it, KVM logs no writes until they are first asked for, and so can
    /// map huge pages until then.
    #[serde(default)]
    pub pagemap: Option<Fd>,
    /// The guest's disks and network.
    pub backends: Backends,
}

/// The host's side of a guest's devices.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Backends {
    /// As many as the [`Shape`] says.
    pub drives: Vec<Drive>,
    /// One sealed layer with the kernel's modules, which the guest sees as a read-only disk after the drives.
    /// A guest that booted with one must be restored with the same.
    #[serde(default)]
    pub modules: Option<Fd>,
    /// That layer's checksums.
    #[serde(default)]
    pub modules_checksums: Option<Fd>,
    /// A non-blocking tap opened with `IFF_VNET_HDR | IFF_NO_PI`. A guest that booted without one has no network
    /// device; one that is restored without one has a dead link.
    pub tap: Option<Fd>,
    /// Bounds on the guest's I/O.
    pub limits: IoLimits,
    /// To hold, with those of [`Prepare`].
    #[serde(rename = "keepsakes")]
    pub stored_fds: StoredFds,
}

/// Bounds on a guest's I/O. An absent one is no bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IoLimits {
    /// Bytes a second, for each drive.
    pub disk_bytes_per_second: Option<u64>,
    /// Requests a second, for each drive.
    pub disk_requests_per_second: Option<u64>,
    /// Bytes a second, in each direction.
    pub network_bytes_per_second: Option<u64>,
    /// The data that one upper layer may hold; writes beyond it fail in the guest.
    pub upper_bytes: Option<u64>,
    /// The room that writes must leave on the host's disk. They wait while there is less.
    #[serde(default)]
    pub free_bytes: Option<u64>,
}

/// A disk: sealed layers under a writable one.
#[derive(Debug, Serialize, Deserialize)]
pub struct Drive {
    /// Plain LSMT layers, lowest first. The topmost gives the disk's size.
    pub lowers: Vec<Fd>,
    /// The checksums of each of them that has any.
    #[serde(default)]
    pub checksums: Vec<Option<Fd>>,
    /// An empty file.
    pub upper: Upper,
    /// Whether a flush is answered only once the upper is synced, with a log of what it holds.
    #[serde(default)]
    pub is_durable: bool,
}

/// One file, opened twice, so that the VMM can give up writing it and still read it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Upper {
    /// For reading and writing; closed when the layer is sealed.
    pub writer: Fd,
    /// For reading.
    pub reader: Fd,
}

/// A range of guest RAM, counted without the hole below 4 GiB. All numbers are whole pages' bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapping(
    /// Where it starts.
    pub u64,
    /// Its length.
    pub u64,
    /// Which source holds its bytes, and at what offset; with none it is zeros.
    pub Option<(usize, u64)>,
);

/// The first of some consecutive pages of RAM, and their count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageRun(pub u32, pub u32);

impl PageRun {
    /// Where the run starts, in bytes.
    pub fn offset(self) -> u64 {
        u64::from(self.0) * PAGE
    }

    /// The run's length in bytes.
    pub fn bytes(self) -> u64 {
        u64::from(self.1) * PAGE
    }
}

/// See [`Request::Capture`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Capture {
    /// Absent in a capture of the disks alone.
    pub memory: Option<MemoryTarget>,
    /// For each drive, the upper that takes over if the present one holds anything.
    pub next_uppers: Vec<Upper>,
    /// Whether the guest runs on afterwards.
    pub resume: bool,
}

/// Where a capture's memory goes.
#[derive(Debug, Serialize, Deserialize)]
pub struct MemoryTarget {
    /// An empty file.
    pub layer: Fd,
    /// Where the copy reports its end; see [`side_channel`].
    pub channel: Fd,
    /// Whether the server kept the previous memory layer. If not, this one covers both.
    pub previous_kept: bool,
    /// What kind of file it is.
    pub kind: LayerKind,
    /// Whether children are waiting to map it.
    #[serde(default)]
    pub is_for_fork: bool,
}

/// What a memory layer's file is, as far as that decides how it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LayerKind {
    /// On tmpfs, and children may map it before it is whole.
    Early,
    /// On tmpfs.
    InMemory,
    /// Anywhere else.
    OnDisk,
}

/// See [`Reply::Captured`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Captured {
    /// How many drives, from the first, were dealt with before any failure; and for each whether
    /// its upper was sealed and replaced. This holds even if the capture failed.
    pub sealed: Vec<bool>,
    /// The rest, or why the capture failed. After a failure the guest runs on.
    pub frozen: Result<Frozen, String>,
}

/// A guest as it stood still; empty after a capture of the disks alone.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Frozen {
    /// The state of vCPUs and devices: versioned, checksummed, and opaque to the server.
    #[serde(with = "serde_bytes")]
    pub state: Vec<u8>,
    /// The memory layer's contents, if it is still being written and they are few enough to map.
    pub early_index: Option<EarlyIndex>,
}

/// What a memory layer will hold once it is written.
#[derive(Debug, Serialize, Deserialize)]
pub struct EarlyIndex {
    /// Pages with data, which follow one another in the file from its second page.
    pub written: Vec<PageRun>,
    /// Pages that are zeros.
    pub freed: Vec<PageRun>,
}
