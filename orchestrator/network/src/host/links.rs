//! The host's ends of the veth pairs.
//!
//! A link is named after its address, and the kernel keeps names unique. So nodes that share a host share
//! the range without knowing of each other, and a crash leaves no lease behind.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering};

use ipnet::Ipv4Net;

use super::LINK_PREFIX;
use crate::netlink::route::{Routing, mac_of};

/// The two addresses of a /31.
pub struct Link {
    pub host: Ipv4Addr,
    pub peer: Ipv4Addr,
}

pub struct Links {
    range: Ipv4Net,
    /// Marks this node's links for its firewall.
    group: u32,
    /// Goes round, so that the host has forgotten an address's connections before it is used again.
    next: AtomicU32,
}

impl Links {
    pub fn new(range: Ipv4Net, group: u32) -> Self {
        Self { range, group, next: AtomicU32::new(std::process::id().wrapping_mul(251)) }
    }

    /// Links the host to `namespace`, where the other end is called `peer_name` and is not yet set up.
    pub fn add(&self, peer_name: &str, namespace: BorrowedFd<'_>) -> io::Result<Link> {
        let mut routing = Routing::open()?;
        let count = self.range.hostmask().to_bits().div_ceil(2);
        for _ in 0..count {
            let host =
                self.range.network().to_bits() + 2 * (self.next.fetch_add(1, Ordering::Relaxed) % count);
            let name = format!("{LINK_PREFIX}{host:08x}");
            let (host, peer) = (Ipv4Addr::from(host), Ipv4Addr::from(host + 1));
            match routing.add_veth((&name, mac_of(host)), self.group, (peer_name, mac_of(peer)), namespace) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                other => other?,
            }
            let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1");
            routing.configure(&name, host, 31, None, (peer, Some(mac_of(peer))))?;
            return Ok(Link { host, peer });
        }
        Err(io::Error::other(format!("every address of {} is taken", self.range)))
    }
}
