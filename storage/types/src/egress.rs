//! What a sandbox may reach, as its client stated it.

use serde::{Deserialize, Serialize};

/// A guest's outbound policy. Forks and snapshots inherit it. The default states nothing, and leaves the internet open.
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
    /// Nothing can be reached.
    pub fn closed() -> Egress {
        Egress { allow_internet: Some(false), ..Egress::default() }
    }

    /// Whether it closes anything.
    pub fn restricts(&self) -> bool {
        self.allow_internet == Some(false) || !self.deny_out.is_empty()
    }

    /// A policy that opens nothing that one of these closes.
    pub fn strictest<'a>(policies: impl Iterator<Item = &'a Egress>) -> Egress {
        let restricting = policies.filter(|policy| policy.restricts()).cloned();
        restricting.reduce(|one, other| if one == other { one } else { Egress::closed() }).unwrap_or_default()
    }

    /// This policy, or `inherited` if it states nothing.
    pub fn or(self, inherited: &Egress) -> Egress {
        let is_stated =
            self.allow_internet.is_some() || !self.allow_out.is_empty() || !self.deny_out.is_empty();
        if is_stated {
            return self;
        }
        Egress { dns_servers: self.dns_servers.or(inherited.dns_servers.clone()), ..inherited.clone() }
    }
}
