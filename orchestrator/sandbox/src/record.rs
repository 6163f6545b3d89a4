//! All that is known about one sandbox. A paused sandbox's record is stored as it stands here, so
//! fields are never removed or renamed, and a new one has a default.

use std::collections::BTreeMap;

use aenv_catalog::{Kind, Lineage, SnapshotRecord};
use aenv_store::Snapshot;
use aenv_types::{Egress, ExtensionParams, GuestSetup, ID_LEN, Secret, Size, Time, new_id};
use serde::{Deserialize, Serialize};

use crate::checkpoints::CheckpointPolicy;
use crate::lifecycle::Lifecycle;

/// Makes the IDs of sandboxes and snapshots. In a cluster they end in the node's tag, which tells gateways where
/// to look.
#[derive(Clone)]
pub(crate) struct Ids(pub String);

impl Ids {
    pub fn next(&self) -> String {
        format!("{}{}", &new_id()[..ID_LEN - self.0.len()], self.0)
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
    /// The ports whose servers speak TLS.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub https_ports: Vec<u16>,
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
    /// When it takes checkpoints.
    #[serde(default)]
    pub checkpoints: CheckpointPolicy,
    /// The step of its latest checkpoint.
    #[serde(default)]
    pub(crate) last_step: u64,
    /// Whether its guest wrote its files to its disks just before the latest pause, snapshot or checkpoint.
    #[serde(default)]
    pub(crate) wrote_back: bool,
    pub(crate) lineage: Lineage,
}

impl Record {
    /// A child's record: the same but for its ID, tokens and parent.
    pub(crate) fn forked(&self, id: String) -> Record {
        let mut child = self.clone();
        (child.id, child.last_step, child.wrote_back) = (id, 0, false);
        for token in [&mut child.ingress.access_token, &mut child.ingress.traffic_token] {
            *token = token.as_ref().map(|_| Secret::generate());
        }
        child.lineage.forked_from = Some(self.id.clone());
        child
    }

    /// The record of a snapshot of it.
    pub(crate) fn captured_as(&self, id: String, snapshot: &Snapshot) -> SnapshotRecord {
        let kind = Kind::Snapshot { sandbox_id: self.id.clone() };
        SnapshotRecord {
            extension_params: self.extension_params.clone(),
            egress: self.egress.clone(),
            is_private: self.ingress.traffic_token.is_some(),
            wrote_back: self.wrote_back,
            lineage: self.lineage.among_snapshots(),
            ..SnapshotRecord::new(id, kind, snapshot.scope(), self.size, self.disk_bytes, self.guest.clone())
        }
    }
}

/// The disks of `snapshot`, to be booted anew at `size`.
pub(crate) fn disk_only(snapshot: Snapshot, size: Size) -> Snapshot {
    Snapshot::of_disks(size.vcpus, size.memory_bytes(), snapshot.disks)
}
