//! A node's network: its rules on the host, and namespaces made ahead of need.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_catalog::EgressRecords;
use aenv_common::lock;
use aenv_egress::Launcher;
use aenv_egress::protocol::Setup;
use aenv_guest_protocol::network::{GUEST, PREFIX_LENGTH};
use aenv_types::RecordingMode;
use ipnet::Ipv4Net;

use crate::gate::Gate;
use crate::host::{Firewall, Links};
use crate::namespace::{Namespace, compile_rules};
use crate::netlink::nftables::Ruleset;
use crate::netlink::route::Routing;
use crate::policy::address_of;
use crate::ranges::{PRIVATE, Ranges, UNROUTABLE};
use crate::resolver::Resolver;
use crate::{Domain, Endpoint, Error, NetworkLog, Policy, PolicyError, Uplink, failed};

/// How many namespaces wait for a sandbox.
const SPARE: usize = 16;
const RETRY_PAUSE: Duration = Duration::from_secs(5);

/// The operator's settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// Tells this node from others on the host, and stays the same across restarts.
    pub node: u32,
    /// Private ranges, and addresses of the node, that sandboxes may reach after all.
    pub opened: Vec<Ipv4Net>,
    /// Further ranges that no sandbox may reach, even if opened.
    pub closed: Vec<Ipv4Net>,
    /// Where the addresses of the links between host and namespaces come from, two for each.
    pub link_range: Ipv4Net,
    /// The servers that answer guests' lookups; if empty, the host's.
    pub dns_servers: Vec<SocketAddr>,
    /// Those of the egress gateway.
    pub gateway: GatewayConfig,
}

/// The operator's settings for the egress gateway.
#[derive(Clone, Debug)]
pub struct GatewayConfig {
    /// Runs the gateway when its argument is `egress`.
    pub program: PathBuf,
    /// What it is started with.
    pub setup: Setup,
    /// The hosts whose answers are cached.
    pub package_hosts: Vec<Domain>,
    /// A server on a private address that sandboxes may reach through it.
    pub endpoint: Option<Endpoint>,
}

/// A node's network. Dropping it removes its rules from the host, so it must outlive its sandboxes.
pub struct Network {
    maker: Arc<Maker>,
    spare: Mutex<Receiver<(Namespace, OwnedFd)>>,
    gate: Arc<Gate>,
    firewall: Firewall,
}

impl std::fmt::Debug for Network {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Network").finish_non_exhaustive()
    }
}

struct Maker {
    rules: Ruleset,
    links: Links,
}

impl Maker {
    fn make(&self) -> Result<(Namespace, OwnedFd), Error> {
        Namespace::create(&self.rules, &self.links)
    }
}

