//! One node. It puts the store, the machines, the sandboxes and the API together, and turns signals into
//! their effects.
//!
//! It has no orderly way of leaving its sandboxes to a successor, because it needs none: whenever it is
//! killed, they run on and the next server adopts them.

use std::any::Any;
use std::fs::{File, TryLockError};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_api::{Api, GatewayTls, Keys};
use aenv_build::Builder;
use aenv_catalog::EgressRecords;
use aenv_common::create_private_dir;
use aenv_machine::{Host, HostConfig};
use aenv_network::{GatewayConfig, Network};
use aenv_sandbox::Node;
use aenv_store::{RemoteConfig, Store, StoreConfig};
use anyhow::{Context, Result, bail, ensure};

use crate::front::{self, Listeners};
use crate::settings::Settings;
use crate::{cluster, sibling};

/// In the data directory: the files by which VMMs are found again.
const VMMS: &str = "vmms";

pub async fn run(settings: Settings) -> Result<()> {
    settings.front.start_log();
    let (vmms, mut kept_alive) = (settings.data_dir().join(VMMS), Vec::new());
    let outcome = serve(settings, &mut kept_alive).await;
    if let Err(error) = &outcome
        && aenv_machine::has_guests(&vmms)
    {
        // Clearing up would take the guests along.
        crate::complain(error);
        std::process::exit(1);
    }
    outcome
}

/// What guests depend on goes into `kept_alive`, and so outlasts a failure.
async fn serve(settings: Settings, kept_alive: &mut Vec<Box<dyn Any>>) -> Result<()> {
    // All that can be wrong with the settings shows before anything slow begins.
    Settings::warn_of_unused_variables();
    let (mut config, tls, addresses) = (settings.node()?, settings.front.tls()?, settings.addresses()?);
    let (store_dir, cluster) = (config.data_dir.join("store"), settings.cluster.open()?);
    ensure!(
        cluster.is_none() || settings.repository.can_be_shared(),
        "--etcd needs a --repository that all nodes share, and that has conditional writes"
    );
    let (gateway, is_in_cluster) = (settings.egress.gateway(&config.data_dir)?, cluster.is_some());
    let secrets_keys = settings.egress.keys(cluster.as_ref().map(|(_, secret)| secret))?;
    let remote = settings.repository.config(&config.data_dir, settings.api().node_id)?;
    let claim = claim(&config.data_dir)?;
    aenv_storage::save_registries(&store_dir, &settings.registries())
        .context("cannot write the settings for registries")?;
    let keys = Keys::open(&config.data_dir, front::api_keys().as_deref())?;
    let listeners = Listeners::bind(&addresses, tls)?;

    let gateway_tls = match cluster {
        Some((etcd, secret)) => {
            let registration = settings.membership.registration(settings.api().node_id, addresses[0])?;
            let member = settings
                .membership
                .member(etcd, registration, &config.data_dir, &settings.cluster.cluster_id)
                .await?;
            config.member = Some(member.clone());
            let gateway_tls = GatewayTls::new(&secret, member.tag);
            cluster::meet_peers(member, secret, addresses[0].port(), store_dir).map(|()| Some(gateway_tls))
        }
        None => aenv_storage::save_roster(&store_dir, None).map(|()| None),
    };
    let gateway_tls = gateway_tls.context("cannot write the list of peers")?;

    let mut stop = std::pin::pin!(front::stop_signal()?);
    let store = open_store(&settings, remote)?;
    kept_alive.push(Box::new(store.clone()));
    settings.repository.check(&store).await?;
    let host = open_host(&settings, &store)?;
    let egress = EgressRecords::new(&config.data_dir, store.clone(), &secrets_keys, is_in_cluster);
    let network = open_network(&settings, gateway, egress.clone())?;
    kept_alive.push(Box::new(network.clone()));
    // Those must be adopted before they can be paused.
    let has_guests = aenv_machine::has_guests(&config.data_dir.join(VMMS));
    config.network = network.clone();
    let node = tokio::select! {
        node = Node::open(config, store.clone(), host) => node.context("cannot start the node")?,
        () = &mut stop, if !has_guests => return Ok(()),
    };
    settings.repository.keep_up(&store);
    let builder = Builder::open(node.clone(), store.clone(), settings.builds()).await;
    let builder = builder.context("cannot keep builds, uploads and images")?;
    let api = Api::new(node.clone(), builder, egress, keys, settings.api());
    listeners.serve(api, gateway_tls)?;
    let membership = node.join();
    if let Some(seconds) = settings.metrics_interval {
        tokio::spawn(sample_metrics(node.clone(), Duration::from_secs(seconds.into())));
    }

    stop.await;
    tracing::info!("pausing every sandbox");
    let running = node.shut_down().await;
    network.filter(|_| running.is_empty()).inspect(|network| network.stop());
    // The host may be about to go down too.
    store.sync().context("cannot write the layers to their disk")?;
    rustix::fs::syncfs(&claim).context("cannot write the data directory to its disk")?;
    settings.repository.finish_uploads(&node).await;
    if let Some(membership) = membership
        && let Err(error) = membership.leave().await
    {
        tracing::warn!("the node stays a member until its lease runs out: {error}");
    }
    ensure!(
        running.is_empty(),
        "these sandboxes could not be paused, and run on until the host stops: {}",
        running.join(", ")
    );
    Ok(())
}

