//! Links, addresses and routes.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::{ACK, CREATE, Message, Socket};

const NEW: i32 = ACK | CREATE | libc::NLM_F_EXCL;
const VETH_INFO_PEER: u16 = 1;
const NTF_EXT_LEARNED: u8 = 1 << 4;
const INET: u8 = libc::AF_INET as u8;

/// `struct ifinfomsg`, which sets `flags` on the link with `index`.
fn link_header(index: u32, flags: u32) -> Vec<u8> {
    [0, 0, index, flags, flags].map(u32::to_ne_bytes).as_flattened()[4..].to_vec()
}

/// A link's Ethernet address follows from its IP address. One that the kernel chose at random, udev would replace.
pub fn mac_of(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [0x02, 0xAE, a, b, c, d]
}

pub struct Routing(Socket);

impl Routing {
    pub fn open() -> io::Result<Self> {
        Socket::open(None).map(Self)
    }

    /// Makes a veth pair with `group` here, and its peer in another namespace. Each end has a name and an address.
    pub fn add_veth(
        &mut self,
        name: (&str, [u8; 6]),
        group: u32,
        peer: (&str, [u8; 6]),
        peer_namespace: BorrowedFd<'_>,
    ) -> io::Result<()> {
        // The default is a pair of queues for each CPU.
        let end = |message: Message, (name, mac): (&str, [u8; 6])| {
            (message.text(libc::IFLA_IFNAME, name))
                .attribute(libc::IFLA_ADDRESS, &mac)
                .attribute(libc::IFLA_NUM_TX_QUEUES, &1u32.to_ne_bytes())
                .attribute(libc::IFLA_NUM_RX_QUEUES, &1u32.to_ne_bytes())
        };
        let peer = |message: Message| {
            end(message.bytes(&link_header(0, 0)), peer)
                .attribute(libc::IFLA_NET_NS_FD, &peer_namespace.as_raw_fd().to_ne_bytes())
        };
        let message = end(Message::new(libc::RTM_NEWLINK, NEW, &link_header(0, 0)), name)
            .attribute(libc::IFLA_GROUP, &group.to_ne_bytes())
            .nested(libc::IFLA_LINKINFO, |info| {
                info.text(libc::IFLA_INFO_KIND, "veth")
                    .nested(libc::IFLA_INFO_DATA, |data| data.framed(VETH_INFO_PEER, peer))
            });
        self.0.exchange(&[message]).map(drop)
    }

    /// Gives a link its addresses and its one neighbour, and brings it up.
    ///
    /// All namespaces share one table of neighbours, which by default holds 1024. It does not count those that are
    /// permanent or marked as learned elsewhere. One without a known address is of the second kind, and is found by ARP.
    pub fn configure(
        &mut self,
        name: &str,
        address: Ipv4Addr,
        prefix: u8,
        mac: Option<[u8; 6]>,
        (neighbour, its_mac): (Ipv4Addr, Option<[u8; 6]>),
    ) -> io::Result<()> {
        let query = Message::new(libc::RTM_GETLINK, 0, &link_header(0, 0)).text(libc::IFLA_IFNAME, name);
        let answers = self.0.exchange(&[query])?;
        let index =
            *answers.first().and_then(|link| link.get(4..)?.first_chunk()).ok_or(io::ErrorKind::NotFound)?;
        let up = Message::new(
            libc::RTM_SETLINK,
            ACK,
            &link_header(u32::from_ne_bytes(index), libc::IFF_UP as u32),
        );
        let up = mac.iter().fold(up, |message, mac| message.attribute(libc::IFLA_ADDRESS, mac));
        let add = Message::new(libc::RTM_NEWADDR, NEW, [[INET, prefix, 0, 0], index].as_flattened())
            .attribute(libc::IFA_LOCAL, &address.octets());
        let (state, flags) = if its_mac.is_some() { (libc::NUD_PERMANENT, 0) } else { (0, NTF_EXT_LEARNED) };
        let [low, high] = state.to_ne_bytes();
        let header = [[INET, 0, 0, 0], index, [low, high, flags, 0]];
        let meet =
            Message::new(libc::RTM_NEWNEIGH, ACK | CREATE | libc::NLM_F_REPLACE, header.as_flattened())
                .attribute(libc::NDA_DST, &neighbour.octets());
        let meet = its_mac.iter().fold(meet, |message, mac| message.attribute(libc::NDA_LLADDR, mac));
        self.0.exchange(&[up, add, meet]).map(drop)
    }

    pub fn add_default_route(&mut self, gateway: Ipv4Addr) -> io::Result<()> {
        let route =
            [INET, 0, 0, 0, libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, 0, libc::RTN_UNICAST, 0, 0, 0, 0];
        let message =
            Message::new(libc::RTM_NEWROUTE, NEW, &route).attribute(libc::RTA_GATEWAY, &gateway.octets());
        self.0.exchange(&[message]).map(drop)
    }

    /// Whether packets for `address` leave this host, for one other.
    pub fn is_remote(&mut self, address: Ipv4Addr) -> io::Result<bool> {
        let query = Message::new(libc::RTM_GETROUTE, 0, &[INET, 32, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0])
            .attribute(libc::RTA_DST, &address.octets());
        Ok(self.0.exchange(&[query])?.first().and_then(|route| route.get(7)) == Some(&libc::RTN_UNICAST))
    }
}
