//! Sandboxes' way out.
//!
//! ```text
//! guest ── tap0 ─[ the sandbox's namespace: policy, NAT ]─ veth ─[ the host: NAT ]── the world
//!                     └── DNS, and TCP that is allowed by name ──> this process ────────┘
//! ```
//!
//! A sandbox's policy lives in its own namespace, where the host's firewall tools cannot flush it, and
//! is closed until it is set. Nothing names a namespace: it goes with its last descriptor, and takes its
//! tap, veth and rules along. A VMM holds one, so a guest keeps its network while no server runs.
//! The link carries IPv4 only.

mod dns;
#[cfg(test)]
mod fuzz;
mod gate;
mod host;
mod namespace;
mod netlink;
mod network;
mod policy;
mod ranges;
mod tap;
mod uplink;

pub use ipnet::Ipv4Net;
pub use network::{Config, Network};
pub use policy::{Policy, PolicyError};
pub use ranges::parse_range;
pub use tap::create_tap;
pub use uplink::Uplink;

/// The network could not be set up.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct Error {
    action: &'static str,
    cause: std::io::Error,
}

fn failed<E: Into<std::io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error { action, cause: cause.into() }
}
