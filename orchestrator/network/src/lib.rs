//! Sandboxes' way out.
//!
//! ```text
//! guest ── tap0 ─[ the sandbox's namespace: policy, NAT ]─ veth ─[ the host: NAT ]── the world
//!                     ├── DNS ──> this process ─────────────────────────────────────────┤
//!                     └── TCP that must be read ──> the egress gateway ─────────────────┘
//! ```
//!
//! A sandbox's policy lives in its own namespace, where the host's firewall tools cannot flush it, and
//! is closed until it is set. Nothing names a namespace: it goes with its last descriptor, and takes its
//! tap, veth and rules along. A VMM holds one, so a guest keeps its network while no server runs.
//! The link carries IPv4 only.
//!
//! The gateway, `aenv-egress`, parses what a guest sends. This process decides what may be done with it, and dials.

mod broker;
mod dns;
mod domain;
mod endpoint;
mod flows;
#[cfg(test)]
mod fuzz;
mod gate;
mod host;
mod log;
mod namespace;
mod netlink;
mod network;
mod permit;
mod policy;
mod ranges;
mod resolver;
mod rules;
mod session;
mod tap;
mod uplink;

pub use domain::Domain;
pub use endpoint::Endpoint;
pub use ipnet::Ipv4Net;
pub use log::{Contact, Kind, NetworkLog, Report};
pub use network::{Config, GatewayConfig, Network};
pub use policy::{Policy, PolicyError};
pub use ranges::parse_range;
pub use rules::check_header;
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
