//! What a sandbox may reach. Allowing wins over denying, and neither opens what the node has closed.

use std::net::Ipv4Addr;

use aenv_egress::Name;
use aenv_types::{Egress, Proxy, RecordingMode, RecordingUse, Rule};
use ipnet::{IpNet, Ipv4Net};

use crate::domain::Domain;
use crate::ranges::{PRIVATE, Ranges, UNROUTABLE, parse_any};

const MAX_ENTRIES: usize = 4096;
const MAX_DNS_SERVERS: usize = 10;
const MAX_RULE_DOMAINS: usize = 256;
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
    /// A key of `rules` is malformed.
    #[error("the rules' key {0:.300?} is not a domain or *.domain")]
    BadRuleDomain(String),
    /// `egressProxy` is malformed, or cannot be used.
    #[error("egressProxy: {0}")]
    BadProxy(String),
}

/// A client's policy, validated. The default allows the whole internet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// What is denied and not allowed.
    denied: Ranges,
    /// Whether the whole internet was denied, so that the allowed entries are all there is.
    is_allow_list: bool,
    domains: Vec<Domain>,
    rules: Vec<(Domain, Vec<Rule>)>,
    pub(crate) proxy: Option<Box<Proxy>>,
    pub(crate) recording: Option<RecordingUse>,
}

impl Policy {
    /// Validates a policy as it is stored.
    pub fn of(egress: &Egress) -> Result<Self, PolicyError> {
        if egress.rules.len() > MAX_RULE_DOMAINS {
            return Err(PolicyError::TooLong("rules", MAX_RULE_DOMAINS));
        }
        let of_domain = |(key, rules): (&String, &Vec<Rule>)| {
            let domain = Domain::parse(key).filter(|domain| domain.closeness() > 0);
            Ok((domain.ok_or_else(|| PolicyError::BadRuleDomain(key.clone()))?, rules.clone()))
        };
        egress.proxy.as_deref().map(check_proxy).transpose().map_err(PolicyError::BadProxy)?;
        let dns_servers = egress.dns_servers.as_deref().unwrap_or_default();
        Ok(Self {
            rules: egress.rules.iter().map(of_domain).collect::<Result<_, _>>()?,
            proxy: egress.proxy.clone(),
            recording: egress.recording.clone(),
            ..Self::new(
                egress.allow_internet != Some(false),
                &egress.allow_out,
                &egress.deny_out,
                dns_servers,
            )?
        })
    }

    /// One that has only addresses and domains. IPv6 entries change nothing, since all IPv6 is closed.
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
        Ok(Self { denied: denied.without(&Ranges::of(allowed)), is_allow_list, domains, ..Self::default() })
    }

    /// The part of `reachable` that is open to any packet that need not go through the gateway.
    pub(crate) fn open(&self, reachable: &Ranges) -> Ranges {
        if self.is_replay() { Ranges::default() } else { reachable.without(&self.denied) }
    }

    /// The part of `reachable` where TCP goes through the gateway.
    pub(crate) fn through_gateway(&self, reachable: &Ranges) -> Ranges {
        let allowed = reachable.without(&self.denied);
        let by_name = if self.domains.is_empty() { Ranges::default() } else { reachable.without(&allowed) };
        if self.sends_all_through_gateway() { by_name.with(&allowed) } else { by_name }
    }

    pub(crate) fn sends_all_through_gateway(&self) -> bool {
        self.ends_tls() || self.proxy.is_some()
    }

    /// Whether it cannot work unless the guest trusts the node's authority.
    pub fn ends_tls(&self) -> bool {
        !self.rules.is_empty() || self.recording.is_some()
    }

    pub(crate) fn is_replay(&self) -> bool {
        self.recording.as_ref().is_some_and(|recording| recording.mode == RecordingMode::Replay)
    }

    /// The rules of the domain that matches `name` most closely. Those of others are not added.
    pub(crate) fn rules_for(&self, name: &Name) -> Option<&[Rule]> {
        let matching = self.rules.iter().filter(|(domain, _)| domain.matches(name));
        matching.max_by_key(|(domain, _)| domain.closeness()).map(|(_, rules)| rules.as_slice())
    }

    /// Whether a name is allowed that leads to no address of the internet's.
    pub(crate) fn allows_without_address(&self, name: &Name) -> bool {
        !self.is_allow_list || self.allows_name(name)
    }

    pub(crate) fn allows_nothing(&self) -> bool {
        self.denied == Ranges::all() && self.domains.is_empty()
    }

    pub(crate) fn denies_nothing(&self) -> bool {
        self.denied.is_empty()
    }

    pub(crate) fn denies(&self, address: Ipv4Addr) -> bool {
        self.denied.contains(address)
    }

    pub(crate) fn allows_name(&self, name: &Name) -> bool {
        self.domains.iter().any(|domain| domain.matches(name))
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

/// A proxy's host, which is a name or an IPv4 address, and its port.
pub(crate) fn address_of(proxy: &Proxy) -> Option<(&str, u16)> {
    let (host, port) = proxy.address.rsplit_once(':')?;
    let is_host = Name::parse(host).is_some() || host.parse::<Ipv4Addr>().is_ok();
    Some((host, port.parse().ok().filter(|port| is_host && *port != 0)?))
}

fn check_proxy(proxy: &Proxy) -> Result<(), String> {
    address_of(proxy).ok_or("its address must be HOST:PORT, with a name or an IPv4 address")?;
    let Some(tls) = &proxy.tls else { return Ok(()) };
    if tls
        .server_name
        .as_ref()
        .is_some_and(|name| Name::parse(name).is_none() && name.parse::<Ipv4Addr>().is_err())
    {
        return Err("tls.serverName is not a host's name".into());
    }
    let roots = tls.authorities.as_deref().map(aenv_egress::parse_roots).transpose();
    roots.map(drop).map_err(|error| format!("tls.caCert: {error}"))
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
    fn the_closest_domain_alone_has_the_rules() {
        let rules = [("*.test", 1), ("*.b.test", 2), ("a.b.test", 3)];
        let rules = rules.map(|(domain, count)| (domain.to_owned(), vec![Rule::default(); count])).into();
        let policy = Policy::of(&Egress { rules, ..Egress::default() }).unwrap();
        let count = |name| policy.rules_for(&Name::parse(name).unwrap()).map(<[_]>::len);
        assert_eq!(
            ["test", "b.test", "x.a.b.test", "A.b.test", "a.b.test.x"].map(count),
            [None, Some(1), Some(2), Some(3), None]
        );
        assert!(Policy::of(&Egress { rules: [("*".into(), vec![])].into(), ..Egress::default() }).is_err());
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
