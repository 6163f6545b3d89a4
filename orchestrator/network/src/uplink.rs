//! A running sandbox's network: its namespace, the policy in force, and the services that answer in it.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::gate::Gate;
use crate::log::{NetworkLog, Refresh};
use crate::namespace::Namespace;
use crate::netlink::nftables::Ruleset;
use crate::session::Session;
use crate::{Error, Policy, broker, dns, failed};

/// A sandbox's way out. All of it goes once this is dropped and the tap is closed.
pub struct Uplink {
    /// Its sockets hold the namespace too.
    handle: Option<File>,
    address: Ipv4Addr,
    session: Arc<Session>,
    /// Tells the services to close their connections.
    resets: watch::Sender<()>,
    _services: JoinSet<()>,
}

impl Drop for Uplink {
    /// The bytes of open connections go with the namespace.
    fn drop(&mut self) {
        self.session.refresh();
    }
}

impl Uplink {
    /// `current_rules` are for a namespace that an earlier release may have made.
    pub(crate) fn start(
        namespace: Namespace,
        gate: Arc<Gate>,
        policy: &Policy,
        log: Arc<NetworkLog>,
        current_rules: Option<&Ruleset>,
    ) -> Result<Self, Error> {
        let Namespace { handle, nftables, events, dns_udp, dns_tcp, gate: gate_listener, address } =
            namespace;
        let register = || -> io::Result<_> {
            Ok((
                Session::new(gate, log, nftables, events)?,
                UdpSocket::from_std(dns_udp)?,
                TcpListener::from_std(dns_tcp)?,
                TcpListener::from_std(gate_listener)?,
            ))
        };
        let (session, dns_udp, dns_tcp, gate_listener) =
            register().map_err(failed("serve a sandbox's network"))?;
        session.set_policy(policy, current_rules).map_err(failed("apply a network policy"))?;
        let (mut services, (resets, reset)) = (JoinSet::new(), watch::channel(()));
        let [for_dns, for_gateway, for_log] = [(); 3].map(|()| session.clone());
        services.spawn(dns::serve_udp(dns_udp, session.clone()));
        let answer = move |guest| dns::serve_tcp(guest, for_dns.clone());
        services.spawn(accept(dns_tcp, dns::MAX_QUERIES_IN_FLIGHT, reset.clone(), answer));
        let serve = move |guest| broker::serve(for_gateway.clone(), guest);
        services.spawn(accept(gate_listener, broker::MAX_CONNECTIONS, reset, serve));
        services.spawn(async move { for_log.flows.follow().await });
        Ok(Self { handle: Some(handle), address, session, resets, _services: services })
    }

    /// Puts `policy` in force, for open connections too. On an error the former one stays.
    pub fn set_policy(&mut self, policy: &Policy) -> Result<(), Error> {
        self.session.set_policy(policy, None).map_err(failed("apply a network policy"))
    }

    /// Breaks every connection, so that the uplink serves another guest as a new one would.
    pub fn reset(&mut self) -> Result<(), Error> {
        self.session.forget_connections().map_err(failed("forget a sandbox's connections"))?;
        self.resets.send_replace(());
        self.set_trusted(false);
        Ok(())
    }

    /// Where its contacts are noted.
    pub fn log(&self) -> &Arc<NetworkLog> {
        &self.session.log
    }

    /// Whether the gateway has a use for the guest's trust under `policy`, or under any if there is none.
    pub fn wants_trust(&self, policy: Option<&Policy>) -> bool {
        let gate = &self.session.gate;
        let has_offers = gate.endpoint.is_some() || !gate.package_hosts.is_empty();
        policy.is_some_and(Policy::ends_tls) || (has_offers && !policy.is_some_and(Policy::allows_nothing))
    }

    /// The certificate that the guest must trust, as PEM.
    pub fn authority(&self) -> impl Future<Output = Result<String, Error>> + use<> {
        crate::gate::certificate(self.session.gate.clone())
    }

    /// Whether the guest has been given the node's authority. Until it has, its packages over TLS go past the cache.
    pub fn is_trusted(&self) -> bool {
        self.session.is_trusted.load(Ordering::Relaxed)
    }

    /// See [`Self::is_trusted`].
    pub fn set_trusted(&self, is_trusted: bool) {
        self.session.is_trusted.store(is_trusted, Ordering::Relaxed);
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