impl Network {
    /// Sets the host up, which needs root and the `nft` program. It blocks.
    pub fn start(config: Config, records: Arc<EgressRecords>) -> Result<Self, Error> {
        let Config { node, opened, closed, link_range, dns_servers, gateway } = config;
        // Positive, and never the default group.
        let group = node >> 2 | 1 << 30;
        let maker = Arc::new(Maker { rules: compile_rules()?, links: Links::new(link_range, group) });
        let firewall = Firewall::install(&format!("{node:08x}"), group, link_range, &opened)
            .map_err(failed("add the node's rules to the host's firewall"))?;
        crate::host::settings::adjust();

        let opened = Ranges::of(opened);
        let own_links = [link_range, Ipv4Net::new_assert(GUEST, PREFIX_LENGTH)];
        let never = Ranges::of(UNROUTABLE.into_iter().chain(own_links).chain(closed));
        let reachable = Ranges::all().without(&Ranges::of(PRIVATE)).with(&opened).without(&never);
        let GatewayConfig { program, setup, package_hosts, endpoint } = gateway;
        let (resolver, gateway, authority) =
            (Resolver(dns_servers), Launcher::new(program, setup), Default::default());
        let routing = Mutex::new(Routing::open().map_err(failed("read the host's routes"))?);
        let gate = Arc::new(Gate {
            routing,
            resolver,
            reachable,
            opened,
            endpoint,
            package_hosts,
            gateway,
            records,
            authority,
        });
        if let Some(endpoint) =
            gate.endpoint.as_ref().filter(|endpoint| gate.may_reach(*endpoint.address.ip()))
        {
            let why = format!(
                "sandboxes can reach {} without the gateway; close it with --close-range",
                endpoint.address.ip()
            );
            return Err(failed("keep the private endpoint private")(io::Error::other(why)));
        }

        // The thread holds one more while it waits for room.
        let (stock, spare) = sync_channel(SPARE - 1);
        // A host that cannot make one says so now, not at the first sandbox.
        let _ = stock.send(maker.make()?);
        let weak = Arc::downgrade(&maker);
        let refill = move || {
            while let Some(made) = weak.upgrade().map(|maker| maker.make()) {
                match made {
                    Ok(namespace) => drop(stock.send(namespace)),
                    Err(error) => {
                        tracing::warn!("{error}");
                        std::thread::sleep(RETRY_PAUSE);
                    }
                }
            }
        };
        std::thread::Builder::new()
            .name("namespaces".into())
            .spawn(refill)
            .map_err(failed("start a thread"))?;
        Ok(Self { maker, spare: Mutex::new(spare), gate, firewall })
    }

    /// A network under `policy` for one guest, and the tap for its VMM. Safe to drop.
    pub async fn connect(&self, policy: &Policy, log: Arc<NetworkLog>) -> Result<(Uplink, OwnedFd), Error> {
        let spare = lock(&self.spare).try_recv();
        let (namespace, tap) = match spare {
            Ok(namespace) => namespace,
            Err(_) => {
                let maker = self.maker.clone();
                tokio::task::spawn_blocking(move || maker.make())
                    .await
                    .map_err(failed("make a namespace"))??
            }
        };
        Ok((Uplink::start(namespace, self.gate.clone(), policy, log, None)?, tap))
    }

    /// Takes over an earlier server's uplink, from its [`Uplink::namespace`] and its address. It blocks.
    pub fn adopt(&self, namespace: OwnedFd, address: Ipv4Addr, policy: &Policy) -> Result<Uplink, Error> {
        let namespace = Namespace::adopt(namespace, address)?;
        Uplink::start(namespace, self.gate.clone(), policy, Arc::default(), Some(&self.maker.rules))
    }

    /// Refuses a proxy that no sandbox could reach.
    pub async fn check_proxy(&self, policy: &Policy) -> Result<(), PolicyError> {
        let Some((host, _)) = policy.proxy.as_deref().and_then(address_of) else { return Ok(()) };
        self.gate.locate(host).await.map(drop).map_err(PolicyError::BadProxy)
    }

    /// Makes the recording that `policy` adds to, or sees that the one that it replays exists.
    pub async fn prepare_recording(&self, policy: &Policy) -> Result<(), aenv_catalog::Error> {
        let (Some(recording), recordings) = (&policy.recording, &self.gate.records.recordings) else {
            return Ok(());
        };
        match recording.mode {
            RecordingMode::Record => recordings.create(&recording.name).await,
            RecordingMode::Replay => recordings.get(&recording.name).await.map(drop),
        }
    }

    /// The certificate with which the gateway signs, as PEM.
    pub async fn authority(&self) -> Result<String, Error> {
        crate::gate::certificate(self.gate.clone()).await
    }

    /// Says how much of the disk the gateway must leave free. It comes before the first connection.
    pub fn keep_free(&self, bytes: u64) {
        self.gate.gateway.keep_free(bytes);
    }

    /// Removes the node's rules from the host, once its last sandbox has stopped. It blocks.
    pub fn stop(&self) {
        self.firewall.remove();
    }
}
