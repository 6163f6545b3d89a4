//! The settings of a cluster, and how a node finds its place in one.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::RecordDir;
use aenv_cluster::{Change, ClusterSecret, Etcd, EtcdConfig, Key, Member, Pair, Registration, Tag};
use aenv_common::file_or_text;
use aenv_storage::Roster;
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;

/// In the data directory's folder `cluster`: the cluster's name, and the node's tag there.
const RECORD: &str = "member";

#[derive(Args)]
pub struct ClusterSettings {
    /// The URL of a member of the cluster's etcd; may be repeated
    #[arg(long, env = "AENV_ETCD", value_name = "URL", value_delimiter = ',')]
    etcd: Vec<String>,
    /// Who signed etcd's certificates: a PEM file, or its text [default: the system's authorities]
    #[arg(long, env = "AENV_ETCD_CA", value_name = "PEM", hide_env_values = true)]
    etcd_ca: Option<String>,
    /// The certificate chain to show to etcd: a PEM file, or its text. If etcd has accounts, it must have no common name
    #[arg(long, env = "AENV_ETCD_CERT", value_name = "PEM", requires = "etcd_key", hide_env_values = true)]
    etcd_cert: Option<String>,
    /// Its private key: a PEM file, or its text
    #[arg(long, env = "AENV_ETCD_KEY", value_name = "PEM", requires = "etcd_cert", hide_env_values = true)]
    etcd_key: Option<String>,
    /// An account in etcd: a file with NAME:PASSWORD, or that text. It needs the prefix aenv/v1/CLUSTER/
    #[arg(long, env = "AENV_ETCD_USER", value_name = "ACCOUNT", hide_env_values = true)]
    etcd_user: Option<String>,
    /// The secret that the cluster's nodes and gateways share: 32 random characters or more, or a file with them
    #[arg(long, env = "AENV_CLUSTER_SECRET", value_name = "SECRET", hide_env_values = true)]
    cluster_secret: Option<String>,
    /// The cluster's name
    #[arg(long, env = "AENV_CLUSTER_ID", value_name = "NAME", default_value = "local")]
    pub cluster_id: String,
}

#[derive(Args)]
pub struct MemberSettings {
    /// The IP address at which the cluster reaches this node, with a port unless it is the first listener's
    #[arg(long, env = "AENV_ADVERTISE", value_name = "ADDR[:PORT]", value_parser = parse_advertised)]
    advertise: Option<SocketAddr>,
    /// How long the node may be silent before the cluster counts it as gone
    #[arg(long, env = "AENV_LEASE", value_name = "TIME", default_value_t = 10, value_parser = aenv_common::units::some_seconds)]
    lease: u32,
    /// Exchange layers with the cluster's other nodes, by UDP on the first listener's port
    #[arg(long, env = "AENV_PEERS", value_parser = BoolishValueParser::new())]
    peers: bool,
}

fn parse_advertised(text: &str) -> Result<SocketAddr, String> {
    let address = text.trim().parse().or_else(|_| text.trim().parse().map(|ip| SocketAddr::new(ip, 0)));
    let address = address.ok().filter(|address: &SocketAddr| !address.ip().is_unspecified());
    address.ok_or_else(|| format!("{text:?} is not one IP address, with or without a port"))
}

/// What a setting holds that may be a file's path. The error leaves the setting out, since it may be a secret.
fn read(flag: &str, setting: Option<&str>) -> Result<Option<String>> {
    let text = setting.filter(|setting| !setting.trim().is_empty()).map(file_or_text);
    text.transpose().with_context(|| format!("cannot read the file of {flag}"))
}

