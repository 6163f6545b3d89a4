//! A snapshot, and the manifest that records it.
//!
//! A manifest is `AENVSNAP`, a version and the length of the JSON (both `u32`, little-endian), the JSON,
//! the machine's state, and a CRC32C of all that.

use std::sync::Arc;

use aenv_common::check_version;
use serde::{Deserialize, Serialize};

use crate::LayerNote;
use crate::{Layer, Stack};

const MAGIC: &[u8; 8] = b"AENVSNAP";
const VERSION: u32 = 1;

/// What a snapshot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// Memory, devices and disks: the guest carries on where it was.
    #[serde(rename = "everything")]
    Full,
    /// The disks alone: the guest boots anew.
    #[serde(rename = "disks")]
    DiskOnly,
}

/// All that is needed to start a machine where another stood.
#[derive(Clone)]
pub struct Snapshot {
    /// How many vCPUs the machine has.
    pub vcpus: u8,
    /// How much RAM it has.
    pub memory_bytes: u64,
    /// Its RAM; empty when only the disks were kept.
    pub memory: Stack,
    /// Its disks, the root first.
    pub disks: Vec<Stack>,
    /// The read-only disk with the modules of the kernel that is in its memory.
    pub modules: Option<Layer>,
    /// The VMM's own record of vCPUs and devices; empty when only the disks were kept.
    pub machine_state: Arc<[u8]>,
    /// What a start should fetch ahead. Only a hint: contents never depend on it.
    pub working_set: Arc<WorkingSet>,
}

/// Pages of memory that a guest is expected to use as it starts, as first pages and counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkingSet {
    /// Those that it touches at all.
    pub read: Vec<(u32, u32)>,
    /// Those that it writes.
    pub written: Vec<(u32, u32)>,
}

impl Snapshot {
    /// A machine that has only disks, and so has to be booted.
    pub fn of_disks(vcpus: u8, memory_bytes: u64, disks: Vec<Stack>) -> Self {
        let (memory, modules, machine_state, working_set) = Default::default();
        Self { vcpus, memory_bytes, memory, disks, modules, machine_state, working_set }
    }

    /// What it holds.
    pub fn scope(&self) -> Scope {
        if self.machine_state.is_empty() { Scope::DiskOnly } else { Scope::Full }
    }

    /// Its manifest.
    pub fn encode(&self) -> std::io::Result<Vec<u8>> {
        Manifest::of(self).encode()
    }

    /// Every layer that it names.
    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.memory.iter().chain(self.disks.iter().flatten()).chain(&self.modules)
    }
}

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Snapshot")
            .field("memory", &self.memory)
            .field("disks", &self.disks)
            .finish_non_exhaustive()
    }
}

/// A snapshot as it is recorded.
#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    vcpus: u8,
    memory_bytes: u64,
    memory: Vec<LayerNote>,
    disks: Vec<Vec<LayerNote>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    modules: Option<LayerNote>,
    #[serde(default)]
    working_set: WorkingSet,
    #[serde(skip)]
    machine_state: Arc<[u8]>,
}

impl Manifest {
    pub fn of(snapshot: &Snapshot) -> Self {
        let records = |stack: &Stack| stack.iter().map(LayerNote::of).collect();
        Self {
            vcpus: snapshot.vcpus,
            memory_bytes: snapshot.memory_bytes,
            memory: records(&snapshot.memory),
            disks: snapshot.disks.iter().map(records).collect(),
            modules: snapshot.modules.as_ref().map(LayerNote::of),
            working_set: (*snapshot.working_set).clone(),
            machine_state: snapshot.machine_state.clone(),
        }
    }

    pub fn layers(&self) -> impl Iterator<Item = &LayerNote> {
        self.memory.iter().chain(self.disks.iter().flatten()).chain(&self.modules)
    }

    /// The snapshot, if all its layers are among `known`.
    pub fn resolve(self, known: &[Layer]) -> Option<Snapshot> {
        let find = |record: &LayerNote| {
            known.iter().find(|layer| layer.id() == record.id && layer.summary() == record.summary()).cloned()
        };
        let stack = |records: &Vec<LayerNote>| records.iter().map(find).collect::<Option<Stack>>();
        Some(Snapshot {
            vcpus: self.vcpus,
            memory_bytes: self.memory_bytes,
            memory: stack(&self.memory)?,
            disks: self.disks.iter().map(stack).collect::<Option<_>>()?,
            modules: match &self.modules {
                Some(record) => Some(find(record)?),
                None => None,
            },
            machine_state: self.machine_state,
            working_set: self.working_set.into(),
        })
    }

    pub fn encode(&self) -> std::io::Result<Vec<u8>> {
        let json = serde_json::to_vec(self)?;
        let lengths = [VERSION, json.len() as u32].map(u32::to_le_bytes);
        let mut bytes = [MAGIC, lengths.as_flattened(), &json, &self.machine_state].concat();
        bytes.extend(crc32c::crc32c(&bytes).to_le_bytes());
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        const TRUNCATED: &str = "is truncated";
        let (checked, crc) = bytes.split_last_chunk().ok_or(TRUNCATED)?;
        let rest = checked.strip_prefix(MAGIC).ok_or("is corrupt: it does not begin like a manifest")?;
        let (version, rest) = rest.split_first_chunk().ok_or(TRUNCATED)?;
        check_version(u32::from_le_bytes(*version), VERSION)?;
        if crc32c::crc32c(checked) != u32::from_le_bytes(*crc) {
            return Err("is corrupt or truncated: it fails its checksum".into());
        }
        let (json_len, rest) = rest.split_first_chunk().ok_or(TRUNCATED)?;
        let (json, state) = rest.split_at_checked(u32::from_le_bytes(*json_len) as usize).ok_or(TRUNCATED)?;
        let manifest = serde_json::from_slice(json).map_err(|error| format!("is corrupt: {error}"))?;
        Ok(Self { machine_state: state.into(), ..manifest })
    }
}
