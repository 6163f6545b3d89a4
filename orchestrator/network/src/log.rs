//! What a sandbox has contacted, or tried to. The log is bounded, and kept in memory only.
//!
//! The first contact with each host has room of its own. So a sandbox that talks to one host all day pushes only its
//! repeats out of the log, and never the one time that it went elsewhere.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::net::Ipv4Addr;
use std::sync::{Mutex, Weak};

use aenv_common::lock;
use aenv_egress::protocol::Source;
use aenv_types::{Time, now};

const MAX_FIRST_CONTACTS: usize = 1000;
const MAX_REPEATS: usize = 1000;

/// What an entry is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A query to the node's name server.
    Lookup,
    /// A TCP connection, or the datagrams between two ports.
    Connection,
    /// An HTTP request that the gateway has read.
    Request,
}

/// One entry. Its texts come from the guest.
#[derive(Clone, Debug)]
pub struct Contact {
    /// When it began.
    pub time: Time,
    /// What it is.
    pub kind: Kind,
    /// Whether the policy and the node let it through.
    pub is_allowed: bool,
    /// The name that was asked for, or else the last that was looked up for the address.
    pub host: Option<String>,
    /// The address that was dialled, or the first in a lookup's answer.
    pub address: Option<Ipv4Addr>,
    /// The port that was dialled.
    pub port: Option<u16>,
    /// A connection's IP protocol.
    pub protocol: Option<u8>,
    /// What a lookup asked for, such as `A`.
    pub record_type: Option<String>,
    /// A request's method and path.
    pub request: Option<(String, String)>,
    /// The status of its answer.
    pub status: Option<u16>,
    /// Who answered it.
    pub source: Option<Source>,
    /// The bytes from the guest. A connection's include the packets' headers.
    pub sent: u64,
    /// The bytes to the guest.
    pub received: u64,
    /// Why it failed.
    pub error: Option<String>,
}

impl Contact {
    pub(crate) fn new(kind: Kind, is_allowed: bool) -> Contact {
        let (host, address, port, protocol, record_type, request, status, source, error) = Default::default();
        let (time, sent, received) = (now(), 0, 0);
        Contact {
            time,
            kind,
            is_allowed,
            host,
            address,
            port,
            protocol,
            record_type,
            request,
            status,
            source,
            sent,
            received,
            error,
        }
    }

    fn destination(&self) -> Destination {
        (self.kind, self.is_allowed, self.host.clone(), self.address.filter(|_| self.host.is_none()))
    }
}

type Destination = (Kind, bool, Option<String>, Option<Ipv4Addr>);

/// The log as of one moment.
pub struct Report {
    /// When this server began it.
    pub since: Time,
    /// How many entries it lacks, at least.
    pub dropped: u64,
    /// Oldest first.
    pub contacts: Vec<Contact>,
}

/// Brings the log up to date from the kernel.
pub(crate) trait Refresh: Send + Sync {
    fn refresh(&self);
}

/// One sandbox's log, through all its runs on this server.
pub struct NetworkLog {
    since: Time,
    entries: Mutex<Entries>,
    source: Mutex<Option<Weak<dyn Refresh>>>,
}

#[derive(Default)]
struct Entries {
    all: BTreeMap<u64, Contact>,
    next: u64,
    /// The latest entries. Each is sorted out only when it leaves them, by when its host is known.
    recent: VecDeque<u64>,
    firsts: VecDeque<(u64, Destination)>,
    seen: HashSet<Destination>,
    dropped: u64,
}

impl Default for NetworkLog {
    fn default() -> Self {
        NetworkLog { since: now(), entries: Mutex::default(), source: Mutex::default() }
    }
}

impl NetworkLog {
    /// All that it holds, with the bytes of open connections so far.
    pub fn report(&self) -> Report {
        let source = lock(&self.source).as_ref().and_then(Weak::upgrade);
        source.inspect(|source| source.refresh());
        let entries = lock(&self.entries);
        Report {
            since: self.since,
            dropped: entries.dropped,
            contacts: entries.all.values().cloned().collect(),
        }
    }

    pub(crate) fn follow(&self, source: Weak<dyn Refresh>) {
        *lock(&self.source) = Some(source);
    }

    /// Gives the number by which to change it.
    pub(crate) fn add(&self, contact: Contact) -> u64 {
        let mut entries = lock(&self.entries);
        let number = entries.next;
        entries.next += 1;
        entries.all.insert(number, contact);
        entries.recent.push_back(number);
        if entries.recent.len() > MAX_REPEATS {
            entries.retire_oldest();
        }
        number
    }

    pub(crate) fn change(&self, number: u64, change: impl FnOnce(&mut Contact)) {
        lock(&self.entries).all.get_mut(&number).map(change).unwrap_or_default()
    }

    /// The kernel had no room for some of its events.
    pub(crate) fn note_loss(&self) {
        lock(&self.entries).dropped += 1;
    }
}

impl Entries {
    fn retire_oldest(&mut self) -> Option<()> {
        let mut number = self.recent.pop_front()?;
        let destination = self.all.get(&number)?.destination();
        if self.seen.insert(destination.clone()) {
            self.firsts.push_back((number, destination));
            let is_full = self.firsts.len() > MAX_FIRST_CONTACTS;
            let (oldest, destination) = self.firsts.pop_front_if(|_| is_full)?;
            self.seen.remove(&destination);
            number = oldest;
        }
        self.dropped += 1;
        self.all.remove(&number).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_bounded_and_counted_and_hides_no_rare_host() {
        let log = NetworkLog::default();
        let add =
            |host: String| log.add(Contact { host: Some(host), ..Contact::new(Kind::Connection, true) });
        for number in 0..5000 {
            add(if number == 7 { "answers.test" } else { "model.test" }.into());
        }
        let Report { contacts, dropped, .. } = log.report();
        assert_eq!((contacts.len(), dropped), (MAX_REPEATS + 2, 3998));
        assert_eq!(contacts[1].host.as_deref(), Some("answers.test"));
        for number in 0..5000 {
            add(format!("{number}.test"));
        }
        let Report { contacts, dropped, .. } = log.report();
        assert_eq!((contacts.len(), dropped), (MAX_REPEATS + MAX_FIRST_CONTACTS, 8000));
    }
}
