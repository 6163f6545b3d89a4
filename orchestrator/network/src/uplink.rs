//! A running sandbox's network: its namespace, the policy in force, and the services that answer in it.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::gate::{self, Gate};
use crate::namespace::Namespace;
use crate::netlink::nftables::Nftables;
use crate::{Error, Policy, dns, failed};

/// A sandbox's way out. All of it goes once this is dropped and the tap is closed.
pub struct Uplink {
    /// Its sockets hold the namespace too.
    handle: Option<File>,
    nftables: Nftables,
    address: Ipv4Addr,
    gate: Arc<Gate>,
    policy: watch::Sender<Policy>,
    /// Tells the services to close their connections.
    resets: watch::Sender<()>,
    _services: JoinSet<()>,
}

impl Uplink {
    pub(crate) fn start(namespace: Namespace, gate: Arc<Gate>, policy: &Policy) -> Result<Self, Error> {
        let Namespace { handle, nftables, dns_udp, dns_tcp, gate: gate_listener, address } = namespace;
        let (sender, current) = watch::channel(policy.clone());
        let (mut services, (resets, reset)) = (JoinSet::new(), watch::channel(()));
        let register = || -> io::Result<_> {
            Ok((
                UdpSocket::from_std(dns_udp)?,
                TcpListener::from_std(dns_tcp)?,
                TcpListener::from_std(gate_listener)?,
            ))
        };
        let (dns_udp, dns_tcp, gate_listener) = register().map_err(failed("serve a sandbox's network"))?;
        let (resolver, for_dns) = (gate.resolver.clone(), current.clone());
        services.spawn(dns::serve_udp(dns_udp, resolver.clone(), for_dns.clone()));
        let answer = move |guest| dns::serve_tcp(guest, resolver.clone(), for_dns.clone());
        services.spawn(accept(dns_tcp, dns::MAX_QUERIES_IN_FLIGHT, reset.clone(), answer));
        let shared = gate.clone();
        let relay = move |guest| shared.clone().relay(guest, current.clone());
        services.spawn(accept(gate_listener, gate::MAX_CONNECTIONS, reset, relay));
        let mut uplink = Self {
            handle: Some(handle),
            nftables,
            address,
            gate,
            policy: sender,
            resets,
            _services: services,
        };
        uplink.set_policy(policy)?;
        Ok(uplink)
    }

    /// Puts `policy` in force, for open connections too. On an error the former one stays.
    pub fn set_policy(&mut self, policy: &Policy) -> Result<(), Error> {
        let reachable = &self.gate.reachable;
        let sets = [("open", policy.open(reachable)), ("by_name", policy.by_name(reachable))];
        self.nftables.fill_sets("aenv", &sets).map_err(failed("apply a network policy"))?;
        self.policy.send_replace(policy.clone());
        Ok(())
    }

    /// Breaks every connection, so that the uplink serves another guest as a new one would.
    pub fn reset(&mut self) -> Result<(), Error> {
        self.nftables.forget_connections().map_err(failed("forget a sandbox's connections"))?;
        self.resets.send_replace(());
        Ok(())
    }

    /// The address that the host sees the sandbox's packets come from.
    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// A descriptor of its namespace, which is of no use without `CAP_SYS_ADMIN`.
    pub fn namespace(&self) -> Result<OwnedFd, Error> {
        let handle = self.handle.as_ref().ok_or(io::ErrorKind::NotFound.into());
        handle.and_then(File::try_clone).map(Into::into).map_err(failed("share a network namespace"))
    }

    /// A path by which other programs can enter the namespace.
    pub fn namespace_path(&self) -> Option<String> {
        Some(format!("/proc/{}/fd/{}", std::process::id(), self.handle.as_ref()?.as_raw_fd()))
    }

    /// Saves a descriptor, where neither of those two is needed any more.
    pub fn close_namespace(&mut self) {
        self.handle = None;
    }
}

/// Serves up to `limit` connections at once. They end at a reset, or when this future is dropped.
async fn accept<F>(
    listener: TcpListener,
    limit: usize,
    mut reset: watch::Receiver<()>,
    serve: impl Fn(TcpStream) -> F,
) where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            Ok(()) = reset.changed() => {
                connections = JoinSet::new();
                continue;
            }
            accepted = listener.accept() => accepted,
        };
        let Ok((guest, _)) = accepted else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        // Closing now resets, which tells the guest at once and leaves no socket to hold the namespace.
        let _ = rustix::net::sockopt::set_socket_linger(&guest, Some(Duration::ZERO));
        while connections.try_join_next().is_some() {}
        if connections.len() < limit {
            connections.spawn(serve(guest));
        }
    }
}
