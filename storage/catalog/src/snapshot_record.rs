//! What is stored about a template or a snapshot.

use aenv_store::Scope;
use aenv_types::{Egress, ExtensionParams, GuestSetup, Name, Size, Startup, Time, now};
use serde::{Deserialize, Serialize};

use crate::lineage::Lineage;

/// The name of the template that every node has.
pub const BASE: &str = "base";

/// How an entry came to be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// The node booted its base disk.
    Base {
        /// Identifies the files and the size that it was made from.
        inputs: String,
    },
    /// A client captured a sandbox.
    Snapshot {
        /// Which.
        sandbox_id: String,
    },
    /// A sandbox was captured as one of its steps. It stays on this node, is not synced, and is pruned.
    Checkpoint {
        /// Which.
        sandbox_id: String,
    },
    /// A build made it. Its ID and each of its tags is an entry of its own.
    Template {
        /// The build's UUID.
        build_id: String,
        /// When the build was asked for.
        started_at: Time,
        /// What runs in it.
        startup: Startup,
        /// The configuration that an image from the same build would have. Older templates lack it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        config: Option<Box<aenv_image::RunConfig>>,
    },
    /// An image's layers or a build's step, as a disk. Its ID is a hash of what went into it.
    Cached,
    /// The same, but made only for images that creates named. It stays on this node, and may be evicted.
    Pulled,
    /// The node booted another entry's disks at another size, or a pulled image at any. This is a cache.
    Resized {
        /// That entry's ID.
        origin: String,
    },
}

impl Kind {
    /// Whether it is a disk that the builder keeps for itself, and that no list shows.
    pub fn is_cached_disk(&self) -> bool {
        matches!(self, Kind::Cached | Kind::Pulled)
    }

    /// Whether it is a checkpoint that has not been promoted.
    pub fn is_checkpoint(&self) -> bool {
        matches!(self, Kind::Checkpoint { .. })
    }

    /// The sandbox that a snapshot or a checkpoint was taken of.
    pub fn sandbox_id(&self) -> Option<&String> {
        match self {
            Kind::Snapshot { sandbox_id } | Kind::Checkpoint { sandbox_id } => Some(sandbox_id),
            _ => None,
        }
    }
}

/// The step of a sandbox after which a checkpoint was taken.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepRecord {
    /// It counts from 1 in each sandbox, and never goes back.
    pub number: u64,
    /// What was done, unless a client asked for the checkpoint.
    pub command: Option<String>,
    /// How a command ended.
    pub exit_code: Option<i32>,
}

/// What is stored about an entry. Fields are never removed or renamed, and a new one has a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotRecord {
    /// Its ID.
    pub id: String,
    /// How it came to be.
    pub kind: Kind,
    /// The name that it was given, which a newer entry may have taken over.
    pub name: Option<Name>,
    /// Whether one has.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_superseded: bool,
    /// When it was captured.
    pub created_at: Time,
    /// Its guest's processors and memory.
    pub size: Size,
    /// The size of its root disk.
    pub disk_bytes: u64,
    /// What it holds.
    #[serde(rename = "kept")]
    pub scope: Scope,
    /// How its sandboxes run commands, unless they say otherwise.
    pub guest: GuestSetup,
    /// What the operator's extension is told about its sandboxes, unless they say otherwise.
    pub extension_params: ExtensionParams,
    /// What its sandboxes may reach, unless they say otherwise.
    #[serde(default)]
    pub egress: Egress,
    /// Whether a token guards their ports, unless they say otherwise.
    #[serde(default)]
    pub is_private: bool,
    /// Of a cached size: whether its guest booted without a network.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub booted_offline: bool,
    /// Of a sandbox's capture: whether its guest had just written its files to its disks.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wrote_back: bool,
    /// Of a checkpoint, even after it has been promoted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<StepRecord>,
    /// Its ancestors and layers.
    pub lineage: Lineage,
}

impl SnapshotRecord {
    /// One without a name, a policy or a parent.
    pub fn new(id: String, kind: Kind, scope: Scope, size: Size, disk_bytes: u64, guest: GuestSetup) -> Self {
        let (name, is_superseded, extension_params, egress, is_private, booted_offline, step, lineage) =
            Default::default();
        let created_at = now();
        Self {
            id,
            kind,
            name,
            is_superseded,
            created_at,
            size,
            disk_bytes,
            scope,
            guest,
            extension_params,
            egress,
            is_private,
            booted_offline,
            wrote_back: false,
            step,
            lineage,
        }
    }

    /// Whether its disks have all the files that its guest had written. Otherwise some may be only in its memory.
    pub fn has_whole_disks(&self) -> bool {
        self.wrote_back || self.scope == Scope::DiskOnly || self.kind.sandbox_id().is_none()
    }

    /// The lineage of what starts from it.
    pub fn child_lineage(&self) -> Lineage {
        self.lineage.child_of(&self.id, self.kind.is_checkpoint())
    }

    /// What clients know it by: a built template's name, and any other entry's ID.
    pub fn template_id(&self) -> &str {
        match (&self.kind, &self.name) {
            (Kind::Template { .. }, Some(name)) => &name.stem,
            _ => &self.id,
        }
    }
}

/// A template or a snapshot.
pub struct Entry {
    /// What is known about it.
    pub record: SnapshotRecord,
}