/// Makes the data directory this process's own, for as long as the file stays open. The file holds its ID.
fn claim(data_dir: &Path) -> Result<File> {
    let unusable = || format!("cannot use the data directory {}", data_dir.display());
    create_private_dir(data_dir).with_context(unusable)?;
    let mut lock =
        File::options().append(true).create(true).open(data_dir.join("server.pid")).with_context(unusable)?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another server is using {}", data_dir.display()),
        locked => locked.with_context(unusable)?,
    }
    // A full disk must not keep away the server with which room can be made.
    let _ = lock.set_len(0).and_then(|()| writeln!(lock, "{}", std::process::id()));
    Ok(lock)
}

fn open_store(settings: &Settings, remote: RemoteConfig) -> Result<Store> {
    let store = StoreConfig {
        dir: settings.data_dir().join("store"),
        memory_backing: settings.memory_backing,
        storage_binary: sibling("aenv-storage")?,
    };
    Store::open_unswept(store, Some(remote)).context("cannot open the layer store")
}

fn open_host(settings: &Settings, store: &Store) -> Result<Host> {
    // The jails' cgroup is named after the data directory, which is this node's alone.
    let dir = settings.data_dir().metadata().context("cannot examine the data directory")?;
    let jail = (!settings.no_jail).then(|| format!("{:x}-{:x}", dir.dev(), dir.ino()));
    if jail.is_none() {
        tracing::warn!("VMMs run without a jail");
    }
    let config = HostConfig { vmm_binary: sibling("aenv-vmm")?, store: store.clone(), jail };
    Ok(Host::lasting(config, &settings.data_dir().join(VMMS))?)
}

fn open_network(
    settings: &Settings,
    gateway: GatewayConfig,
    records: Arc<EgressRecords>,
) -> Result<Option<Arc<Network>>> {
    // Like the jails' cgroup, the node's firewall table is named after the data directory.
    let dir = settings.data_dir().metadata().context("cannot examine the data directory")?;
    let node = ((dir.dev().rotate_left(40) ^ dir.ino()).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32;
    let network = settings.network(node, gateway).map(|config| Network::start(config, records)).transpose();
    Ok(network.context("cannot set up sandboxes' network (--no-network does without)")?.map(Arc::new))
}

async fn sample_metrics(node: Node, interval: Duration) {
    loop {
        tokio::time::sleep(interval).await;
        for sandbox in node.sandboxes() {
            // A silent guest holds up no other, and is not asked twice at once.
            tokio::spawn(tokio::time::timeout(interval, async move { sandbox.metrics().await }));
        }
    }
}
