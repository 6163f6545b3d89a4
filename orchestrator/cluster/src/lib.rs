//! What a cluster's nodes and gateways share: what they keep in etcd, and how they speak to each other.
//!
//! A sandbox belongs to the node whose [`Tag`] ends its ID, unless an [`OwnershipRecord`] says otherwise. Such a
//! record changes only in a transaction. Two rules make that safe, whatever is cut off and for how long:
//!
//! - A sandbox changes owner only while it is paused and stored, and its owner has *released* it.
//! - Its owner *acquires* it again before it runs.
//!
//! Leases only say when it is time to take over. So a running sandbox needs nothing from etcd.
//!
//! A node's lifecycle uses all this through [`Ownership`] alone.

mod coordinator;
mod error;
mod etcd;
mod layout;
mod member;
mod ownership;
mod reconcile_queue;
mod secret;
pub mod wire;

pub use aenv_vmm_protocol::Cpu;

pub use self::coordinator::coordinator;
pub use self::error::{Error, Result};
pub use self::etcd::{Change, Etcd, EtcdConfig, Follower, Pair};
pub use self::layout::{Key, Kind, OwnershipRecord, Registration, Tag, VolumeInfo};
pub use self::member::{Member, OwnershipEntry, Transfer};
pub use self::ownership::{Membership, Ownership, Workload};
pub use self::secret::{ClusterSecret, provider as tls_provider};
