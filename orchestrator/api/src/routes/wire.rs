//! What several routes send and check alike.

use aenv_catalog::Descent;
use aenv_guest_protocol::ENVD_VERSION;
use aenv_sandbox::{Record, Seconds, State, Timings};
use aenv_store::Scope;
use aenv_types::{Secret, SizeRequest};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::Context;
use crate::error::{ApiError, ApiResult};

/// The lifetime that the current routes give by default.
pub const DEFAULT_TTL: Seconds = 300;
/// The lifetime that the older `/sandboxes` and `/resume` give by default.
pub const LEGACY_TTL: Seconds = 15;

/// Describes the path parameter of the sandbox routes.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct SandboxPath {
    #[serde(rename = "sandboxID")]
    _id: String,
}

/// What identifies a sandbox in every answer.
#[derive(Clone, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    template_id: String,
    /// The node that it is on.
    #[serde(rename = "clientID")]
    client_id: String,
    /// The name of its template.
    #[serde(skip_serializing_if = "Option::is_none")]
    alias: Option<String>,
    envd_version: &'static str,
    cpu_count: u8,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
}

impl Identity {
    pub fn new(context: &Context, record: &Record) -> Identity {
        Identity {
            sandbox_id: record.id.clone(),
            template_id: record.template_id.clone(),
            client_id: context.config.node_id.clone(),
            alias: record.alias.clone(),
            envd_version: ENVD_VERSION,
            cpu_count: record.size.vcpus,
            memory_mb: record.size.memory_mib,
        }
    }
}

/// What it takes to reach a sandbox.
#[derive(Clone, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Credentials {
    /// Its ports are at `{port}-{sandboxID}.{domain}`.
    domain: String,
    /// For the header `X-Access-Token`.
    #[serde(skip_serializing_if = "Option::is_none")]
    envd_access_token: Option<String>,
    /// For the header `E2B-Traffic-Access-Token`, if its ports are not public.
    #[serde(skip_serializing_if = "Option::is_none")]
    traffic_access_token: Option<String>,
}

impl Credentials {
    pub fn new(record: &Record, domain: &str) -> Credentials {
        let expose = |token: &Option<Secret>| token.as_ref().map(|token| token.expose().to_owned());
        Credentials {
            domain: domain.to_owned(),
            envd_access_token: expose(&record.ingress.access_token),
            traffic_access_token: expose(&record.ingress.traffic_token),
        }
    }
}

/// A running sandbox.
#[derive(Clone, Serialize, ToSchema)]
#[schema(as = Sandbox)]
pub struct SandboxInfo {
    #[serde(flatten)]
    pub identity: Identity,
    #[serde(flatten)]
    credentials: Credentials,
}

impl SandboxInfo {
    pub fn new(context: &Context, record: &Record, domain: &str) -> SandboxInfo {
        SandboxInfo {
            identity: Identity::new(context, record),
            credentials: Credentials::new(record, domain),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SandboxState {
    Running,
    Paused,
}

impl SandboxState {
    pub fn of(record: &Record) -> SandboxState {
        match record.lifecycle.state {
            State::Paused { .. } => SandboxState::Paused,
            // One that is gone was still running when the request found it.
            State::Running { .. } | State::Gone => SandboxState::Running,
        }
    }
}

/// A place in the tree of snapshots and sandboxes.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Ancestry {
    /// The nearest ancestor that still exists.
    #[serde(rename = "parentID")]
    #[schema(required)]
    parent_id: Option<String>,
    /// Captured bytes that the parent does not have.
    own_bytes: u64,
    /// Captured bytes that are the parent's too.
    shared_bytes: u64,
}

impl From<Descent> for Ancestry {
    fn from(descent: Descent) -> Ancestry {
        Ancestry {
            parent_id: descent.parent,
            own_bytes: descent.own_bytes,
            shared_bytes: descent.shared_bytes,
        }
    }
}

/// What a request's `memory` field asks a capture to keep.
pub fn scope(memory: Option<bool>) -> Scope {
    if memory == Some(false) { Scope::DiskOnly } else { Scope::Full }
}

pub fn size(cpu_count: Option<u32>, memory_mb: Option<u32>) -> SizeRequest {
    SizeRequest { vcpus: cpu_count, memory_mib: memory_mb }
}

pub fn mebibytes(count: Option<u32>) -> Option<u64> {
    count.map(|count| u64::from(count) << 20)
}

/// The lifetime that was asked for, or `default`, within the operator's limit.
pub fn ttl(context: &Context, asked: Option<Seconds>, default: Seconds) -> ApiResult<Seconds> {
    let max = context.config.max_timeout.unwrap_or(Seconds::MAX);
    match asked {
        Some(ttl) if ttl > max => {
            Err(ApiError::invalid(format!("timeout must be at most {max} seconds on this node")))
        }
        asked => Ok(asked.unwrap_or(default).min(max)),
    }
}

pub fn retention(seconds: Option<Seconds>) -> ApiResult<Option<Seconds>> {
    match seconds {
        Some(0) => {
            Err(ApiError::invalid("pausedRetentionSeconds must be at least 1; null keeps a sandbox for ever"))
        }
        seconds => Ok(seconds),
    }
}

pub fn server_timing(timings: &Timings) -> [(&'static str, String); 1] {
    [("server-timing", timings.to_string())]
}
