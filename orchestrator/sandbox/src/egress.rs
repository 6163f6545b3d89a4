//! Turning what a client says that a sandbox may reach into the policy that its network enforces.

use aenv_network::Policy;
use aenv_types::Egress;

use crate::error::{Error, Result};

/// The policy to enforce, or what is wrong with it.
pub(crate) fn policy(egress: &Egress) -> Result<Policy> {
    let dns_servers = egress.dns_servers.as_deref().unwrap_or_default();
    Policy::new(egress.allow_internet != Some(false), &egress.allow_out, &egress.deny_out, dns_servers)
        .map_err(|error| Error::Invalid(error.to_string()))
}
