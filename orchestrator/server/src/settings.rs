//! The server's settings. Each is a flag, a variable and a key of the settings file;
//! `docs/reference/settings.md` is generated from them.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use aenv_common::units::{mebibytes, seconds, some_seconds};
use aenv_machine::{Baseline, IoLimits};
use aenv_network::{Ipv4Net, parse_range};
use aenv_sandbox::Hooks;
use aenv_store::MemoryBacking;
use aenv_types::Size;
use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use clap::{Command, Parser, ValueEnum};

use crate::cluster::{ClusterSettings, MemberSettings};
use crate::config_file;
use crate::front::{FrontSettings, parse_address, variable};

pub const FILE: &str = "/etc/aenv/aenv.toml";
const DEFAULT_DATA_DIR: &str = "/var/lib/aenv";
const DEFAULT_ADDRESS: &str = "127.0.0.1:8000";

/// AgentENV's variables that mean nothing here, and why.
const UNUSED_VARIABLES: [(&str, &str); 5] = [
    ("AENV_CONFIG_PATH", "the file that AENV_CONFIG names has other keys than AgentENV's"),
    ("AENV_RUNTIME_PATH", "all state is in the data directory"),
    ("AENV_DEPS_PATH", "the server downloads nothing"),
    ("AENV_VIRTUALIZATION_MODE", "KVM and PVM hosts need no setting"),
    ("AENV_SANDBOX_ACCESS_TOKEN_HASH_SEED", "each token is random, and is stored with its sandbox"),
];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OnTimeout {
    Kill,
    Pause,
}

/// An aenv node: Linux microVM sandboxes behind the E2B API.
///
/// The API keys are those in AENV_API_KEY, or else in the data directory's file `api-key`, which the first
/// start generates. SIGTERM pauses every sandbox and then ends the server.
#[derive(Parser)]
#[command(version, disable_help_subcommand = true)]
#[command(subcommands = [config_file::subcommand(), Command::new("gateway").about("Serve a cluster's nodes as one")])]
#[command(arg = config_file::flag(FILE))]
pub struct Settings {
    /// Where layers, snapshots and paused sandboxes are kept [default: AENV_HOME_PATH, or /var/lib/aenv]
    #[arg(long, env = "AENV_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// An address for the API and sandbox traffic; may be repeated [default: API_ADDR, or 127.0.0.1:8000]
    #[arg(long, env = "AENV_LISTEN", value_name = "ADDR:PORT", value_delimiter = ',', value_parser = parse_address)]
    listen: Vec<SocketAddr>,

    #[command(flatten)]
    images: crate::guest_images::ImageSettings,
    /// Where restored guests' memory is mapped from: auto, ublk or files
    #[arg(long, env = "AENV_MEMORY_BACKING", value_name = "BACKING", default_value = "auto")]
    pub memory_backing: MemoryBacking,
    #[command(flatten)]
    pub repository: crate::repository::RepositorySettings,

    /// The processors of `base`
    #[arg(long, env = "AENV_DEFAULT_VCPUS", value_name = "N", default_value_t = 2)]
    default_vcpus: u32,
    /// The memory of `base`, at least 128 MiB
    #[arg(long, env = "AENV_DEFAULT_MEMORY", value_name = "SIZE", default_value = "1G", value_parser = mebibytes)]
    default_memory: u32,
    /// The most processors that a client may ask for
    #[arg(long, env = "AENV_MAX_VCPUS", value_name = "N", default_value_t = 32)]
    max_vcpus: u32,
    /// The most memory that a client may ask for
    #[arg(long, env = "AENV_MAX_MEMORY", value_name = "SIZE", default_value = "64G", value_parser = mebibytes)]
    max_memory: u32,
    /// The most sandboxes that run at once. Paused ones do not count
    #[arg(long, env = "AENV_MAX_SANDBOXES", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_sandboxes: Option<u32>,
    /// The host memory that a start must leave available [default: a tenth]
    #[arg(long, env = "AENV_MEMORY_RESERVE", value_name = "SIZE", value_parser = mebibytes)]
    memory_reserve: Option<u32>,
    /// The room on the data directory's disk that is kept for pausing sandboxes [default: a twentieth, up to 8G]
    #[arg(long, env = "AENV_DISK_RESERVE", value_name = "SIZE", value_parser = mebibytes)]
    disk_reserve: Option<u32>,
    /// Pause a sandbox that has autoResume once it has been idle this long
    #[arg(long, env = "AENV_IDLE_TIMEOUT", value_name = "TIME", value_parser = seconds)]
    idle_timeout: Option<u32>,
    /// The longest lifetime that a request may ask for
    #[arg(long, env = "AENV_MAX_TIMEOUT", value_name = "TIME", value_parser = seconds)]
    max_timeout: Option<u32>,
    /// What happens at a sandbox's deadline, if its create had no autoPause [default: by the route]
    #[arg(long, env = "AENV_ON_TIMEOUT", ignore_case = true)]
    on_timeout: Option<OnTimeout>,
    /// How long a guest may take to answer; a boot may take four times that. The default suits an emulated node
    #[arg(long, env = "AENV_GUEST_TIMEOUT", value_name = "TIME", default_value_t = 120, value_parser = some_seconds)]
    guest_timeout: u32,
    /// Read every running sandbox's metrics this often [default: only when a client asks, so idle guests sleep]
    #[arg(long, env = "AENV_METRICS_INTERVAL", value_name = "TIME", value_parser = some_seconds)]
    pub metrics_interval: Option<u32>,

