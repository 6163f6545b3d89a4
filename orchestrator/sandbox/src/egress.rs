//! What a sandbox may reach, as its client stated it.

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
    /// Refuses a policy that would not be enforced. Guests have no network device, which meets a ban
    /// on the internet and no finer rule.
    pub(crate) fn check(&self) -> Result<()> {
        if self.allow_out.is_empty() && self.deny_out.is_empty() && self.dns_servers.is_none() {
            return Ok(());
        }
        Err(Error::Invalid("this node cannot enforce allowOut, denyOut or dnsServers".into()))
    }
}
