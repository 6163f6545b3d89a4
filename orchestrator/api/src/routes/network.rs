//! A sandbox's network options. One that the node would not enforce is refused, never ignored.

use aenv_guest_protocol::ENVD_PORT;
use aenv_sandbox::{Ingress, Record};
use aenv_types::{Egress, Secret};
use axum::http::StatusCode;
use axum::http::uri::Authority;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::wire::SandboxPath;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Body, Found};
use crate::fields::has_content;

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
    /// Refused unless empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    https_ports: Option<Value>,
    /// Refused unless empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    rules: Option<Value>,
    /// Refused unless empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    egress_proxy: Option<Value>,
}

impl NetworkConfig {
    pub fn of(record: &Record) -> NetworkConfig {
        let listed = |entries: &Vec<String>| Some(entries.clone()).filter(|entries| !entries.is_empty());
        NetworkConfig {
            allow_out: listed(&record.egress.allow_out),
            deny_out: listed(&record.egress.deny_out),
            dns_servers: record.egress.dns_servers.clone(),
            allow_public_traffic: Some(record.ingress.traffic_token.is_none()),
            mask_request_host: record.ingress.mask_request_host.clone(),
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
    ) -> ApiResult<(Ingress, Egress)> {
        for (option, value) in
            [("httpsPorts", &self.https_ports), ("rules", &self.rules), ("egressProxy", &self.egress_proxy)]
        {
            if value.as_ref().is_some_and(has_content) {
                return Err(ApiError::unsupported(&format!("the network option {option}")));
            }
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
        };
        let spellings =
            allow_internet.into_iter().chain([self.allow_internet_snake, self.allow_internet_access]);
        let egress = Egress {
            allow_internet: spellings.flatten().reduce(|a, b| a && b),
            allow_out: self.allow_out.unwrap_or_default(),
            deny_out: self.deny_out.unwrap_or_default(),
            dns_servers: self.dns_servers,
        };
        Ok((ingress, egress))
    }
}

/// Replace a sandbox's outbound policy
///
/// What is left out is cleared.
#[utoipa::path(put, path = "/sandboxes/{sandboxID}/network", params(SandboxPath), request_body = NetworkConfig,
    responses((status = 204, description = "The policy is in force")))]
pub async fn update_network(
    Found(sandbox): Found,
    Body(config): Body<NetworkConfig>,
) -> ApiResult<StatusCode> {
    let present = NetworkConfig::of(&sandbox.record());
    if config.allow_public_traffic.is_some_and(|asked| Some(asked) != present.allow_public_traffic)
        || (config.mask_request_host.is_some() && config.mask_request_host != present.mask_request_host)
    {
        return Err(ApiError::invalid(
            "allowPublicTraffic and maskRequestHost are fixed when a sandbox is created",
        ));
    }
    let (_, egress) = config.check(None, [None; 2])?;
    sandbox.set_egress(egress).await?;
    Ok(StatusCode::NO_CONTENT)
}
