//! What a node and a gateway have alike towards clients and operators: host names, TLS, keys, logs, signals.

use std::net::SocketAddr;

use aenv_api::{Front, GatewayTls, Tls};
use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

/// Where Docker and Kubernetes put a secret of this name.
const KEY_SECRET: &str = "/run/secrets/api-key";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    #[value(aliases = ["compact", "pretty"])]
    Text,
    Json,
}

#[derive(Args)]
pub struct FrontSettings {
    /// A domain whose subdomains {port}-{id} lead here; clients are told the first
    #[arg(long, env = "AENV_SANDBOX_PROXY_DOMAINS", value_name = "DOMAIN[:PORT]", value_delimiter = ',')]
    domain: Vec<String>,
    /// The certificate chain for TLS: a PEM file, or its text. SIGHUP reads the file again
    #[arg(long, env = "AENV_TLS_CERT", value_name = "PEM", requires = "tls_key", hide_env_values = true)]
    tls_cert: Option<String>,
    /// Its private key: a PEM file, or its text
    #[arg(long, env = "AENV_TLS_KEY", value_name = "PEM", requires = "tls_cert", hide_env_values = true)]
    tls_key: Option<String>,
    /// With a certificate, serve plain HTTP too
    #[arg(long, env = "AENV_ALLOW_PLAINTEXT", value_parser = BoolishValueParser::new())]
    allow_plaintext: bool,
    /// How the log on standard error is written
    #[arg(long, env = "AENV_LOG_FORMAT", default_value = "text", ignore_case = true)]
    log_format: LogFormat,
    /// The least level that is logged: error, warn, info or debug
    #[arg(long, env = "AENV_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: tracing::Level,
}

/// Sockets that are bound, and not yet served.
pub struct Listeners {
    sockets: Vec<TcpListener>,
    tls: Option<Tls>,
}

pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    text.trim().parse().map_err(|_| format!("{text:?} is not an address and a port, like 127.0.0.1:8000"))
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// The keys that the operator gave, if any. They are never a flag, which other users could read.
pub fn api_keys() -> Option<String> {
    variable("AENV_API_KEY").or_else(|| std::fs::read_to_string(KEY_SECRET).ok())
}

/// Completes at SIGTERM or SIGINT, neither of which ends the process from now on.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

impl FrontSettings {
    pub fn domains(&self) -> Vec<String> {
        let domains = self.domain.iter().map(|domain| domain.trim().to_ascii_lowercase());
        domains.filter(|domain| !domain.is_empty()).collect()
    }

    pub fn start_log(&self) {
        use tracing_subscriber::prelude::*;
        // The libraries' own debugging would bury ours.
        let levels = tracing_subscriber::filter::Targets::new()
            .with_target("aenv", self.log_level)
            .with_default(self.log_level.min(tracing::Level::INFO));
        let log = tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_max_level(self.log_level)
            .with_target(false);
        match self.log_format {
            LogFormat::Text => log.finish().with(levels).init(),
            LogFormat::Json => log.json().finish().with(levels).init(),
        }
    }

    pub fn tls(&self) -> Result<Option<Tls>> {
        let certificate = self.tls_cert.clone().zip(self.tls_key.clone());
        Ok(certificate.map(|(chain, key)| Tls::load(chain, key, self.allow_plaintext)).transpose()?)
    }
}

impl Listeners {
    pub fn bind(addresses: &[SocketAddr], tls: Option<Tls>) -> Result<Listeners> {
        // Each sandbox, layer and stream takes descriptors.
        aenv_common::raise_open_files_limit().context("cannot raise the limit on open files")?;
        tokio::spawn(renew_certificate(signal(SignalKind::hangup())?, tls.clone()));
        let bind = |address: &SocketAddr| {
            aenv_api::bind(*address).with_context(|| format!("cannot listen on {address}"))
        };
        Ok(Listeners { sockets: addresses.iter().map(bind).collect::<Result<_>>()?, tls })
    }

    pub fn serve(self, front: impl Front, gateway_tls: Option<GatewayTls>) -> Result<()> {
        for socket in self.sockets {
            tracing::info!("listening on {}", socket.local_addr()?);
            tokio::spawn(aenv_api::serve(socket, front.clone(), self.tls.clone(), gateway_tls.clone()));
        }
        Ok(())
    }
}

async fn renew_certificate(mut hangups: tokio::signal::unix::Signal, tls: Option<Tls>) {
    while hangups.recv().await.is_some() {
        match tls.as_ref().map(Tls::reload) {
            Some(Ok(())) => tracing::info!("read the TLS certificate again"),
            Some(Err(error)) => tracing::error!("keeping the old TLS certificate: {error}"),
            None => {}
        }
    }
}
