//! What a sandbox may reach, as its client stated it.

use aenv_network::Policy;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A sandbox's outbound policy. Forks inherit it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Egress {
    /// False denies every address; absent if the client did not say.
    pub allow_internet: Option<bool>,
    /// Addresses, ranges and domains that are open whatever is denied.
    pub allow_out: Vec<String>,
    /// Addresses and ranges that are closed.
    pub deny_out: Vec<String>,
    /// The name servers that stay open when domains are allowed.
    pub dns_servers: Option<Vec<String>>,
}

impl Egress {
    /// The policy to enforce, or what is wrong with it.
    pub(crate) fn policy(&self) -> Result<Policy> {
        let dns_servers = self.dns_servers.as_deref().unwrap_or_default();
        Policy::new(self.allow_internet != Some(false), &self.allow_out, &self.deny_out, dns_servers)
            .map_err(|error| Error::Invalid(error.to_string()))
    }
}