    /// How many VMMs are kept ready to start: of the default size, and of each of the three others used last
    #[arg(long, env = "AENV_WARM_POOL", value_name = "N", default_value_t = 8)]
    warm_pool: u16,

    /// Run VMMs under seccomp alone, with no jail. This needs no root, and is not for untrusted code
    #[arg(long, env = "AENV_NO_JAIL", value_parser = BoolishValueParser::new())]
    pub no_jail: bool,
    /// What each disk may read and write in a second; 0 for no limit
    #[arg(long, env = "AENV_DISK_RATE", value_name = "SIZE", default_value = "2G", value_parser = mebibytes)]
    disk_rate: u32,
    /// The requests that each disk may make in a second; 0 for no limit
    #[arg(long, env = "AENV_DISK_IOPS", value_name = "N", default_value_t = 200_000)]
    disk_iops: u32,
    /// What a sandbox may send, and receive, in a second; 0 for no limit
    #[arg(long, env = "AENV_NETWORK_RATE", value_name = "SIZE", default_value = "1G", value_parser = mebibytes)]
    network_rate: u32,
    /// What a sandbox may write to a disk between two captures; 0 for the disk's size
    #[arg(long, env = "AENV_MAX_UPPER", value_name = "SIZE", default_value = "64G", value_parser = mebibytes)]
    max_upper: u32,

    /// Give sandboxes no outbound network, and leave the host's alone. The network needs root and nft
    #[arg(long, env = "AENV_NO_NETWORK", value_parser = BoolishValueParser::new())]
    no_network: bool,
    /// A private range, or an address of this node, that sandboxes may reach; may be repeated
    #[arg(long, env = "AENV_OPEN_RANGES", value_name = "CIDR", value_delimiter = ',', value_parser = parse_range)]
    open_range: Vec<Ipv4Net>,
    /// A further range that no sandbox may reach; may be repeated
    #[arg(long, env = "AENV_CLOSE_RANGES", value_name = "CIDR", value_delimiter = ',', value_parser = parse_range)]
    close_range: Vec<Ipv4Net>,
    /// A range that the host does not otherwise use, with two addresses for each running sandbox
    #[arg(long, env = "AENV_LINK_RANGE", value_name = "CIDR", default_value = "10.213.0.0/16", value_parser = parse_range)]
    link_range: Ipv4Net,
    /// A name server for sandboxes' lookups; may be repeated [default: those in /etc/resolv.conf]
    #[arg(long, env = "AENV_DNS_SERVERS", value_name = "ADDR[:PORT]", value_delimiter = ',', value_parser = parse_dns_server)]
    dns_server: Vec<SocketAddr>,
    #[command(flatten)]
    pub egress: crate::egress::EgressSettings,

