//! The object that makes a record and its snapshot part of the repository.
//!
//! It is `AENVREPO`, a version and the length of the JSON (both `u32`, little-endian), the JSON, the
//! snapshot, and a SHA-256 of all that.

use std::collections::BTreeMap;

use aenv_cache::Remote;
use aenv_common::check_version;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::VERSION;

const MAGIC: &[u8; 8] = b"AENVREPO";

/// A record, with all that it takes to start from its snapshot on any node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// Grows whenever a cluster gives the record another owner. Of two under one key, the higher counts.
    #[serde(default)]
    pub epoch: u64,
    /// Decides between two of one epoch.
    pub revision: u64,
    /// The name of the node that wrote it.
    pub node: String,
    /// What else it is found by.
    pub label: Option<String>,
    /// Whatever its owner keeps.
    pub record: serde_json::Value,
    /// Where each of the snapshot's layers is, by its ID.
    pub layers: BTreeMap<String, Remote>,
    /// The snapshot, as a node's store records it.
    #[serde(skip)]
    pub snapshot: Vec<u8>,
}

impl Manifest {
    /// The layers that are in the repository itself.
    pub fn own_layers(&self) -> impl Iterator<Item = &Remote> {
        self.layers.values().filter(|layer| layer.origin.is_none())
    }

    pub(crate) fn encode(&self) -> std::io::Result<Vec<u8>> {
        let json = serde_json::to_vec(self)?;
        let lengths = [VERSION, json.len() as u32].map(u32::to_le_bytes);
        let mut bytes = [MAGIC, lengths.as_flattened(), &json, &self.snapshot].concat();
        bytes.extend(Sha256::digest(&bytes));
        Ok(bytes)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, String> {
        const TRUNCATED: &str = "is truncated";
        let (checked, hash) = bytes.split_last_chunk::<32>().ok_or(TRUNCATED)?;
        let rest = checked.strip_prefix(MAGIC).ok_or("is damaged: it does not begin like a manifest")?;
        let (version, rest) = rest.split_first_chunk().ok_or(TRUNCATED)?;
        check_version(u32::from_le_bytes(*version), VERSION)?;
        if Sha256::digest(checked)[..] != hash[..] {
            return Err("is damaged: it does not match its hash".into());
        }
        let (json_len, rest) = rest.split_first_chunk().ok_or(TRUNCATED)?;
        let (json, snapshot) =
            rest.split_at_checked(u32::from_le_bytes(*json_len) as usize).ok_or(TRUNCATED)?;
        let manifest = serde_json::from_slice(json).map_err(|error| format!("is corrupt: {error}"))?;
        Ok(Self { snapshot: snapshot.to_vec(), ..manifest })
    }
}
