//! The file of one record.
//!
//! It is `AENVRECD`, a version and the length of the JSON (both `u32`, little-endian), the JSON, a CRC32C of
//! all that, and the snapshot's manifest. The manifest has a checksum of its own, so damage to one part leaves
//! the other readable.

use std::io;

use aenv_common::check_version;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

const MAGIC: &[u8; 8] = b"AENVRECD";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 16;
const CRC_BYTES: usize = 4;

/// What a record is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum RecordKind {
    /// A template or a snapshot.
    Snapshot,
    /// A paused sandbox.
    Paused,
    /// A volume.
    Volume,
    /// A checkpoint. It is neither synced nor replicated.
    Checkpoint,
}

impl RecordKind {
    /// Those that are replicated.
    pub(crate) const ALL: [RecordKind; 3] = [Self::Snapshot, Self::Paused, Self::Volume];

    /// Its folder, on the node and in the repository.
    pub fn folder(self) -> &'static str {
        match self {
            Self::Snapshot => "snapshots",
            Self::Paused => "paused",
            Self::Volume => "volumes",
            Self::Checkpoint => "checkpoints",
        }
    }
}

/// Whether a record goes to the repository.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Replication {
    #[default]
    Stored,
    /// It does, and is found there by this label too.
    Labelled(String),
    LocalOnly,
}

/// Orders the states of one record. The later epoch wins, and within one the later revision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version {
    /// 0 outside a cluster, and until the record has been released to it.
    #[serde(default)]
    pub epoch: u64,
    /// The time of the change in microseconds, or later if need be: it only ever grows.
    #[serde(default)]
    pub revision: u64,
}

impl Version {
    /// What a record that cannot be read may have sent.
    pub const UNKNOWN: Version = Version { epoch: u64::MAX, revision: u64::MAX };
}

/// What the catalog notes about a record.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Head {
    pub version: Version,
    pub replication: Replication,
    /// The latest version that the repository may have. It is on the disk before that upload begins.
    pub sent: Option<Version>,
    /// Whether the repository is known to have this version.
    pub is_stored: bool,
    /// Whether this version only edits one that the repository had.
    pub is_edit: bool,
}

/// One record.
#[derive(Serialize, Deserialize)]
pub struct RecordFile {
    pub head: Head,
    /// What its owner keeps.
    pub record: Box<RawValue>,
    #[serde(skip)]
    pub manifest: Vec<u8>,
}

impl RecordFile {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let json = serde_json::to_vec(self)?;
        let numbers = [VERSION, json.len() as u32].map(u32::to_le_bytes);
        let mut bytes = [MAGIC, numbers.as_flattened(), &json].concat();
        bytes.extend(crc32c::crc32c(&bytes).to_le_bytes());
        bytes.extend(&self.manifest);
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let damaged = |problem: &str| io::Error::other(format!("the record {problem}"));
        if bytes.is_empty() {
            return Err(damaged("is lost: the host went down before it reached the disk"));
        }
        let version = bytes.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk);
        let version = version.ok_or_else(|| damaged("is corrupt: it does not begin like one"))?;
        check_version(u32::from_le_bytes(*version), VERSION).map_err(|problem| damaged(&problem))?;
        let (checked, crc, manifest) = split(bytes).ok_or_else(|| damaged("is truncated"))?;
        if crc32c::crc32c(checked) != crc {
            return Err(damaged("is corrupt: it fails its checksum"));
        }
        Ok(Self { manifest: manifest.into(), ..serde_json::from_slice(&checked[HEADER_BYTES..])? })
    }

    /// Where the manifest should be in a file that may be damaged.
    pub fn manifest_in(bytes: &[u8]) -> &[u8] {
        split(bytes).map_or(&[], |(.., manifest)| manifest)
    }
}

/// What the checksum covers, the checksum, and the manifest.
fn split(bytes: &[u8]) -> Option<(&[u8], u32, &[u8])> {
    let json_bytes = u32::from_le_bytes(*bytes.get(..HEADER_BYTES)?.last_chunk()?) as usize;
    let (checked, rest) = bytes.split_at_checked(HEADER_BYTES + json_bytes)?;
    let (crc, manifest) = rest.split_first_chunk::<CRC_BYTES>()?;
    Some((checked, u32::from_le_bytes(*crc), manifest))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample() -> Vec<u8> {
        let head = Head { sent: Some(Version { epoch: 1, revision: 2 }), ..Head::default() };
        let record = serde_json::value::to_raw_value(&[7]).unwrap();
        RecordFile { head, record, manifest: b"manifest".into() }.encode().unwrap()
    }

    /// Every later release must read these bytes.
    #[test]
    fn version_1_opens() {
        let json = br#"{"head":{"version":{"epoch":3,"revision":4},"replication":{"labelled":"a"},"sent":{"epoch":1,"revision":2},"is_stored":true},"record":[7]}"#;
        let mut bytes = [b"AENVRECD\x01\0\0\0", &(json.len() as u32).to_le_bytes()[..], json].concat();
        bytes.extend(crc32c::crc32c(&bytes).to_le_bytes().into_iter().chain(*b"manifest"));
        let RecordFile { head, record, manifest } = RecordFile::decode(&bytes).unwrap();
        assert_eq!((head.version.revision, head.sent.unwrap().epoch, head.is_stored), (4, 1, true));
        assert_eq!(head.replication, Replication::Labelled("a".into()));
        assert_eq!((record.get(), &manifest[..]), ("[7]", &b"manifest"[..]));
    }

    proptest! {
        #[test]
        fn damage_to_a_record_is_noticed(at in 0..sample().len() - 8, bits in 1..=255u8, is_cut: bool) {
            let mut bytes = sample();
            if is_cut { bytes.truncate(at) } else { bytes[at] ^= bits }
            prop_assert!(RecordFile::decode(&bytes).is_err());
            if !is_cut && at >= HEADER_BYTES {
                prop_assert_eq!(RecordFile::manifest_in(&bytes), b"manifest");
            }
        }
    }
}