    /// The registry for images whose names have none [default: docker.io]
    #[arg(long, env = "AENV_DEFAULT_REGISTRY", value_name = "HOST")]
    default_registry: Option<String>,
    /// A registry to ask before another, which is docker.io unless it is named; may be repeated
    #[arg(long, env = "AENV_REGISTRY_MIRRORS", value_name = "[HOST=]MIRROR", value_delimiter = ',')]
    registry_mirror: Vec<String>,
    /// A registry that speaks plain HTTP; may be repeated. Others need a certificate that the system trusts
    #[arg(long, env = "AENV_INSECURE_REGISTRIES", value_name = "HOST", value_delimiter = ',')]
    insecure_registry: Vec<String>,
    /// A registry that clients may name; may be repeated [default: any]
    #[arg(long, env = "AENV_ALLOWED_REGISTRIES", value_name = "HOST", value_delimiter = ',')]
    allowed_registry: Vec<String>,
    /// Docker's config.json with the registries' accounts: the file, or its text [default: Docker's own]
    #[arg(long, env = "AENV_DOCKER_CONFIG", value_name = "JSON", hide_env_values = true)]
    docker_config: Option<String>,
    /// A directory of OCI layouts and image archives that clients may name
    #[arg(long, env = "AENV_IMAGE_DIR", value_name = "DIR")]
    image_dir: Option<PathBuf>,
    /// The key of a create's metadata whose value names the image to start from, in place of `base`
    #[arg(long, env = "AENV_IMAGE_METADATA_KEY", value_name = "KEY")]
    image_metadata_key: Option<String>,
    /// The most room for the images that creates name, with their boots
    #[arg(long, env = "AENV_IMAGE_CACHE_SIZE", value_name = "SIZE", default_value = "50G", value_parser = mebibytes)]
    image_cache_size: u32,
    /// How long the tag of such an image is used before its registry is asked again
    #[arg(long, env = "AENV_IMAGE_TAG_TTL", value_name = "TIME", default_value_t = 300, value_parser = seconds)]
    image_tag_ttl: u32,
    /// The largest disk that a client may ask for, and the largest image or upload
    #[arg(long, env = "AENV_MAX_DISK", value_name = "SIZE", default_value = "256G", value_parser = mebibytes)]
    max_disk: u32,
    /// How many builds run at once. Others wait. Their guests start even when the node is full
    #[arg(long, env = "AENV_MAX_BUILDS", value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    max_builds: u16,
    /// How long a build may run, and one layer of an image may take to arrive
    #[arg(long, env = "AENV_BUILD_TIMEOUT", value_name = "TIME", default_value_t = 7200, value_parser = seconds)]
    build_timeout: u32,

    #[command(flatten)]
    pub front: FrontSettings,
    #[command(flatten)]
    pub cluster: ClusterSettings,
    #[command(flatten)]
    pub membership: MemberSettings,
    /// Offer guests no more of the processor than x86-64-v2, -v3 or -v4, so that they can move to older hosts
    #[arg(long, env = "AENV_CPU_BASELINE", value_name = "LEVEL")]
    cpu_baseline: Option<Baseline>,

    /// An http:// service that is told of each start and stop of a guest
    #[arg(long, env = "AENV_CUSTOM_EXTENSION_URL", value_name = "URL")]
    extension_url: Option<String>,
    /// The node's name [default: the host's]
    #[arg(long, env = "AENV_NODE_ID", value_name = "NAME")]
    node_id: Option<String>,
}

fn parse_dns_server(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    text.parse()
        .or_else(|_| text.parse().map(|address| SocketAddr::new(address, 53)))
        .map_err(|_| format!("{text:?} is not an IP address, with or without a port"))
}

impl Settings {
    pub fn data_dir(&self) -> PathBuf {
        let fallback = || variable("AENV_HOME_PATH").unwrap_or_else(|| DEFAULT_DATA_DIR.into()).into();
        self.data_dir.clone().unwrap_or_else(fallback)
    }

    pub fn addresses(&self) -> Result<Vec<SocketAddr>> {
        if !self.listen.is_empty() {
            return Ok(self.listen.clone());
        }
        let address = parse_address(variable("API_ADDR").as_deref().unwrap_or(DEFAULT_ADDRESS));
        Ok(vec![address.map_err(anyhow::Error::msg).context("API_ADDR")?])
    }

    pub fn warn_of_unused_variables() {
        for (name, why) in UNUSED_VARIABLES.into_iter().filter(|(name, _)| variable(name).is_some()) {
            tracing::warn!("{name} has no effect: {why}");
        }
    }

