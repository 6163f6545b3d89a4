//! Copying a ruleset from one namespace to others, and filling its sets.
//!
//! Rules are written as text and compiled by `nft`, once. Reading them back from the kernel gives
//! messages that can be sent to any number of namespaces, each in a fraction of the time that `nft` takes
//! to start.

use std::io;

use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{RecvFlags, recv};

use super::conntrack::{self, Counted, Flow};
use super::{ACK, CREATE, Message, NESTED, Socket, attributes};
use crate::ranges::Ranges;

const SET_ID: u16 = 10;
const LIST_TABLE: u16 = 1;
const LIST_SET: u16 = 2;
const LIST_ELEMENTS: u16 = 3;
const LIST_ELEMENT: u16 = 1;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_FLAGS: u16 = 3;
const DATA_VALUE: u16 = 1;
/// Keeps a list within an attribute's 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 2000;

/// What is copied, in order: how to list it, how to make it, and the attributes that define it. The
/// others, such as handles and counts, are the kernel's to assign.
const COPIED: [(i32, i32, &[u16]); 4] = [
    // Name.
    (libc::NFT_MSG_GETTABLE, libc::NFT_MSG_NEWTABLE, &[1]),
    // Table, name, hook, policy, type.
    (libc::NFT_MSG_GETCHAIN, libc::NFT_MSG_NEWCHAIN, &[1, 3, 4, 5, 7]),
    // Table, name, flags, the key's type and length, user data.
    (libc::NFT_MSG_GETSET, libc::NFT_MSG_NEWSET, &[1, 2, 3, 4, 5, 13]),
    // Table, chain, expressions.
    (libc::NFT_MSG_GETRULE, libc::NFT_MSG_NEWRULE, &[1, 2, 4]),
];

fn message(kind: i32, flags: i32) -> Message {
    Message::new((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, flags, &[libc::NFPROTO_INET as u8, 0, 0, 0])
}

/// The `inet` tables of a namespace, with their sets empty. They must use no anonymous set.
pub struct Ruleset(Vec<Message>);

pub struct Nftables(Socket);

impl Nftables {
    pub fn open() -> io::Result<Self> {
        Socket::open(Some(NETFILTER)).map(Self)
    }

    pub fn read_ruleset(&mut self) -> io::Result<Ruleset> {
        let mut messages = Vec::new();
        for (list, make, kept) in COPIED {
            for object in self.0.exchange(&[message(list, libc::NLM_F_DUMP)])? {
                let mut copy = attributes(object.get(4..).unwrap_or_default())
                    .filter(|(kind, _)| kept.contains(&(kind & !NESTED)))
                    .fold(message(make, CREATE | libc::NLM_F_APPEND), |copy, (kind, value)| {
                        copy.attribute(kind, value)
                    });
                if make == libc::NFT_MSG_NEWSET {
                    copy = copy.attribute(SET_ID, &(messages.len() as u32).to_be_bytes());
                }
                messages.push(copy);
            }
        }
        Ok(Ruleset(messages))
    }

    pub fn load(&mut self, ruleset: &Ruleset) -> io::Result<()> {
        self.transact(ruleset.0.clone())
    }

    /// Replaces the contents of interval sets, all at one instant.
    pub fn fill_sets(&mut self, table: &str, sets: &[(&str, Ranges)]) -> io::Result<()> {
        self.transact(filling(table, sets))
    }

    /// The same, and at that instant the table is replaced by `ruleset`.
    pub fn replace(&mut self, table: &str, ruleset: &Ruleset, sets: &[(&str, Ranges)]) -> io::Result<()> {
        let delete = message(libc::NFT_MSG_DELTABLE, ACK).text(LIST_TABLE, table);
        self.transact([vec![delete], ruleset.0.clone(), filling(table, sets)].concat())
    }

    /// Empties the namespace's table of connections.
    pub fn forget_connections(&mut self) -> io::Result<()> {
        conntrack::flush(&mut self.0)
    }

    /// What is in that table.
    pub fn connections(&mut self) -> io::Result<Vec<(Flow, Counted)>> {
        conntrack::list(&mut self.0)
    }

    fn transact(&mut self, messages: Vec<Message>) -> io::Result<()> {
        let marker = |kind: i32| Message::new(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]);
        let batch =
            [vec![marker(libc::NFNL_MSG_BATCH_BEGIN)], messages, vec![marker(libc::NFNL_MSG_BATCH_END)]];
        self.0.exchange(&batch.concat()).map(drop)
    }
}

fn filling(table: &str, sets: &[(&str, Ranges)]) -> Vec<Message> {
    let mut messages = Vec::new();
    for (set, ranges) in sets {
        let about_set = |kind, flags| message(kind, flags).text(LIST_TABLE, table).text(LIST_SET, set);
        messages.push(about_set(libc::NFT_MSG_DELSETELEM, ACK));
        let elements: Vec<(u32, i32)> = (ranges.bounds())
            .flat_map(|(start, end)| {
                [Some((start, 0)), end.map(|end| (end, libc::NFT_SET_ELEM_INTERVAL_END))]
            })
            .flatten()
            .collect();
        for chunk in elements.chunks(ELEMENTS_PER_MESSAGE) {
            let add = about_set(libc::NFT_MSG_NEWSETELEM, ACK | CREATE);
            messages.push(add.nested(LIST_ELEMENTS, |list| chunk.iter().fold(list, add_element)));
        }
    }
    messages
}

fn add_element(list: Message, (address, flags): &(u32, i32)) -> Message {
    list.nested(LIST_ELEMENT, |element| {
        element
            .nested(ELEMENT_KEY, |key| key.attribute(DATA_VALUE, &address.to_be_bytes()))
            .attribute(ELEMENT_FLAGS, &flags.to_be_bytes())
    })
}

/// Hears of every change to a namespace's rules.
pub struct Changes(Socket);

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        let socket = Socket::open(Some(NETFILTER))?;
        rustix::net::bind(&socket.0, &SocketAddrNetlink::new(0, 1 << (libc::NFNLGRP_NFTABLES - 1)))?;
        Ok(Self(socket))
    }

    /// Waits for a change, and skips all that are queued. An overflow of the queue is a change too.
    pub fn wait(&self) {
        let _ = recv(&self.0.0, &mut [0], RecvFlags::empty());
        while recv(&self.0.0, &mut [0], RecvFlags::DONTWAIT).is_ok() {}
    }
}
