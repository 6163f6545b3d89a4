//! All that is known about one sandbox. A paused sandbox's record is stored as it stands here, so
//! fields are never removed or renamed, and a new one has a default.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use aenv_guest_protocol::boot::{self, InitProgram};
use aenv_machine::{Cpu, Shape};
use aenv_store::Snapshot;
use chrono::SubsecRound;
use serde::{Deserialize, Serialize};

use crate::drive::Drive;
use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::hooks::ExtensionParams;
use crate::lifecycle::Lifecycle;
use crate::lineage::Lineage;
use crate::secret::Secret;

/// A moment on the wall clock.
pub type Time = chrono::DateTime<chrono::Utc>;

/// The present, no finer than a client can send it back.
pub fn now() -> Time {
    chrono::Utc::now().trunc_subsecs(6)
}

const VCPUS: RangeInclusive<u32> = 1..=32;
const MEMORY_MIB: RangeInclusive<u32> = 128..=512 << 10;

/// A guest's processors and memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    /// The number of processors.
    pub vcpus: u8,
    /// The memory, in MiB.
    pub memory_mib: u32,
}

impl Size {
    /// A size that a guest can have.
    pub fn new(vcpus: u32, memory_mib: u32) -> Result<Size> {
        for (what, value, range) in [("cpuCount", vcpus, VCPUS), ("memoryMB", memory_mib, MEMORY_MIB)] {
            if !range.contains(&value) {
                let (min, max) = range.into_inner();
                return Err(Error::Invalid(format!("{what} must be from {min} to {max}, not {value}")));
            }
        }
        Ok(Size { vcpus: vcpus as u8, memory_mib })
    }

    /// That of a VMM for a guest of this size without further drives.
    pub(crate) fn shape(self) -> Shape {
        Shape { vcpus: self.vcpus, memory_bytes: self.memory_bytes(), drives: 1 }
    }

    /// The memory, in bytes.
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} vCPU, {} MiB", self.vcpus, self.memory_mib)
    }
}

/// The parts of a size that a client chose.
#[derive(Clone, Copy, Debug, Default)]
pub struct SizeRequest {
    /// The number of processors.
    pub vcpus: Option<u32>,
    /// The memory, in MiB.
    pub memory_mib: Option<u32>,
}

impl SizeRequest {
    /// The chosen size, completed from `default`. A choice must be within `max`.
    pub(crate) fn resolve(self, default: Size, max: Size) -> Result<Size> {
        let size = Size::new(
            self.vcpus.unwrap_or(default.vcpus.into()),
            self.memory_mib.unwrap_or(default.memory_mib),
        )?;
        if size != default && (size.vcpus > max.vcpus || size.memory_mib > max.memory_mib) {
            return Err(Error::Invalid(format!("{size} is more than this node gives a sandbox: {max}")));
        }
        Ok(size)
    }
}

/// What the guest daemon mounts, and how it runs commands. A snapshot hands it on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GuestSetup {
    /// The variables of every command.
    pub env: BTreeMap<String, String>,
    /// Those that its template has, without what any create has added. Older records do not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template_env: Option<BTreeMap<String, String>>,
    /// The account for requests that name none.
    pub default_user: Option<String>,
    /// The directory for requests that name none.
    pub default_workdir: Option<String>,
    /// One for each disk after the root.
    pub drives: Vec<Drive>,
    /// The image's own init, if that is to be PID 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub init: Option<InitProgram>,
    /// The processor that the guest was booted on, which its saved memory needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
    /// The protocol version of the daemon in its memory; 0 in older records.
    pub daemon_version: u32,
}

impl GuestSetup {
    pub(crate) fn boot_mode(&self) -> boot::Mode {
        self.init.clone().map_or(boot::Mode::Sandbox, boot::Mode::Init)
    }

    /// Refuses a host on which the guest could not go on.
    pub(crate) fn check_host(&self, host: &Cpu) -> Result<()> {
        let unfit = |needs: &Cpu| Some(Error::Unfit { why: needs.obstacle_on(host)?, needs: needs.clone() });
        self.cpu.as_ref().and_then(unfit).map_or(Ok(()), Err)
    }
}

/// Who may reach the guest through the proxy, and how.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ingress {
    /// Guards the guest daemon; with none it is open.
    pub access_token: Option<Secret>,
    /// Guards all other ports; with none they are open.
    pub traffic_token: Option<Secret>,
    /// The `Host` that the guest's servers see, with `${PORT}` standing for the port.
    pub mask_request_host: Option<String>,
}

/// One sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// Its ID.
    pub id: String,
    /// The template or snapshot that it, or the sandbox it was forked from, was created from.
    pub template_id: String,
    /// That template's name.
    pub alias: Option<String>,
    /// When its guest first became ready.
    pub started_at: Time,
    /// Its processors and memory.
    pub size: Size,
    /// The size of its root disk.
    pub disk_bytes: u64,
    /// The client's labels.
    pub metadata: BTreeMap<String, String>,
    /// How it runs commands.
    pub guest: GuestSetup,
    /// Who may reach it.
    pub ingress: Ingress,
    /// What it may reach.
    pub egress: Egress,
    /// What the operator's extension is told.
    pub extension_params: ExtensionParams,
    /// Its state and policy.
    pub lifecycle: Lifecycle,
    pub(crate) lineage: Lineage,
}

impl Record {
    /// A child's record: the same but for its ID, tokens and parent.
    pub(crate) fn forked(&self, id: String) -> Record {
        let mut child = self.clone();
        child.id = id;
        for token in [&mut child.ingress.access_token, &mut child.ingress.traffic_token] {
            *token = token.as_ref().map(|_| Secret::generate());
        }
        child.lineage.forked_from = Some(self.id.clone());
        child
    }
}

/// The disks of `snapshot`, to be booted anew at `size`.
pub(crate) fn disks_only(snapshot: Snapshot, size: Size) -> Snapshot {
    Snapshot::of_disks(size.vcpus, size.memory_bytes(), snapshot.disks)
}
