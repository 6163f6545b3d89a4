//! Hearing of a namespace's connections from connection tracking, and of those that its rules refuse from their log.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, RawFd};

use rustix::io::Errno;
use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{RecvFlags, recv, sockopt};

use super::{ACK, Message, NESTED, Socket, attributes, messages_in};

/// That of `log group` in the rules.
const LOG_GROUP: u16 = 1;
const BUFFER_BYTES: usize = 1 << 20;

const NEW: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8) as u16;
const GET: u16 = NEW | 1;
const DELETE: u16 = NEW | 2;
const LOGGED: u16 = (libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_PACKET) as u16;
const CONFIGURE_LOG: u16 = (libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_CONFIG) as u16;

// From `linux/netfilter/nfnetlink_conntrack.h`.
const ORIGINAL_TUPLE: u16 = 1;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const IP_DESTINATION: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;
const ICMP_ID: u16 = 4;
const COUNTERS: [u16; 2] = [9, 10];
const COUNTER_BYTES: u16 = 2;

/// A connection of the guest's. Without ports, `source_port` is ICMP's ID or 0, and the destination's port is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub protocol: u8,
    pub source_port: u16,
    pub destination: SocketAddrV4,
}

/// The bytes that the guest has sent and received.
pub type Counted = [u64; 2];

pub enum Event {
    Began(Flow),
    Ended(Flow, Counted),
    /// With the size of its first packet.
    Refused(Flow, u64),
    /// Events were lost.
    Overflow,
}

pub struct Events(Socket);

impl AsRawFd for Events {
    fn as_raw_fd(&self) -> RawFd {
        self.0.0.as_raw_fd()
    }
}

impl Events {
    /// In the calling thread's namespace.
    pub fn subscribe() -> io::Result<Self> {
        let mut socket = Socket::open(Some(NETFILTER))?;
        let [high, low] = LOG_GROUP.to_be_bytes();
        let copy_headers = [0, 0, 0, 128, libc::NFULNL_COPY_PACKET as u8, 0];
        let bind = Message::new(CONFIGURE_LOG, ACK, &[libc::AF_UNSPEC as u8, 0, high, low])
            .attribute(libc::NFULA_CFG_CMD as u16, &[libc::NFULNL_CFG_CMD_BIND as u8])
            .attribute(libc::NFULA_CFG_MODE as u16, &copy_headers);
        let groups = 1 << (libc::NFNLGRP_CONNTRACK_NEW - 1) | 1 << (libc::NFNLGRP_CONNTRACK_DESTROY - 1);
        rustix::net::bind(&socket.0, &SocketAddrNetlink::new(0, groups))?;
        sockopt::set_socket_recv_buffer_size_force(&socket.0, BUFFER_BYTES)?;
        socket.exchange(&[bind]).map(|_| Self(socket))
    }

    /// The events of the next datagram, unless there is none.
    pub fn next(&self) -> Option<Vec<Event>> {
        let mut buffer = [0; 8192];
        let len = match recv(&self.0.0, &mut buffer, RecvFlags::DONTWAIT) {
            Err(Errno::NOBUFS) => return Some(vec![Event::Overflow]),
            received => received.ok()?.0,
        };
        let event = |(kind, body): (u16, &[u8])| match kind {
            NEW => Some(Event::Began(tracked(body)?.0)),
            DELETE => tracked(body).map(|(flow, counted)| Event::Ended(flow, counted)),
            LOGGED => refused(find(body.get(4..)?, libc::NFULA_PAYLOAD as u16)?),
            _ => None,
        };
        Some(messages_in(&buffer[..len]).filter_map(event).collect())
    }
}

pub(super) fn list(socket: &mut Socket) -> io::Result<Vec<(Flow, Counted)>> {
    let entries = socket.exchange(&[Message::new(GET, libc::NLM_F_DUMP, &[libc::AF_INET as u8, 0, 0, 0])])?;
    Ok(entries.iter().filter_map(|entry| tracked(entry)).collect())
}

pub(super) fn flush(socket: &mut Socket) -> io::Result<()> {
    socket.exchange(&[Message::new(DELETE, ACK, &[0; 4])]).map(drop)
}

fn find(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find(|(kind, _)| kind & !NESTED == wanted).map(|(_, value)| value)
}

fn tracked(body: &[u8]) -> Option<(Flow, Counted)> {
    let body = body.get(4..)?;
    let tuple = find(body, ORIGINAL_TUPLE)?;
    let (ip, transport) = (find(tuple, TUPLE_IP)?, find(tuple, TUPLE_PROTOCOL)?);
    let port = |kind| Some(u16::from_be_bytes(*find(transport, kind)?.first_chunk()?));
    let address = Ipv4Addr::from_octets(*find(ip, IP_DESTINATION)?.first_chunk()?);
    let flow = Flow {
        protocol: *find(transport, PROTOCOL_NUMBER)?.first()?,
        source_port: port(SOURCE_PORT).or_else(|| port(ICMP_ID)).unwrap_or(0),
        destination: SocketAddrV4::new(address, port(DESTINATION_PORT).unwrap_or(0)),
    };
    let bytes = |kind| Some(u64::from_be_bytes(*find(find(body, kind)?, COUNTER_BYTES)?.first_chunk()?));
    Some((flow, COUNTERS.map(|kind| bytes(kind).unwrap_or(0))))
}

/// `packet` is the beginning of what the guest sent.
fn refused(packet: &[u8]) -> Option<Event> {
    let header: &[u8; 20] = packet.first_chunk()?;
    let (protocol, transport) = (header[9], packet.get(usize::from(header[0] & 15) * 4..)?);
    let has_ports = [libc::IPPROTO_TCP, libc::IPPROTO_UDP].contains(&protocol.into());
    let [a, b, c, d] = transport.first_chunk().copied().filter(|_| has_ports).unwrap_or_default();
    let destination =
        SocketAddrV4::new(Ipv4Addr::from_octets(*header.last_chunk()?), u16::from_be_bytes([c, d]));
    let flow = Flow { protocol, source_port: u16::from_be_bytes([a, b]), destination };
    Some(Event::Refused(flow, u16::from_be_bytes([header[2], header[3]]).into()))
}
