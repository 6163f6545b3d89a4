//! Connections that are allowed by name.
//!
//! Where a policy allows domains, the namespace sends TCP for every address that is not open here. The
//! gate reads the name from the TLS or HTTP opening, resolves it itself, and relays to that. The address
//! that the guest dialled is ignored, so an allowed name cannot be used to reach another host. And as no
//! address is ever opened for a name, other sites that share one stay closed.

pub mod sniff;

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;

use self::sniff::{Sniffed, sniff};
use crate::Policy;
use crate::dns::Resolver;
use crate::netlink::route::Routing;
use crate::policy::Name;
use crate::ranges::Ranges;

/// Each takes two sockets of the node's.
pub const MAX_CONNECTIONS: usize = 512;
const MAX_OPENING_BYTES: usize = 32 << 10;
/// After each, all that has come is parsed anew.
const MAX_OPENING_READS: usize = 256;
const RELAY_BUFFER_BYTES: usize = 32 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);

/// It dials from the host's namespace, so it must keep to what the firewall would allow.
pub struct Gate {
    pub resolver: Arc<Resolver>,
    /// All that the node lets any sandbox reach,
    pub reachable: Ranges,
    /// and the part of that where the node's own addresses are open too.
    pub opened: Ranges,
}

impl Gate {
    /// Relays one connection for as long as the policy allows it.
    pub async fn relay(
        self: Arc<Self>,
        mut guest: TcpStream,
        mut policy: watch::Receiver<Policy>,
    ) -> io::Result<()> {
        let port = sockopt::ip_original_dst(&guest)?.port();
        let (name, opening) = timeout(TIMEOUT, read_opening(&mut guest)).await??;
        if !policy.borrow().allows_name(&name) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let (mut server, address) = self.dial(&name, port).await?;
        let copy = async {
            guest.set_nodelay(true)?;
            server.set_nodelay(true)?;
            server.write_all(&opening).await?;
            tokio::io::copy_bidirectional_with_sizes(
                &mut guest,
                &mut server,
                RELAY_BUFFER_BYTES,
                RELAY_BUFFER_BYTES,
            )
            .await
        };
        tokio::select! {
            biased;
            _ = policy.wait_for(|policy| !policy.allows_name(&name) && policy.denies(address)) => Ok(()),
            // Only a connection that ended in good order is closed in good order; any other is reset.
            copied = copy => copied.and_then(|_| Ok(sockopt::set_socket_linger(&guest, None)?)),
        }
    }

    async fn dial(&self, name: &Name, port: u16) -> io::Result<(TcpStream, Ipv4Addr)> {
        for address in self.resolver.addresses(name).await? {
            if self.may_reach(address)
                && let Ok(Ok(server)) = timeout(TIMEOUT, TcpStream::connect((address, port))).await
            {
                return Ok((server, address));
            }
        }
        Err(io::ErrorKind::HostUnreachable.into())
    }

    fn may_reach(&self, address: Ipv4Addr) -> bool {
        let is_remote =
            || Routing::open().and_then(|mut routing| routing.is_remote(address)).unwrap_or(false);
        self.reachable.contains(address) && (self.opened.contains(address) || is_remote())
    }
}

async fn read_opening(guest: &mut (impl AsyncRead + Unpin)) -> io::Result<(Name, Vec<u8>)> {
    let mut opening = Vec::with_capacity(4096);
    for _ in 0..MAX_OPENING_READS {
        if opening.len() >= MAX_OPENING_BYTES || guest.read_buf(&mut opening).await? == 0 {
            break;
        }
        match sniff(&opening) {
            Sniffed::Named(name) => return Ok((name, opening)),
            Sniffed::Incomplete => {}
            Sniffed::Nameless => break,
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_opening_may_not_be_endless_or_come_in_endless_pieces() {
        for (piece, padding, is_taken) in
            [(1, 100, true), (1, 300, false), (536, 30_000, true), (536, 70_000, false)]
        {
            let (mut guest, mut gate) = tokio::io::duplex(piece);
            let opening = format!("GET / HTTP/1.1\r\nhost: a.test\r\npad: {}\r\n\r\n", "x".repeat(padding));
            tokio::spawn(async move { guest.write_all(opening.as_bytes()).await });
            assert_eq!(read_opening(&mut gate).await.is_ok(), is_taken, "{padding} in pieces of {piece}");
        }
    }
}
