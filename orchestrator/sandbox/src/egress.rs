//! Turning what a client says that a sandbox may reach into the policy that its network enforces.

use aenv_network::Policy;
use aenv_types::Egress;

use crate::error::{Error, Result};

/// The policy to enforce, or what is wrong with it.
pub(crate) fn policy(egress: &Egress) -> Result<Policy> {
    Policy::of(egress).map_err(|error| Error::Invalid(error.to_string()))
}
