//! What the services in one sandbox's namespace share, for one run of its guest.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_common::lock;
use aenv_egress::Name;
use ipnet::Ipv4Net;
use lru::LruCache;
use tokio::sync::{Semaphore, watch};

use crate::Policy;
use crate::flows::Flows;
use crate::gate::{Gate, STAND_IN};
use crate::log::{NetworkLog, Refresh};
use crate::netlink::conntrack::Events;
use crate::netlink::nftables::{Nftables, Ruleset};
use crate::ranges::Ranges;

/// Each may hold buffers in the gateway.
pub const MAX_REQUESTS: usize = 1024;
const MAX_CACHED_ADDRESSES: usize = 256;
const MAX_VERDICTS: usize = 64;
const SAME_PROGRAM: Duration = Duration::from_secs(5);
/// How long a package host goes past the cache after a program has turned the node's certificate down.
const DISTRUST_FOR: Duration = Duration::from_secs(120);
const TABLE: &str = "aenv";

pub struct Session {
    pub id: u64,
    pub gate: Arc<Gate>,
    pub log: Arc<NetworkLog>,
    pub flows: Flows,
    pub policies: watch::Sender<Arc<Policy>>,
    pub requests: Arc<Semaphore>,
    /// Whether the guest has been given the node's authority.
    pub is_trusted: AtomicBool,
    /// By a package host, whether a program last took the node's certificate for it, and when.
    verdicts: Mutex<LruCache<Name, (bool, Instant)>>,
    /// With the addresses in the set `cached`, oldest first.
    firewall: Mutex<(Nftables, VecDeque<Ipv4Addr>)>,
}

impl Session {
    /// It allows nothing until a policy is set.
    pub fn new(
        gate: Arc<Gate>,
        log: Arc<NetworkLog>,
        nftables: Nftables,
        events: Events,
    ) -> io::Result<Arc<Session>> {
        let session = Arc::new(Session {
            flows: Flows::new(events, log.clone(), gate.clone())?,
            policies: watch::Sender::new(Policy::new(false, &[], &[], &[]).map_err(io::Error::other)?.into()),
            requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
            is_trusted: AtomicBool::new(false),
            verdicts: Mutex::new(LruCache::unbounded()),
            id: u64::from_ne_bytes(aenv_common::random_bytes()),
            firewall: Mutex::new((nftables, VecDeque::new())),
            gate,
            log,
        });
        session.log.follow(Arc::downgrade(&session) as std::sync::Weak<Session>);
        Ok(session)
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policies.borrow().clone()
    }

    /// A namespace that an earlier release made lacks some of the sets, and gets `current_rules` in place of its own.
    pub fn set_policy(&self, policy: &Policy, current_rules: Option<&Ruleset>) -> io::Result<()> {
        let (reachable, (nftables, cached)) = (&self.gate.reachable, &mut *lock(&self.firewall));
        let needs_stand_in = policy.is_replay() || (self.gate.endpoint.is_some() && !policy.allows_nothing());
        let stand_in = Ranges::of(needs_stand_in.then(|| Ipv4Net::from(STAND_IN)));
        cached.retain(|address| !policy.denies(*address));
        let sets = [
            ("open", policy.open(reachable)),
            ("gated", policy.through_gateway(reachable).with(&stand_in)),
            ("cached", ranges_of(cached)),
        ];
        match (nftables.fill_sets(TABLE, &sets), current_rules) {
            (Err(error), Some(rules)) if error.kind() == io::ErrorKind::NotFound => {
                nftables.replace(TABLE, rules, &sets)
            }
            (filled, _) => filled,
        }?;
        self.policies.send_replace(policy.clone().into());
        Ok(())
    }

    pub fn forget_connections(&self) -> io::Result<()> {
        lock(&self.firewall).0.forget_connections()
    }

    /// Comes before the guest has the answer, so that its connection to a package host finds the way to the cache.
    pub fn looked_up(&self, name: &Name, addresses: &[Ipv4Addr]) {
        self.flows.looked_up(name, addresses);
        if !self.gate.is_package_host(name) {
            return;
        }
        let ((nftables, cached), policy) = (&mut *lock(&self.firewall), self.policy());
        let is_new = |address: &&Ipv4Addr| {
            !cached.contains(address) && !policy.denies(**address) && self.gate.reachable.contains(**address)
        };
        let new = Vec::from_iter(addresses.iter().filter(is_new).copied());
        if !new.is_empty() && !policy.sends_all_through_gateway() {
            cached.extend(new);
            cached.drain(..cached.len().saturating_sub(MAX_CACHED_ADDRESSES));
            if let Err(error) = nftables.fill_sets(TABLE, &[("cached", ranges_of(cached))]) {
                tracing::warn!("a sandbox's packages go past the cache: {error}");
            }
        }
    }

    /// Whether the guest's programs are likely to take the node's certificate for `name`.
    pub fn is_trusted_for(&self, name: &Name) -> bool {
        let is_refused = |(is_taken, when): &(bool, Instant)| !is_taken && when.elapsed() < DISTRUST_FOR;
        self.is_trusted.load(Ordering::Relaxed) && !lock(&self.verdicts).peek(name).is_some_and(is_refused)
    }

    /// A program has sent a request under the node's certificate.
    pub fn note_trust(&self, name: &Name) {
        self.note_verdict(name, true);
    }

    /// Clients open several connections at once and drop those that they do not need, so a hang-up beside a request
    /// means nothing.
    pub fn note_distrust(&self, name: &Name, is_certain: bool) {
        let is_recent_trust = |(is_taken, when): &(bool, Instant)| *is_taken && when.elapsed() < SAME_PROGRAM;
        if is_certain || !lock(&self.verdicts).peek(name).is_some_and(is_recent_trust) {
            self.note_verdict(name, false);
        }
    }

    fn note_verdict(&self, name: &Name, is_taken: bool) {
        let mut verdicts = lock(&self.verdicts);
        verdicts.put(name.clone(), (is_taken, Instant::now()));
        if verdicts.len() > MAX_VERDICTS {
            verdicts.pop_lru();
        }
    }
}

impl Refresh for Session {
    fn refresh(&self) {
        self.flows.refresh(|| lock(&self.firewall).0.connections().unwrap_or_default());
    }
}

fn ranges_of(addresses: &VecDeque<Ipv4Addr>) -> Ranges {
    Ranges::of(addresses.iter().copied().map(Ipv4Net::from))
}
