//! Keeping a sandbox's log in step with the connections that the kernel sees in its namespace.

use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_common::lock;
use aenv_egress::Name;
use aenv_guest_protocol::network::GATEWAY;
use lru::LruCache;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::gate::Gate;
use crate::log::{Contact, Kind, NetworkLog};
use crate::netlink::conntrack::{Counted, Event, Events, Flow};

/// More than the log has room for.
const MAX_OPEN: usize = 2048;
const MAX_NAMES: usize = 256;
/// After so many datagrams comes a rest, which bounds what a guest that floods costs the node.
const BATCH: usize = 128;
const REST: Duration = Duration::from_millis(20);
/// About what the socket holds.
const MAX_PENDING: usize = 4096;

pub struct Flows {
    events: AsyncFd<Events>,
    known: Mutex<Known>,
    log: Arc<NetworkLog>,
    gate: Arc<Gate>,
}

struct Known {
    /// With the numbers of their entries.
    open: LruCache<Flow, u64>,
    names: LruCache<Ipv4Addr, String>,
}

impl Flows {
    #[allow(unsafe_code)]
    pub fn new(events: Events, log: Arc<NetworkLog>, gate: Arc<Gate>) -> io::Result<Flows> {
        // SAFETY: `Events` owns its descriptor, and never replaces it.
        let events = unsafe { AsyncFd::register_with_interest(events, Interest::READABLE) }?;
        let known = Mutex::new(Known { open: LruCache::unbounded(), names: LruCache::unbounded() });
        Ok(Flows { events, known, log, gate })
    }

    pub async fn follow(&self) {
        while let Ok(mut ready) = self.events.ready(Interest::READABLE | Interest::ERROR).await {
            if self.take(&mut lock(&self.known), BATCH) {
                ready.clear_ready();
            }
            tokio::time::sleep(REST).await;
        }
    }

    /// Says whether no event is left.
    fn take(&self, known: &mut Known, most: usize) -> bool {
        for _ in 0..most {
            let Some(events) = self.events.get_ref().next() else { return true };
            for event in events {
                match event {
                    // Lookups have entries of their own.
                    Event::Began(flow) if *flow.destination.ip() == GATEWAY => {}
                    // In a flood, a connection may reach the gateway before its event is read.
                    Event::Began(flow) if known.open.contains(&flow) => {}
                    Event::Began(flow) => {
                        self.begin(known, flow);
                    }
                    Event::Ended(flow, counted) => self.count(known.open.pop(&flow), counted),
                    Event::Refused(flow, sent) => {
                        self.log.add(Contact { sent, ..known.contact(flow, false) });
                    }
                    Event::Overflow => self.log.note_loss(),
                }
            }
        }
        false
    }

    fn begin(&self, known: &mut Known, flow: Flow) -> u64 {
        // The host's own firewall refuses the node's addresses, after the namespace has let them through.
        let entry = self.log.add(known.contact(flow, self.gate.may_reach(*flow.destination.ip())));
        known.open.put(flow, entry);
        if known.open.len() > MAX_OPEN {
            known.open.pop_lru();
        }
        entry
    }

    fn count(&self, entry: Option<u64>, [sent, received]: Counted) {
        entry.inspect(|&entry| {
            self.log.change(entry, |contact| (contact.sent, contact.received) = (sent, received))
        });
    }

    /// The number of the entry of a connection that has reached the gateway.
    pub fn entry_of(&self, flow: Flow) -> u64 {
        let known = &mut *lock(&self.known);
        self.take(known, BATCH);
        known.open.peek(&flow).copied().unwrap_or_else(|| self.begin(known, flow))
    }

    /// Takes in all that is pending. `list` gives the kernel's connections, which is slow, and seldom needed.
    pub fn refresh(&self, list: impl FnOnce() -> Vec<(Flow, Counted)>) {
        let known = &mut *lock(&self.known);
        self.take(known, MAX_PENDING);
        if !known.open.is_empty() {
            list()
                .into_iter()
                .for_each(|(flow, counted)| self.count(known.open.peek(&flow).copied(), counted));
        }
    }

    pub fn looked_up(&self, name: &Name, addresses: &[Ipv4Addr]) {
        let known = &mut *lock(&self.known);
        // Earlier connections were not for this name.
        self.take(known, BATCH);
        for address in addresses {
            known.names.put(*address, name.as_str().into());
            if known.names.len() > MAX_NAMES {
                known.names.pop_lru();
            }
        }
    }
}

impl Known {
    fn contact(&self, flow: Flow, is_allowed: bool) -> Contact {
        Contact {
            host: self.names.peek(flow.destination.ip()).cloned(),
            address: Some(*flow.destination.ip()),
            port: Some(flow.destination.port()).filter(|port| *port != 0),
            protocol: Some(flow.protocol),
            ..Contact::new(Kind::Connection, is_allowed)
        }
    }
}
