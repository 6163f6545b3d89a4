//! What a cluster's nodes and gateways share: what they keep in etcd, and how they speak to each other.
//!
//! A sandbox belongs to the node whose [`Tag`] ends its ID, unless a [`Title`] says otherwise. A title
//! changes only in a transaction, and two rules make that safe whatever is cut off, or for how long:
//!
//! - A sandbox changes owner only while it is paused, stored, and *on offer*.
//! - Its owner takes it off offer before it runs again.
//!
//! Leases only say when it is time to take over. So a running sandbox needs nothing from etcd.

mod etcd;
mod layout;
mod member;
mod secret;
pub mod wire;

pub use aenv_vmm_protocol::Cpu;

pub use self::etcd::{Change, Etcd, EtcdConfig, Follower, Pair};
pub use self::layout::{Home, Key, Kind, Tag, Title, VolumeTitle};
pub use self::member::{Deed, Member, Transfer};
pub use self::secret::{ClusterSecret, provider as tls_provider};

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the cluster could not be consulted or joined.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// etcd gave no answer, or refused. A change may have been made all the same.
    #[error("etcd is unavailable: {0}")]
    Etcd(String),
    /// etcd lacks this node's titles, so its silence about one means nothing.
    #[error("the node has not joined its cluster yet")]
    NotEnrolled,
    /// A setting is wrong, or something in etcd cannot be read.
    #[error("{0}")]
    Invalid(String),
}