    pub fn node(&self) -> Result<aenv_sandbox::Config> {
        let default_size = Size::new(self.default_vcpus, self.default_memory).context("the default size")?;
        let max_size = Size::new(self.max_vcpus, self.max_memory).context("the largest size")?;
        let images = self.images.find()?;
        let limit = |value: u32| (value != 0).then_some(u64::from(value));
        Ok(aenv_sandbox::Config {
            data_dir: self.data_dir(),
            kernel: images.kernel,
            initramfs: Some(images.initramfs),
            modules: images.modules,
            base_disk: images.base_disk,
            default_size,
            max_size,
            max_running: self.max_sandboxes.map(|count| count as usize),
            open_files: None,
            memory_reserve: self.memory_reserve.map(|mib| u64::from(mib) << 20),
            disk_reserve: self.disk_reserve.map(|mib| u64::from(mib) << 20),
            guest_timeout: Duration::from_secs(self.guest_timeout.into()),
            io_limits: IoLimits {
                // The node works it out from its reserve.
                free_bytes: None,
                disk_bytes_per_second: limit(self.disk_rate).map(|mib| mib << 20),
                disk_requests_per_second: limit(self.disk_iops),
                network_bytes_per_second: limit(self.network_rate).map(|mib| mib << 20),
                upper_bytes: limit(self.max_upper).map(|mib| mib << 20),
            },
            warm_pool: self.warm_pool.into(),
            network: None,
            cpu_baseline: self.cpu_baseline,
            member: None,
            hooks: self
                .extension_url
                .as_deref()
                .filter(|url| !url.trim().is_empty())
                .map(Hooks::new)
                .transpose()?,
        })
    }

    /// `node` tells this node from others on the host.
    pub fn network(&self, node: u32, gateway: aenv_network::GatewayConfig) -> Option<aenv_network::Config> {
        (!self.no_network).then(|| aenv_network::Config {
            node,
            opened: self.open_range.clone(),
            closed: self.close_range.clone(),
            link_range: self.link_range,
            dns_servers: self.dns_server.clone(),
            gateway,
        })
    }

    pub fn registries(&self) -> aenv_build::Registries {
        let is_given = |text: &String| !text.trim().is_empty();
        let given = |list: &[String]| list.iter().filter(|text| is_given(text)).cloned().collect::<Vec<_>>();
        let mirror = |text: &String| {
            let (host, mirror) = text.split_once('=').unwrap_or(("docker.io", text));
            (host.to_owned(), mirror.to_owned())
        };
        aenv_build::Registries {
            default: self.default_registry.clone().filter(is_given),
            mirrors: given(&self.registry_mirror).iter().map(mirror).collect(),
            insecure: given(&self.insecure_registry),
            allowed: given(&self.allowed_registry),
            docker_config: self.docker_config.clone().filter(is_given),
            image_dir: self.image_dir.clone(),
        }
    }

    pub fn builds(&self) -> aenv_build::Config {
        aenv_build::Config {
            uploads_dir: self.data_dir().join("uploads"),
            builds_dir: self.data_dir().join("builds"),
            images: aenv_build::ImageCacheConfig {
                dir: self.data_dir().join("image-names"),
                max_bytes: u64::from(self.image_cache_size) << 20,
                tag_ttl: Duration::from_secs(self.image_tag_ttl.into()),
            },
            registries: self.registries(),
            max_disk_bytes: u64::from(self.max_disk) << 20,
            max_builds: self.max_builds.into(),
            timeout: Duration::from_secs(self.build_timeout.into()),
        }
    }

    pub fn api(&self) -> aenv_api::Config {
        let host_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        aenv_api::Config {
            data_dir: self.data_dir(),
            domains: self.front.domains(),
            pause_on_timeout: self.on_timeout.map(|action| action == OnTimeout::Pause),
            max_timeout: self.max_timeout,
            idle_timeout: self.idle_timeout,
            image_metadata_key: (self.image_metadata_key.as_deref().map(str::trim))
                .filter(|key| !key.is_empty())
                .map(Into::into),
            node_id: self.node_id.clone().unwrap_or_else(host_name),
            cluster_id: self.cluster.cluster_id.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use aenv_test_support::reference;
    use clap::CommandFactory;

    use super::*;
    use crate::gateway::GatewaySettings;

    #[test]
    fn the_reference_is_up_to_date() {
        let [mut node, mut gateway] = [Settings::command(), GatewaySettings::command()];
        node.build();
        gateway.build();
        let is_shared = |arg: &clap::Arg| {
            let same = node.get_arguments().find(|other| other.get_id() == arg.get_id());
            same.is_some_and(|other| other.get_help() == arg.get_help())
        };
        let shared = gateway.get_arguments().filter(|arg| is_shared(arg) && arg.get_env().is_some());
        let shared = Vec::from_iter(shared.filter_map(|arg| Some(format!("`--{}`", arg.get_long()?))));
        let body = format!(
            "\n[Configuration](configuration.md) says how to give them.\n\n## `aenv-server`\n{}\n\
             ## `aenv-server gateway`\n\nIt takes these settings of a node: {}. It also has:\n{}",
            reference::arguments(&node, |_| true),
            shared.join(", "),
            reference::arguments(&gateway, |arg| !is_shared(arg)),
        );
        reference::assert_page("settings.md", "Settings", &body);
    }
}
