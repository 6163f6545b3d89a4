//! `aenv-server gateway`.

use std::net::SocketAddr;

use aenv_api::Keys;
use aenv_gateway::{Config, Gateway, Policy};
use anyhow::{Context, Result};
use clap::Parser;

use crate::cluster::ClusterSettings;
use crate::config_file;
use crate::front::{self, FrontSettings, Listeners, parse_address};

pub const FILE: &str = "/etc/aenv/gateway.toml";

/// A cluster's gateway: the same API and proxy as a node's, over all the nodes that are in etcd.
///
/// The API keys are those in AENV_API_KEY. It keeps no state, and any number can run.
#[derive(Parser)]
#[command(name = "aenv-server gateway", version, disable_help_subcommand = true)]
#[command(subcommands = [config_file::subcommand()], arg = config_file::flag(FILE))]
pub struct GatewaySettings {
    /// An address for the API and sandbox traffic; may be repeated
    #[arg(long, env = "AENV_LISTEN", value_name = "ADDR:PORT", value_delimiter = ',', value_parser = parse_address)]
    #[arg(default_value = "127.0.0.1:8080")]
    listen: Vec<SocketAddr>,
    /// How a sandbox's node is chosen: balanced, round-robin or random
    #[arg(long, env = "AENV_PLACEMENT", value_name = "POLICY", default_value = "balanced")]
    placement: Policy,
    #[command(flatten)]
    cluster: ClusterSettings,
    #[command(flatten)]
    front: FrontSettings,
}

pub async fn run(settings: GatewaySettings) -> Result<()> {
    settings.front.start_log();
    let (etcd, secret) = settings.cluster.open()?.context("a gateway needs --etcd")?;
    let keys =
        front::api_keys().context("a gateway needs API keys, in AENV_API_KEY or /run/secrets/api-key")?;
    let keys = Keys::configured("AENV_API_KEY", &keys)?;
    let listeners = Listeners::bind(&settings.listen, settings.front.tls()?)?;
    let config = Config { etcd, secret, keys, domains: settings.front.domains(), policy: settings.placement };
    let serve = async {
        listeners.serve(Gateway::start(config).await, None)?;
        std::future::pending().await
    };
    tokio::select! {
        () = front::stop_signal()? => Ok(()),
        failure = serve => failure,
    }
}
