//! A sandbox's network options. One that the node would not enforce is refused, never ignored.

use aenv_catalog::Keyring;
use aenv_guest_protocol::ENVD_PORT;
use aenv_sandbox::{Ingress, Record};
use aenv_types::{Egress, Secret};
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::uri::Authority;
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::network_rules::{self, EgressProxy, RecordingChoice, Rules};
use super::wire::SandboxPath;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Body, Found, Shared};

const MAX_HTTPS_PORTS: usize = 128;

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkConfig {
    /// Addresses, CIDRs, domains and `*.domain` that stay open whatever is denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_out: Option<Vec<String>>,
    /// Addresses and CIDRs that are closed.
    #[serde(skip_serializing_if = "Option::is_none")]
    deny_out: Option<Vec<String>>,
    /// Addresses that are open to all traffic when `allowOut` has a domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    dns_servers: Option<Vec<String>>,
    /// False closes the internet.
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    allow_internet_snake: Option<bool>,
    /// The same as `allow_internet_access`. False in either closes the internet.
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_internet_access: Option<bool>,
    /// At creation only: false guards the sandbox's ports with a traffic token.
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_public_traffic: Option<bool>,
    /// At creation only: the `Host` that its servers see, with `${PORT}` standing for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    mask_request_host: Option<String>,
    /// False is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    expose_localhost_ports: Option<bool>,
    /// At creation only: the ports whose servers speak TLS. Their certificates are not verified.
    #[serde(skip_serializing_if = "Option::is_none")]
    https_ports: Option<Vec<u16>>,
    /// By a domain or `*.domain`, the headers that are set on its HTTPS requests. A rule allows nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<std::collections::BTreeMap<String, Vec<network_rules::NetworkRule>>>)]
    rules: Option<Rules>,
    /// A SOCKS5 proxy, through which all its TCP goes.
    #[serde(skip_serializing_if = "Option::is_none")]
    egress_proxy: Option<EgressProxy>,
    /// A recording that its HTTP exchanges are added to, or that answers in place of the internet.
    #[serde(skip_serializing_if = "Option::is_none")]
    recording: Option<RecordingChoice>,
}

impl NetworkConfig {
    pub fn of(record: &Record, keyring: &Keyring) -> NetworkConfig {
        let listed = |entries: &Vec<String>| Some(entries.clone()).filter(|entries| !entries.is_empty());
        NetworkConfig {
            allow_out: listed(&record.egress.allow_out),
            deny_out: listed(&record.egress.deny_out),
            dns_servers: record.egress.dns_servers.clone(),
            allow_public_traffic: Some(record.ingress.traffic_token.is_none()),
            mask_request_host: record.ingress.mask_request_host.clone(),
            https_ports: Some(record.ingress.https_ports.clone()).filter(|ports| !ports.is_empty()),
            rules: Some(network_rules::shown(&record.egress.rules, keyring))
                .filter(|rules| !rules.is_empty()),
            egress_proxy: record.egress.proxy.as_deref().map(EgressProxy::shown),
            recording: record.egress.recording.as_ref().map(RecordingChoice::shown),
            ..NetworkConfig::default()
        }
    }

    /// Whether its ports need no token, if it says.
    pub fn is_public(&self) -> Option<bool> {
        self.allow_public_traffic
    }

    /// `allow_internet` holds the two spellings that a create request has beside its `network`.
    pub fn check(
        self,
        access_token: Option<Secret>,
        allow_internet: [Option<bool>; 2],
        keyring: &Keyring,
    ) -> ApiResult<(Ingress, Egress)> {
        let mut https_ports = self.https_ports.unwrap_or_default();
        https_ports.sort_unstable();
        https_ports.dedup();
        if https_ports.len() > MAX_HTTPS_PORTS
            || https_ports.iter().any(|&port| [0, ENVD_PORT].contains(&port.into()))
        {
            return Err(ApiError::invalid(format!(
                "httpsPorts has at most {MAX_HTTPS_PORTS} ports, and neither 0 nor the daemon's, {ENVD_PORT}"
            )));
        }
        if self.expose_localhost_ports == Some(false) {
            return Err(ApiError::unsupported(
                "exposeLocalhostPorts: false; allowPublicTraffic: false guards every port",
            ));
        }
        let mask = self.mask_request_host.map(|mask| mask.trim().to_owned()).filter(|mask| !mask.is_empty());
        if mask
            .as_ref()
            .is_some_and(|mask| mask.replace("${PORT}", &ENVD_PORT.to_string()).parse::<Authority>().is_err())
        {
            return Err(ApiError::invalid(
                "maskRequestHost must be a host name, with a port or ${PORT} if you like",
            ));
        }
        let ingress = Ingress {
            access_token,
            traffic_token: (self.allow_public_traffic == Some(false)).then(Secret::generate),
            mask_request_host: mask,
            https_ports,
        };
        let spellings =
            allow_internet.into_iter().chain([self.allow_internet_snake, self.allow_internet_access]);
        let egress = Egress {
            allow_internet: spellings.flatten().reduce(|a, b| a && b),
            allow_out: self.allow_out.unwrap_or_default(),
            deny_out: self.deny_out.unwrap_or_default(),
            dns_servers: self.dns_servers,
            rules: network_rules::sealed(self.rules.unwrap_or_default(), keyring)?,
            proxy: self.egress_proxy.map(|proxy| proxy.sealed(keyring)).transpose()?.flatten(),
            recording: self.recording.map(RecordingChoice::checked).transpose()?,
        };
        Ok((ingress, egress))
    }
}

/// Replace a sandbox's outbound policy
///
/// What is left out is cleared, except `recording`.
#[utoipa::path(put, path = "/sandboxes/{sandboxID}/network", params(SandboxPath), request_body = NetworkConfig,
    responses((status = 204, description = "The policy is in force")))]
pub async fn update_network(
    State(context): Shared,
    Found(sandbox): Found,
    Body(config): Body<NetworkConfig>,
) -> ApiResult<StatusCode> {
    let present = NetworkConfig::of(&sandbox.record(), &context.egress.keyring);
    if config.allow_public_traffic.is_some_and(|asked| Some(asked) != present.allow_public_traffic)
        || (config.mask_request_host.is_some() && config.mask_request_host != present.mask_request_host)
        || config
            .https_ports
            .iter()
            .flatten()
            .any(|port| !sandbox.record().ingress.https_ports.contains(port))
    {
        return Err(ApiError::invalid(
            "allowPublicTraffic, maskRequestHost and httpsPorts are fixed when a sandbox is created",
        ));
    }
    let (_, egress) = config.check(None, [None; 2], &context.egress.keyring)?;
    context.node.prepare_egress(&egress).await?;
    sandbox.set_egress(egress).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The certificate with which the egress gateway signs
///
/// Guests are given it. This is for a program in one that has a store of its own, as Java does.
#[utoipa::path(get, path = "/network/authority",
    responses((status = 200, description = "The certificate, as PEM", body = String, content_type = "text/plain")))]
pub async fn authority(State(context): Shared) -> ApiResult<impl IntoResponse> {
    Ok(([(CONTENT_TYPE, "text/plain")], context.node.authority().await?))
}
