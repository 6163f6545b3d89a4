//! The keys in etcd, under `aenv/v1/CLUSTER/`, and their JSON. Fields are never removed or renamed, and a
//! new one has a default.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// Names one node's data directory, for good. The IDs that the node makes end in it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Tag([u8; Tag::LEN]);

impl Tag {
    /// Its number of letters and digits.
    pub const LEN: usize = 4;

    /// Its letters, as one number.
    pub fn bits(self) -> u32 {
        u32::from_le_bytes(self.0)
    }

    /// The tag that `id` ends in. It need not be any node's.
    pub fn ending(id: &str) -> Option<Tag> {
        id.get(id.len().checked_sub(Tag::LEN)?..)?.parse().ok()
    }
}

impl FromStr for Tag {
    type Err = Error;

    fn from_str(text: &str) -> Result<Tag, Error> {
        let letters =
            text.as_bytes().try_into().ok().filter(|_| text.bytes().all(|b| b.is_ascii_alphanumeric()));
        letters.map(Tag).ok_or_else(|| Error::Invalid(format!("{text:?} is not a node's tag")))
    }
}

impl TryFrom<String> for Tag {
    type Error = Error;

    fn try_from(text: String) -> Result<Tag, Error> {
        text.parse()
    }
}

impl From<Tag> for String {
    fn from(tag: Tag) -> String {
        tag.to_string()
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.0))
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Where a node is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    /// What operators call it. Its replacement may have the same.
    pub name: String,
    /// Where gateways reach it by TCP, and peers by UDP.
    pub address: SocketAddr,
    /// Whether it exchanges layers with peers.
    pub is_peer: bool,
    /// Whether another node has taken up what it had stored, since it was last a member.
    #[serde(default)]
    pub is_inherited: bool,
}

/// What can be owned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// It has an ownership record from when it is first stored until it ends.
    Sandbox,
    /// It always has an ownership record.
    Volume,
}

/// Who owns a sandbox or a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnershipRecord {
    /// The owner.
    pub node: Tag,
    /// Grows with each release and each new owner. The owner's manifests carry it.
    pub epoch: u64,
    /// While it is released: the earliest epoch whose manifests hold its present state.
    pub since: Option<u64>,
    /// Present for a volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume: Option<Box<VolumeInfo>>,
}

/// What gateways know of a volume while its node is away.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeInfo {
    /// Its name.
    pub name: String,
    /// Whether any number of sandboxes may mount it.
    pub is_read_only: bool,
    /// The size of its disk.
    pub bytes: u64,
    /// When it was made, in microseconds since 1970.
    pub created_at: i64,
    /// The SHA-256 of its token, in hex.
    pub token_digest: String,
}

/// A key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    /// The tag is taken.
    Reserved(Tag),
    /// A [`Registration`]. It is written once etcd has all the node's ownership records, and stays.
    Registration(Tag),
    /// The same, under the node's lease.
    Member(Tag),
    /// An [`OwnershipRecord`].
    Owner(Kind, String),
    /// A copy of an ownership record, where its owner follows it.
    Held(Tag, Kind, String),
    /// The ID of the volume with this name.
    VolumeName(String),
    /// An API key that was issued or revoked.
    ApiKey(String),
    /// The name or ID of the template or snapshot that changed last in the repository.
    Changed,
    /// The identity of the cluster's repository.
    Repository,
}

impl Key {
    /// The folder of all that gateways follow.
    pub const ROUTES: &str = "routes/";
    /// The folder of [`Key::Member`].
    pub const MEMBERS: &str = "routes/members/";
    /// The folder of [`Key::Registration`].
    pub const REGISTRATIONS: &str = "routes/homes/";

    /// The folder of a node's [`Key::Held`].
    pub fn held_by(node: Tag) -> String {
        format!("held/{node}/")
    }

    /// The key that `text` is, if it is in one of those folders and this release knows it.
    pub fn parse(text: &str) -> Option<Key> {
        let kind = |name: &str| [Kind::Sandbox, Kind::Volume].into_iter().find(|kind| kind.folder() == name);
        Some(match text.split('/').collect::<Vec<_>>()[..] {
            ["routes", "homes", tag] => Key::Registration(tag.parse().ok()?),
            ["routes", "members", tag] => Key::Member(tag.parse().ok()?),
            ["routes", "api-keys", id] => Key::ApiKey(id.into()),
            ["routes", folder, id] => Key::Owner(kind(folder)?, id.into()),
            ["held", tag, folder, id] => Key::Held(tag.parse().ok()?, kind(folder)?, id.into()),
            _ => return None,
        })
    }
}

impl Kind {
    /// Its name in keys and paths.
    pub fn folder(self) -> &'static str {
        match self {
            Kind::Sandbox => "sandboxes",
            Kind::Volume => "volumes",
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Key::Reserved(tag) => write!(f, "tags/{tag}"),
            Key::Registration(tag) => write!(f, "{}{tag}", Key::REGISTRATIONS),
            Key::Member(tag) => write!(f, "{}{tag}", Key::MEMBERS),
            Key::Owner(kind, id) => write!(f, "{}{}/{id}", Key::ROUTES, kind.folder()),
            Key::Held(tag, kind, id) => write!(f, "{}{}/{id}", Key::held_by(*tag), kind.folder()),
            Key::VolumeName(name) => write!(f, "volume-names/{name}"),
            Key::ApiKey(id) => write!(f, "{}api-keys/{id}", Key::ROUTES),
            Key::Changed => f.write_str("changed"),
            Key::Repository => f.write_str("repository"),
        }
    }
}
