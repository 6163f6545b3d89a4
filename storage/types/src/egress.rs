//! What a sandbox may reach, as its client stated it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::secret::Sealed;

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
    /// By a domain or `*.domain` in lower case, what is done to its HTTPS requests.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rules: BTreeMap<String, Vec<Rule>>,
    /// The proxy through which its TCP goes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Box<Proxy>>,
    /// The recording that it adds to, or that stands in for the internet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recording: Option<RecordingUse>,
}

/// What is done to a request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rule {
    /// The headers that are set. Their values may name secrets, or be credentials themselves.
    pub headers: BTreeMap<String, Sealed>,
}

/// A SOCKS5 proxy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxy {
    /// Its host and port.
    pub address: String,
    /// A user's name and password.
    pub account: Option<(String, Sealed)>,
    /// Present if it speaks TLS.
    pub tls: Option<ProxyTls>,
}

/// How a proxy's certificate is verified.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyTls {
    /// The name in it, if that is not the proxy's host.
    pub server_name: Option<String>,
    /// As PEM, the authorities that replace the system's.
    pub authorities: Option<String>,
}

/// A recording, and what a guest does with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordingUse {
    /// The recording's name.
    pub name: String,
    /// What is done with it.
    pub mode: RecordingMode,
}

/// What a guest does with a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordingMode {
    /// Its HTTP exchanges are added.
    Record,
    /// It is answered from them, and reaches nothing else.
    Replay,
}

impl Egress {
    /// Nothing can be reached.
    pub fn closed() -> Egress {
        Egress { allow_internet: Some(false), ..Egress::default() }
    }

    /// Whether it closes anything, or has traffic go another way than straight out.
    pub fn restricts(&self) -> bool {
        self.allow_internet == Some(false)
            || !self.deny_out.is_empty()
            || self.proxy.is_some()
            || self.recording.is_some()
    }

    /// A policy that opens nothing that one of these closes.
    pub fn strictest<'a>(policies: impl Iterator<Item = &'a Egress>) -> Egress {
        let restricting = policies.filter(|policy| policy.restricts()).cloned();
        restricting.reduce(|one, other| if one == other { one } else { Egress::closed() }).unwrap_or_default()
    }

    /// The policy of a new sandbox. Stated addresses replace all that is inherited but the proxy and the recording,
    /// which only another of their kind replaces: without them, traffic would go straight out.
    pub fn or(self, inherited: &Egress) -> Egress {
        let mut merged = self.clone().with_addresses_or(inherited);
        if !self.states_addresses() && self.rules.is_empty() {
            merged.rules = inherited.rules.clone();
        }
        merged.proxy = self.proxy.or(inherited.proxy.clone());
        merged.recording = self.recording.or(inherited.recording.clone());
        merged
    }

    /// The policy after a rewind, which never brings back a rule that was taken away.
    pub fn with_addresses_or(self, inherited: &Egress) -> Egress {
        if self.states_addresses() {
            return self;
        }
        Egress {
            allow_internet: inherited.allow_internet,
            allow_out: inherited.allow_out.clone(),
            deny_out: inherited.deny_out.clone(),
            dns_servers: self.dns_servers.clone().or(inherited.dns_servers.clone()),
            ..self
        }
    }

    fn states_addresses(&self) -> bool {
        self.allow_internet.is_some() || !self.allow_out.is_empty() || !self.deny_out.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stating_one_part_lifts_no_other_restriction() {
        let recording = Some(RecordingUse { name: "r".into(), mode: RecordingMode::Replay });
        let rules = BTreeMap::from([("a.test".to_owned(), Vec::new())]);
        let all = Egress { rules: rules.clone(), recording: recording.clone(), ..Egress::closed() };
        assert_eq!(Egress::default().or(&all), all);
        assert_eq!(Egress { rules, ..Egress::default() }.or(&all), all);
        let open = Egress { allow_internet: Some(true), ..Egress::default() };
        assert_eq!(open.clone().or(&all), Egress { recording, ..open });
        assert_eq!(Egress::default().with_addresses_or(&all), Egress::closed());
    }
}