impl ClusterSettings {
    /// `None` outside a cluster. No request is made.
    pub fn open(&self) -> Result<Option<(Etcd, ClusterSecret)>> {
        let endpoints: Vec<_> = self.etcd.iter().filter(|url| !url.trim().is_empty()).cloned().collect();
        if endpoints.is_empty() {
            return Ok(None);
        }
        let secret = read("--cluster-secret", self.cluster_secret.as_deref())?;
        let secret = ClusterSecret::new(&secret.context("--etcd needs --cluster-secret")?)?;
        let split =
            |text: String| text.split_once(':').map(|(name, password)| (name.into(), password.into()));
        let account = read("--etcd-user", self.etcd_user.as_deref())?.map(split);
        let config = EtcdConfig {
            endpoints,
            cluster: self.cluster_id.trim().into(),
            authority: read("--etcd-ca", self.etcd_ca.as_deref())?,
            identity: read("--etcd-cert", self.etcd_cert.as_deref())?
                .zip(read("--etcd-key", self.etcd_key.as_deref())?),
            account: account.map(|account| account.context("--etcd-user is NAME:PASSWORD")).transpose()?,
        };
        Ok(Some((Etcd::new(config)?, secret)))
    }
}

impl MemberSettings {
    pub fn registration(&self, name: String, listen: SocketAddr) -> Result<Registration> {
        let mut address = self.advertise.unwrap_or(listen);
        ensure!(
            !address.ip().is_unspecified(),
            "--etcd needs --advertise, since the node listens on {listen}"
        );
        if address.port() == 0 {
            address.set_port(listen.port());
        }
        Ok(Registration { name, address, is_peer: self.peers, is_inherited: false })
    }

    /// Only a node's first start waits for etcd.
    pub async fn member(
        &self,
        etcd: Etcd,
        registration: Registration,
        data_dir: &Path,
        cluster: &str,
    ) -> Result<Arc<Member>> {
        let records = RecordDir::open(data_dir.join("cluster"))?;
        if !records.contains(RECORD) {
            records.save_durably(RECORD, &(cluster, reserve_tag(&etcd).await?))?;
        }
        let (joined, tag): (String, Tag) = records.load(RECORD)?;
        if joined != cluster {
            bail!(
                "this data directory is a member of the cluster {joined:?}, and --cluster-id is {cluster:?}"
            );
        }
        Ok(Arc::new(Member { etcd, tag, registration, lease: Duration::from_secs(self.lease.into()) }))
    }
}

async fn reserve_tag(etcd: &Etcd) -> Result<Tag> {
    loop {
        let tag = aenv_types::new_id()[..Tag::LEN].parse()?;
        match Member::reserve(etcd, tag).await {
            Ok(true) => return Ok(tag),
            Ok(false) => {}
            Err(error) => {
                tracing::warn!("waiting to join the cluster: {error}");
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        }
    }
}

/// Tells the storage process whether it is to exchange layers, and from then on with whom.
pub fn meet_peers(
    member: Arc<Member>,
    secret: ClusterSecret,
    port: u16,
    store_dir: PathBuf,
) -> std::io::Result<()> {
    let any: IpAddr = if member.registration.address.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let roster =
        Roster { secret: secret.peer_keys(member.tag).0, listen: (any, port).into(), peers: Vec::new() };
    aenv_storage::save_roster(&store_dir, member.registration.is_peer.then_some(&roster))?;
    if member.registration.is_peer {
        tokio::spawn(keep_roster(member, secret, roster, store_dir));
    }
    Ok(())
}

async fn keep_roster(member: Arc<Member>, secret: ClusterSecret, mut roster: Roster, store_dir: PathBuf) {
    let (mut members, mut pairs) = (member.etcd.follow(Key::MEMBERS), BTreeMap::new());
    loop {
        match members.next().await {
            Change::All(all) => pairs = all.into_iter().map(|pair| (pair.key.clone(), pair)).collect(),
            Change::Put(pair) => drop(pairs.insert(pair.key.clone(), pair)),
            Change::Delete(key) => drop(pairs.remove(&key)),
        }
        let peer = |pair: &Pair| {
            let (tag, registration) = (Tag::ending(&pair.key)?, pair.parse::<Registration>().ok()?);
            (registration.is_peer && tag != member.tag)
                .then(|| (secret.peer_keys(tag).1, registration.address))
        };
        roster.peers = pairs.values().filter_map(peer).collect();
        if let Err(error) = aenv_storage::save_roster(&store_dir, Some(&roster)) {
            tracing::warn!("cannot write the list of peers: {error}");
        }
    }
}
