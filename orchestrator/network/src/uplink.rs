//! A running sandbox's network: its namespace, the policy in force, and the services that answer in it.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use aenv_guest_protocol::network::GATEWAY;
use rustix::net::sockopt;
use tokio::net::{TcpListener, UdpSocket};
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
        let Namespace { handle, nftables, events, dns_udp, gate: listener, address } = namespace;
        let register = || -> io::Result<_> {
            Ok((
                Session::new(gate, log, nftables, events)?,
                UdpSocket::from_std(dns_udp)?,
                TcpListener::from_std(listener)?,
            ))
        };
        let (session, dns_udp, listener) = register().map_err(failed("serve a sandbox's network"))?;
        session.set_policy(policy, current_rules).map_err(failed("apply a network policy"))?;
        let (mut services, (resets, reset)) = (JoinSet::new(), watch::channel(()));
        services.spawn(dns::serve_udp(dns_udp, session.clone()));
        services.spawn(accept(listener, session.clone(), reset));
        let for_log = session.clone();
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

/// Serves lookups and connections through the gateway, each up to its limit. They end at a reset, or when this future is
/// dropped.
async fn accept(listener: TcpListener, session: Arc<Session>, mut reset: watch::Receiver<()>) {
    let (mut lookups, mut connections) = (JoinSet::new(), JoinSet::new());
    loop {
        let accepted = tokio::select! {
            biased;
            Ok(()) = reset.changed() => {
                (lookups, connections) = (JoinSet::new(), JoinSet::new());
                continue;
            }
            accepted = listener.accept() => accepted,
        };
        let Ok((guest, _)) = accepted else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        // Closing now resets, which tells the guest at once and leaves no socket to hold the namespace.
        let _ = sockopt::set_socket_linger(&guest, Some(Duration::ZERO));
        let Ok(dialled) = sockopt::ip_original_dst(&guest) else { continue };
        if *dialled.ip() == GATEWAY {
            spawn_within(&mut lookups, dns::MAX_QUERIES_IN_FLIGHT, dns::serve_tcp(guest, session.clone()));
        } else {
            let serving = broker::serve(session.clone(), guest, dialled);
            spawn_within(&mut connections, broker::MAX_CONNECTIONS, serving);
        }
    }
}

/// Drops `task` if `limit` are still running.
fn spawn_within(
    tasks: &mut JoinSet<io::Result<()>>,
    limit: usize,
    task: impl Future<Output = io::Result<()>> + Send + 'static,
) {
    while tasks.try_join_next().is_some() {}
    if tasks.len() < limit {
        tasks.spawn(task);
    }
}
