//! Deciding where a connection that has reached the gateway may lead, and whether it is read or only relayed.
//!
//! A connection that is read, or allowed by its name, leads to the addresses that the node finds for that name. The
//! address that the guest dialled is then ignored. So neither an allowed name nor a secret can be steered to another
//! host, and as no address is ever opened for a name, other sites that share one stay closed.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use aenv_egress::Name;
use aenv_egress::protocol::Protocol;

use crate::Policy;
use crate::gate::STAND_IN;
use crate::session::Session;

/// Where a connection leads.
#[derive(Clone)]
pub enum Target {
    /// The address that the guest dialled.
    Dialled,
    /// The host, with the addresses that were found for it, if it has been looked up.
    Named(Vec<Ipv4Addr>),
    /// The operator's private endpoint.
    Endpoint,
    /// Nowhere: a recording answers.
    Recording,
}

#[derive(Clone)]
pub struct Permit {
    /// The one under which it was given.
    pub policy: Arc<Policy>,
    pub dialled: SocketAddrV4,
    pub name: Option<Name>,
    pub protocol: Protocol,
    pub target: Target,
    /// Whether the gateway reads its requests.
    pub is_served: bool,
    pub is_cached: bool,
}

impl Permit {
    /// The error says why the connection is refused.
    pub async fn decide(
        session: &Session,
        dialled: SocketAddrV4,
        name: Option<Name>,
        protocol: Protocol,
    ) -> Result<Permit, String> {
        let (gate, policy) = (&session.gate, session.policy());
        let web_name = name.as_ref().filter(|_| protocol != Protocol::Other);
        let is_endpoint = web_name.is_some_and(|name| gate.endpoint_named(name).is_some());
        // What a client's own proxy answers must not reach other sandboxes.
        let is_cached = policy.proxy.is_none()
            && !is_endpoint
            && web_name.is_some_and(|name| {
                gate.is_package_host(name) && (protocol == Protocol::Http || session.is_trusted_for(name))
            });
        let is_served = is_endpoint
            || is_cached
            || has_rules(&policy, name.as_ref(), protocol)
            || (policy.recording.is_some() && protocol != Protocol::Other);
        let is_open = !policy.denies(*dialled.ip()) && gate.may_reach(*dialled.ip());
        let is_named = name.as_ref().is_some_and(|name| policy.allows_name(name));
        let target = match &name {
            _ if policy.is_replay() && !is_served => return Err("a replay has only HTTP and HTTPS".into()),
            _ if policy.is_replay() => Target::Recording,
            _ if is_endpoint => Target::Endpoint,
            Some(_) if is_named && (is_served || !is_open || policy.proxy.is_some()) => {
                Target::Named(Vec::new())
            }
            Some(_) if is_served && policy.denies_nothing() => Target::Named(Vec::new()),
            // Looking it up is traffic too. A name that may not be looked up is not one of the allowed addresses.
            Some(name) if is_served && policy.allows_lookup(Some(name)) => {
                let mut addresses = gate.locate(name.as_str()).await?;
                addresses.retain(|address| !policy.denies(*address));
                Target::Named(addresses)
            }
            Some(name)
                if is_served && is_open && policy.rules_for(name).is_none() && policy.recording.is_none() =>
            {
                return Ok(Permit::relaying(policy, dialled));
            }
            Some(_) if is_served => Target::Named(Vec::new()),
            _ if is_open => Target::Dialled,
            _ => return Err(denial(name.as_ref(), dialled)),
        };
        let permit = Permit { policy, dialled, name, protocol, target, is_served, is_cached };
        if permit.holds_under(&permit.policy) {
            Ok(permit)
        } else {
            Err(denial(permit.name.as_ref(), dialled))
        }
    }

    fn relaying(policy: Arc<Policy>, dialled: SocketAddrV4) -> Permit {
        let (name, protocol, target) = (None, Protocol::Other, Target::Dialled);
        Permit { policy, dialled, name, protocol, target, is_served: false, is_cached: false }
    }

    /// The name, or else the address.
    pub fn host(&self) -> String {
        self.name.as_ref().map_or_else(|| self.dialled.ip().to_string(), |name| name.as_str().into())
    }

    /// Whether the connection may go on.
    pub fn holds_under(&self, policy: &Policy) -> bool {
        let (name, address) = (self.name.as_ref(), *self.dialled.ip());
        let is_named = name.is_some_and(|name| policy.allows_name(name));
        let is_allowed = match &self.target {
            Target::Dialled => !policy.denies(address),
            Target::Named(found) if found.is_empty() => is_named || policy.denies_nothing(),
            Target::Named(found) => is_named || found.iter().all(|address| !policy.denies(*address)),
            Target::Endpoint => name.is_some_and(|name| policy.allows_without_address(name)),
            Target::Recording => match name {
                Some(name) => policy.allows_without_address(name),
                None => address != STAND_IN && !policy.denies(address),
            },
        };
        is_allowed
            && (&policy.proxy, &policy.recording) == (&self.policy.proxy, &self.policy.recording)
            // A client that keeps its connections open would never get the new rule's headers.
            && (self.is_served || !has_rules(policy, name, self.protocol))
    }
}

fn has_rules(policy: &Policy, name: Option<&Name>, protocol: Protocol) -> bool {
    protocol == Protocol::Https && name.is_some_and(|name| policy.rules_for(name).is_some())
}

fn denial(name: Option<&Name>, dialled: SocketAddrV4) -> String {
    format!(
        "the sandbox's policy does not allow {}",
        name.map_or(dialled.ip().to_string(), |name| name.as_str().into())
    )
}
