//! The IDs, names, sizes and settings that records are made of. This crate does no I/O.
//!
//! These types are stored as JSON. So a field is never removed or renamed, and a new one has a default.

mod drive;
mod egress;
mod guest;
mod limits;
mod name;
mod secret;
mod size;

use chrono::SubsecRound;

pub use drive::{Drive, VolumeRef};
pub use egress::{Egress, Proxy, ProxyTls, RecordingMode, RecordingUse, Rule};
pub use guest::{GuestSetup, Startup};
pub use limits::{MAX_MOUNTS, check_metadata, check_params, check_variables};
pub use name::Name;
pub use secret::{ID_LEN, Sealed, Secret, new_id};
pub use size::{Size, SizeRequest};

/// A moment on the wall clock.
pub type Time = chrono::DateTime<chrono::Utc>;

/// A JSON object that only the operator's extension interprets.
pub type ExtensionParams = serde_json::Map<String, serde_json::Value>;

/// What is wrong with a value that a client gave.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

type Result<T, E = Invalid> = std::result::Result<T, E>;

/// The present, no finer than a client can send it back.
pub fn now() -> Time {
    chrono::Utc::now().trunc_subsecs(6)
}
