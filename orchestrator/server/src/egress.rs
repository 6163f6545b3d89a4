//! The settings of the egress gateway.

use std::path::Path;
use std::time::Duration;

use aenv_cluster::ClusterSecret;
use aenv_common::file_or_text;
use aenv_common::units::{mebibytes, some_seconds};
use aenv_egress::protocol::Setup;
use aenv_network::{Domain, Endpoint, GatewayConfig};
use anyhow::{Context, Result, ensure};
use clap::Args;

const MIN_KEY_BYTES: usize = 32;
const MAX_ROOTS_BYTES: usize = 128 << 10;

#[derive(Args)]
pub struct EgressSettings {
    /// A host, or *.domain, whose packages the node caches for all sandboxes; may be repeated
    #[arg(long, env = "AENV_PACKAGE_HOSTS", value_name = "HOST", value_delimiter = ',')]
    package_host: Vec<String>,
    /// The most room for those packages
    #[arg(long, env = "AENV_PACKAGE_CACHE_SIZE", value_name = "SIZE", default_value = "20G", value_parser = mebibytes)]
    package_cache_size: u32,
    /// A server on a private address that sandboxes reach by this name, through the gateway alone
    #[arg(long, env = "AENV_PRIVATE_ENDPOINT", value_name = "NAME=URL")]
    private_endpoint: Option<String>,
    /// Authorities that the gateway trusts besides the system's: a PEM file, or its text
    #[arg(long, env = "AENV_UPSTREAM_CA", value_name = "PEM", hide_env_values = true)]
    upstream_ca: Option<String>,
    /// How long the gateway waits for a server to begin its answer
    #[arg(long, env = "AENV_UPSTREAM_TIMEOUT", value_name = "TIME", default_value_t = 900, value_parser = some_seconds)]
    upstream_timeout: u32,
    /// Keys for secrets, of 32 random characters or more, or a file with them; the first encrypts [default: from
    /// the cluster's secret, or else one in the data directory]
    #[arg(long, env = "AENV_SECRETS_KEY", value_name = "KEY", hide_env_values = true)]
    secrets_key: Option<String>,
}

fn given(setting: &Option<String>) -> Option<&str> {
    setting.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

impl EgressSettings {
    pub fn gateway(&self, data_dir: &Path) -> Result<GatewayConfig> {
        let extra_roots =
            given(&self.upstream_ca).map(file_or_text).transpose().context("cannot read --upstream-ca")?;
        if let Some(pem) = &extra_roots {
            ensure!(pem.len() <= MAX_ROOTS_BYTES, "--upstream-ca has over {} KiB", MAX_ROOTS_BYTES >> 10);
            aenv_egress::parse_roots(pem).context("--upstream-ca")?;
        }
        let host = |text: &String| {
            Domain::parse(text)
                .with_context(|| format!("--package-host: {text:?} is not a host's name or *.domain"))
        };
        let endpoint = given(&self.private_endpoint).map(str::parse::<Endpoint>).transpose();
        Ok(GatewayConfig {
            // After an upgrade, the file under the server's name is another build.
            program: "/proc/self/exe".into(),
            setup: Setup {
                dir: std::path::absolute(data_dir.join("packages"))?,
                cache_bytes: u64::from(self.package_cache_size) << 20,
                keep_free_bytes: 0,
                extra_roots: extra_roots.unwrap_or_default(),
                timeout: Duration::from_secs(self.upstream_timeout.into()),
            },
            package_hosts: self
                .package_host
                .iter()
                .filter(|text| !text.trim().is_empty())
                .map(host)
                .collect::<Result<_>>()?,
            endpoint: endpoint.map_err(anyhow::Error::msg).context("--private-endpoint")?,
        })
    }

    /// The first encrypts. The errors leave the setting out.
    pub fn keys(&self, cluster: Option<&ClusterSecret>) -> Result<Vec<Vec<u8>>> {
        let text = given(&self.secrets_key)
            .map(file_or_text)
            .transpose()
            .context("cannot read the file of --secrets-key")?;
        let text = text.unwrap_or_default();
        let keys = text
            .split(|c: char| c.is_whitespace() || matches!(c, ',' | '\u{feff}'))
            .filter(|key| !key.is_empty());
        let keys = Vec::from_iter(keys.map(Vec::from));
        ensure!(
            keys.iter().all(|key| key.len() >= MIN_KEY_BYTES),
            "--secrets-key needs {MIN_KEY_BYTES} random characters or more: try `openssl rand -hex 32`"
        );
        Ok(keys.into_iter().chain(cluster.map(|secret| secret.secrets_key().into())).collect())
    }
}
