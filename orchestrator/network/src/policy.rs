//! What a sandbox may reach. Allowing wins over denying, and neither opens what the node has closed.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};

use crate::ranges::{PRIVATE, Ranges, UNROUTABLE, parse_any};

const MAX_ENTRIES: usize = 4096;
const MAX_DNS_SERVERS: usize = 10;
/// E2B's guests ask this server, so a client that allows it means to allow all lookups.
const CUSTOMARY_RESOLVER: Ipv4Addr = Ipv4Addr::new(8, 8, 8, 8);

/// A policy that cannot be enforced as it was stated.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    /// An entry of `allowOut` is malformed.
    #[error("allowOut entry {0:?} is not an IP address, a CIDR range, a domain or *.domain")]
    BadAllow(String),
    /// An entry of `denyOut` is malformed.
    #[error("denyOut entry {0:?} is not an IP address or a CIDR range; domains can only be allowed")]
    BadDeny(String),
    /// An entry of `dnsServers` is malformed.
    #[error("dnsServers entry {0:?} is not an IPv4 address")]
    BadDnsServer(String),
    /// A list is too long.
    #[error("{0} has more than {1} entries")]
    TooLong(&'static str, usize),
    /// Allowing domains would restrict nothing.
    #[error(
        "domains in allowOut need ALL_TRAFFIC (0.0.0.0/0) in denyOut, or all other traffic stays allowed"
    )]
    DomainsWithoutDenial,
}

/// A client's policy, validated. The default allows the whole internet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// What is denied and not allowed.
    denied: Ranges,
    /// Whether the whole internet was denied, so that the allowed entries are all there is.
    is_allow_list: bool,
    domains: Vec<Domain>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Domain {
    Exactly(String),
    /// With its leading dot; empty for `*`.
    EndingIn(String),
}

impl Policy {
    /// Validates a policy as the API states it. IPv6 entries change nothing, since all IPv6 is closed.
    pub fn new(
        allow_internet: bool,
        allow_out: &[String],
        deny_out: &[String],
        dns_servers: &[String],
    ) -> Result<Self, PolicyError> {
        for (list, len, limit) in [
            ("allowOut", allow_out.len(), MAX_ENTRIES),
            ("denyOut", deny_out.len(), MAX_ENTRIES),
            ("dnsServers", dns_servers.len(), MAX_DNS_SERVERS),
        ] {
            if len > limit {
                return Err(PolicyError::TooLong(list, limit));
            }
        }
        let (mut allowed, mut denied, mut domains) = (Vec::new(), Vec::new(), Vec::new());
        for entry in allow_out {
            match parse_any(entry.trim()) {
                Some(range) => allowed.extend(ipv4(range)),
                None => {
                    domains.push(Domain::parse(entry).ok_or_else(|| PolicyError::BadAllow(entry.clone()))?)
                }
            }
        }
        for entry in deny_out {
            denied.extend(ipv4(parse_any(entry.trim()).ok_or_else(|| PolicyError::BadDeny(entry.clone()))?));
        }
        for entry in dns_servers {
            let server: Ipv4Addr =
                entry.trim().parse().map_err(|_| PolicyError::BadDnsServer(entry.clone()))?;
            allowed.extend((!domains.is_empty()).then(|| Ipv4Net::from(server)));
        }
        let denied = if allow_internet { Ranges::of(denied) } else { Ranges::all() };
        let is_allow_list = Ranges::all()
            .without(&Ranges::of(PRIVATE.into_iter().chain(UNROUTABLE)))
            .without(&denied)
            .is_empty();
        if !domains.is_empty() && !is_allow_list {
            return Err(PolicyError::DomainsWithoutDenial);
        }
        Ok(Self { denied: denied.without(&Ranges::of(allowed)), is_allow_list, domains })
    }

    /// The part of `reachable` that is open to any packet.
    pub(crate) fn open(&self, reachable: &Ranges) -> Ranges {
        reachable.without(&self.denied)
    }

    /// The part of `reachable` where a TCP connection is judged by the name that it asks for.
    pub(crate) fn by_name(&self, reachable: &Ranges) -> Ranges {
        if self.domains.is_empty() { Ranges::default() } else { reachable.without(&self.open(reachable)) }
    }

    pub(crate) fn denies(&self, address: Ipv4Addr) -> bool {
        self.denied.contains(address)
    }

    pub(crate) fn allows_name(&self, name: &Name) -> bool {
        self.domains.iter().any(|domain| match domain {
            Domain::Exactly(exact) => name.0 == *exact,
            Domain::EndingIn(suffix) => name.0.ends_with(suffix),
        })
    }

