//! What all sandboxes' ways through the gateway have in common: where the node may dial, and what it has to offer.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_catalog::EgressRecords;
use aenv_common::{describe, lock};
use aenv_egress::{Authority, AuthorityPem, Launcher, Name};
use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::netlink::route::Routing;
use crate::ranges::Ranges;
use crate::resolver::Resolver;
use crate::{Error, failed};

/// What a name resolves to that only the gateway can serve. It is reserved for documentation, so no host has it.
pub const STAND_IN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 254);
const TIMEOUT: Duration = Duration::from_secs(10);
/// A server that has vanished is noticed after this silence and a few probes.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// It dials from the host's namespace, so it must keep to what the firewall would allow.
pub struct Gate {
    pub resolver: Resolver,
    pub routing: Mutex<Routing>,
    /// All that the node lets any sandbox reach,
    pub reachable: Ranges,
    /// and the part of that where the node's own addresses are open too.
    pub opened: Ranges,
    pub endpoint: Option<Endpoint>,
    pub package_hosts: Vec<Domain>,
    pub gateway: Launcher,
    pub records: Arc<EgressRecords>,
    pub authority: OnceCell<Authority>,
}

impl Gate {
    pub fn may_reach(&self, address: Ipv4Addr) -> bool {
        let is_remote = || lock(&self.routing).is_remote(address).unwrap_or(false);
        address != STAND_IN
            && self.reachable.contains(address)
            && (self.opened.contains(address) || is_remote())
    }

    pub fn endpoint_named(&self, name: &Name) -> Option<&Endpoint> {
        self.endpoint.as_ref().filter(|endpoint| endpoint.name == *name)
    }

    pub fn is_package_host(&self, name: &Name) -> bool {
        self.package_hosts.iter().any(|domain| domain.matches(name))
    }

    /// The addresses of a name, or an address itself, that any sandbox may reach. The error says why there are none.
    pub async fn locate(&self, host: &str) -> Result<Vec<Ipv4Addr>, String> {
        let mut addresses = match Name::parse(host) {
            Some(name) => self
                .resolver
                .addresses(&name)
                .await
                .map_err(|_| format!("no name server answered for {host}"))?,
            None => Vec::from_iter(host.parse::<Ipv4Addr>()),
        };
        if addresses.is_empty() {
            return Err(format!("{host} has no IPv4 address"));
        }
        addresses.retain(|address| self.may_reach(*address));
        if addresses.is_empty() {
            Err(format!("{host} is at an address that no sandbox may reach"))
        } else {
            Ok(addresses)
        }
    }

    pub async fn authority(&self) -> Result<&Authority, String> {
        let load = async || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            let candidate = serde_json::to_string(&AuthorityPem::generate()?)?;
            let stored = timeout(TIMEOUT, self.records.authority(candidate)).await??;
            Ok(Authority::new(serde_json::from_str(&stored)?)?)
        };
        let loaded = self.authority.get_or_try_init(load).await;
        loaded.map_err(|error| {
            format!("the node's certificate authority cannot be loaded: {}", describe(&*error))
        })
    }
}

/// The authority's, as PEM.
pub async fn certificate(gate: Arc<Gate>) -> Result<String, Error> {
    let authority = gate.authority().await.map_err(io::Error::other).map_err(failed("end TLS"))?;
    Ok(authority.certificate().into())
}

/// The first of these that answers.
pub async fn connect(addresses: &[Ipv4Addr], port: u16) -> io::Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::HostUnreachable.into());
    for &address in addresses.iter().take(4) {
        let late = |_| Err(io::Error::other(format!("no answer within {} s", TIMEOUT.as_secs())));
        outcome =
            timeout(TIMEOUT, TcpStream::connect(SocketAddrV4::new(address, port))).await.unwrap_or_else(late);
        if outcome.is_ok() {
            break;
        }
    }
    let server = outcome?;
    sockopt::set_socket_keepalive(&server, true)?;
    sockopt::set_tcp_keepidle(&server, KEEP_ALIVE)?;
    sockopt::set_tcp_keepintvl(&server, KEEP_ALIVE / 3)?;
    server.set_nodelay(true).map(|()| server)
}