    /// A lookup reaches whoever owns the name, so under an allow-list it is traffic like any other.
    pub(crate) fn allows_lookup(&self, name: Option<&Name>) -> bool {
        !self.is_allow_list
            || !self.denies(CUSTOMARY_RESOLVER)
            || name.is_some_and(|name| self.allows_name(name))
    }
}

fn ipv4(range: IpNet) -> Option<Ipv4Net> {
    match range {
        IpNet::V4(range) => Some(range),
        IpNet::V6(_) => None,
    }
}

impl Domain {
    fn parse(entry: &str) -> Option<Self> {
        match entry.trim() {
            "*" => Some(Self::EndingIn(String::new())),
            entry => match entry.strip_prefix("*.") {
                Some(parent) => Some(Self::EndingIn(format!(".{}", Name::parse(parent)?.0))),
                None => Some(Self::Exactly(Name::parse(entry)?.0)),
            },
        }
    }
}

/// A host name in lower case, without a final dot. It is never an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Name(String);

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        Self::from_labels(text.strip_suffix('.').unwrap_or(text).split('.').map(str::as_bytes))
    }

    pub fn from_labels<'a>(labels: impl Iterator<Item = &'a [u8]>) -> Option<Self> {
        let plain = |label: &'a [u8]| {
            let is_plain = label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
            str::from_utf8(label).ok().filter(|_| is_plain && (1..=63).contains(&label.len()))
        };
        let labels = labels.map(plain).collect::<Option<Vec<_>>>()?;
        let name = labels.join(".").to_ascii_lowercase();
        (name.len() <= 253 && !labels.last()?.bytes().all(|byte| byte.is_ascii_digit())).then_some(Self(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(internet: bool, allow: &[&str], deny: &[&str], dns: &[&str]) -> Result<Policy, PolicyError> {
        let list = |entries: &[&str]| entries.iter().map(|entry| entry.to_string()).collect::<Vec<_>>();
        Policy::new(internet, &list(allow), &list(deny), &list(dns))
    }

    #[test]
    fn allowing_wins_whatever_the_prefix() {
        let policy =
            policy(true, &[" 192.0.2.9/25 "], &["192.0.2.1", "::ffff:192.0.2.200", "::/0"], &[]).unwrap();
        assert_eq!(
            [1, 199, 200].map(|last| policy.denies(Ipv4Addr::new(192, 0, 2, last))),
            [false, false, true]
        );
    }

    #[test]
    fn domains_match_whole_labels_in_any_case() {
        let policy = policy(false, &["Example.TEST.", "*.wild.test"], &[], &[]).unwrap();
        let allows = |name| Name::parse(name).is_some_and(|name| policy.allows_name(&name));
        assert!(["example.test", "EXAMPLE.test.", "a.wild.test", "a.b.wild.test"].into_iter().all(allows));
        assert!(
            !["a.example.test", "wild.test", "notwild.test", ".wild.test", "a.wild.test.x"]
                .into_iter()
                .any(allows)
        );
        assert_eq!(Name::from_labels([&b"a.wild"[..], b"test"].into_iter()), None);
    }

    #[test]
    fn an_allow_list_limits_lookups_too() {
        let name = Name::parse("other.test");
        let looks_up = |policy: Result<Policy, _>| policy.unwrap().allows_lookup(name.as_ref());
        assert!(looks_up(policy(true, &[], &["8.0.0.0/8"], &[])));
        assert!(looks_up(policy(false, &["8.8.8.8"], &[], &[])));
        assert!(!looks_up(policy(false, &["example.test"], &[], &[])));
        assert!(!looks_up(policy(true, &[], &["0.0.0.0/1", "128.0.0.0/1"], &[])));
    }

    #[test]
    fn name_servers_open_only_beside_domains() {
        let server = Ipv4Addr::new(192, 0, 2, 53);
        assert!(policy(false, &[], &[], &["192.0.2.53"]).unwrap().denies(server));
        assert!(!policy(false, &["a.test"], &[], &["192.0.2.53"]).unwrap().denies(server));
    }

    #[test]
    fn what_cannot_be_enforced_is_refused() {
        for entry in ["", "300.1.1.1", "10.0.0.0/33", "a.*.test", "https://a.test", "a.test:443", "é.test"] {
            assert_eq!(policy(false, &[entry], &[], &[]), Err(PolicyError::BadAllow(entry.into())));
        }
        assert_eq!(policy(true, &[], &["a.test"], &[]), Err(PolicyError::BadDeny("a.test".into())));
        assert_eq!(policy(true, &["a.test"], &["192.0.2.0/24"], &[]), Err(PolicyError::DomainsWithoutDenial));
        assert_eq!(policy(true, &[], &[], &["::1"]), Err(PolicyError::BadDnsServer("::1".into())));
        assert_eq!(policy(true, &[], &["192.0.2.1"; 4097], &[]), Err(PolicyError::TooLong("denyOut", 4096)));
    }
}
