//! New sandboxes: from a template, a snapshot or an image's name, and by forking.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_build::Image;
use aenv_cluster::wire::{Hint, Relay};
use aenv_common::sha256;
use aenv_sandbox::{CheckpointPolicy, NewSandbox, OnTimeout, Timings};
use aenv_store::Scope;
use aenv_types::{Drive, ExtensionParams, Secret};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::checkpoints::CheckpointConfig;
use super::drives::{AttachedDrive, Source};
use super::images::named_image;
use super::network::NetworkConfig;
use super::volumes::VolumeMounts;
use super::wire::{self, DEFAULT_TTL, LEGACY_TTL, SandboxInfo, SandboxPath, server_timing};
use crate::Context;
use crate::error::{ApiError, ApiResult, hint_header};
use crate::extract::{Body, Domain, Found, Shared};
use crate::fields::has_content;

const MAX_FORKS: usize = 100;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct AutoResume {
    enabled: Option<bool>,
    /// An older spelling of `enabled`.
    #[schema(inline)]
    policy: Option<ResumePolicy>,
}

#[derive(PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ResumePolicy {
    Any,
    Off,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CreateRequest {
    /// The ID or name of a template or a snapshot, or an image as `docker://REF`.
    #[serde(rename = "templateID")]
    template_id: String,
    /// Its lifetime in seconds, from when its guest is ready.
    timeout: Option<u32>,
    /// A size other than the template's boots the template's disk, once for all callers.
    cpu_count: Option<u32>,
    /// Its memory. See `cpuCount`.
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    /// Whether the end of its lifetime pauses it; otherwise that kills it.
    auto_pause: Option<bool>,
    /// False makes that pause keep only the disk.
    auto_pause_memory: Option<bool>,
    /// Whether traffic resumes it.
    auto_resume: Option<AutoResume>,
    /// Pauses it after so many idle seconds, until traffic comes. This implies `autoResume`; 0 means never.
    idle_timeout: Option<u32>,
    /// How long it may stay paused.
    paused_retention_seconds: Option<u32>,
    /// When it takes checkpoints. Its forks inherit this.
    checkpoints: Option<CheckpointConfig>,
    /// Labels, by which sandboxes can be listed.
    metadata: Option<BTreeMap<String, String>>,
    /// Variables for all its commands.
    env_vars: Option<BTreeMap<String, String>>,
    /// False leaves the guest daemon without a token. `/v2/sandboxes` refuses that.
    secure: Option<bool>,
    /// False closes the internet.
    #[serde(rename = "allow_internet_access")]
    allow_internet_snake: Option<bool>,
    /// The same as `allow_internet_access`. False in either closes the internet.
    allow_internet_access: Option<bool>,
    /// Its outbound policy, and who may reach its ports.
    network: Option<NetworkConfig>,
    /// Passed to the operator's extension.
    #[schema(value_type = Option<Object>)]
    custom_extension_params: Option<ExtensionParams>,
    /// The volumes to mount: a list of `{name, path}`, or a map from paths to names.
    volume_mounts: Option<VolumeMounts>,
    /// Images and snapshots to mount as further disks.
    attached_drives: Option<Vec<AttachedDrive>>,
    /// Refused unless it names no tokens.
    iam: Option<Value>,
    /// E2B's SDKs send it, and then start the MCP gateway themselves.
    mcp: Option<Value>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Generation {
    Current,
    /// `/sandboxes`, which keeps AgentENV's defaults.
    Legacy,
    /// The same route, called by one of E2B's SDKs, whose documentation has other defaults.
    LegacySdk,
}

impl Generation {
    pub fn legacy_for(headers: &HeaderMap) -> Generation {
        if headers.get("publisher").is_some_and(|name| name == "e2b") {
            Self::LegacySdk
        } else {
            Self::Legacy
        }
    }
}

impl CreateRequest {
    /// The sandbox, as yet without its drives, and what those are to be made of.
    pub(super) fn check(
        self,
        context: &Context,
        generation: Generation,
    ) -> ApiResult<(NewSandbox, Vec<(Drive, Source)>)> {
        let is_empty =
            |iam: &Value| iam.as_object().map_or(!has_content(iam), |iam| !iam.values().any(has_content));
        if !self.iam.as_ref().is_none_or(is_empty) {
            return Err(ApiError::unsupported("iam"));
        }
        let is_legacy = generation != Generation::Current;
        if !is_legacy && self.secure == Some(false) {
            return Err(ApiError::invalid(
                "a sandbox of /v2/sandboxes always has a token; /sandboxes takes secure: false",
            ));
        }
        let asked_to_resume = self
            .auto_resume
            .is_some_and(|config| config.enabled.unwrap_or(config.policy == Some(ResumePolicy::Any)));
        let idle_timeout = self
            .idle_timeout
            .or(context.config.idle_timeout.filter(|_| asked_to_resume))
            .filter(|seconds| *seconds > 0);
        let auto_resume = asked_to_resume || idle_timeout.is_some();
        let kept = wire::scope(self.auto_pause_memory);
        if auto_resume && kept == Scope::DiskOnly {
            return Err(ApiError::invalid(
                "autoResume and idleTimeout need autoPauseMemory: traffic never causes a reboot",
            ));
        }
        let pauses =
            self.auto_pause.or(context.config.pause_on_timeout).unwrap_or(generation == Generation::Legacy);
        let access_token = (self.secure != Some(false)).then(Secret::generate);
        // Those SDKs send true whenever their caller says nothing, which must not open a closed snapshot.
        let allow_internet =
            self.allow_internet_snake.filter(|allow| !allow || generation != Generation::LegacySdk);
        let network = self.network.unwrap_or_default();
        let is_public = network.is_public();
        let (ingress, egress) = network.check(
            access_token,
            [allow_internet, self.allow_internet_access],
            &context.egress.keyring,
        )?;
        let new = NewSandbox {
            template: self.template_id,
            image: None,
            size: wire::size(self.cpu_count, self.memory_mb),
            ttl: wire::ttl(context, self.timeout, if is_legacy { LEGACY_TTL } else { DEFAULT_TTL })?,
            on_timeout: if pauses { OnTimeout::Pause(kept) } else { OnTimeout::Kill },
            auto_resume,
            idle_timeout,
            retention: wire::retention(self.paused_retention_seconds)?,
            checkpoints: self.checkpoints.unwrap_or_default().applied_to(CheckpointPolicy::default())?,
            metadata: self.metadata.unwrap_or_default(),
            env: self.env_vars.unwrap_or_default(),
            ingress,
            is_public,
            egress,
            extension_params: self.custom_extension_params,
            drives: Vec::new(),
            volumes: self.volume_mounts.map(VolumeMounts::into_pairs).unwrap_or_default(),
        };
        Ok((new, AttachedDrive::check_all(self.attached_drives.unwrap_or_default())?))
    }
}

/// Gives a sandbox the image and the drives that its request names. It must be created while the result is held.
async fn add_images(
    context: &Context,
    new: &mut NewSandbox,
    drives: Vec<(Drive, Source)>,
) -> ApiResult<Option<Arc<Image>>> {
    let root = async {
        let Some(image) = &new.image else { return Ok(None) };
        context.builder.booted_image(image, new.size).await.map(Some).map_err(ApiError::from)
    };
    let drives = try_join_all(drives.into_iter().map(|(drive, source)| async move {
        source.disk(context, &drive, true).await.map(|disk| (drive, disk))
    }));
    let (root, drives) = tokio::try_join!(root, drives)?;
    new.drives = drives;
    Ok(root.map(|(boot, image)| {
        new.template = boot.record.id.clone();
        image
    }))
}

/// Create a sandbox
///
/// By default it lives for 300 seconds, and is then killed.
#[utoipa::path(post, path = "/v2/sandboxes", request_body = CreateRequest,
    params(("Idempotency-Key" = Option<String>, Header, description = "Repeats get the first success")),
    responses((status = 201, description = "Its guest is ready", body = SandboxInfo)))]
pub async fn create(
    State(context): Shared,
    Domain(domain): Domain,
    headers: HeaderMap,
    Body(request): Body<CreateRequest>,
) -> ApiResult<Response> {
    create_once(&context, Generation::Current, &domain, &headers, request).await
}

/// Create a sandbox, with the older defaults
///
/// By default it lives for 15 seconds, and is then paused; or killed, if one of E2B's SDKs created it.
#[utoipa::path(post, path = "/sandboxes", request_body = CreateRequest,
    params(("Idempotency-Key" = Option<String>, Header, description = "Repeats get the first success")),
    responses((status = 201, description = "Its guest is ready", body = SandboxInfo)))]
pub async fn create_v1(
    State(context): Shared,
    Domain(domain): Domain,
    headers: HeaderMap,
    Body(request): Body<CreateRequest>,
) -> ApiResult<Response> {
    create_once(&context, Generation::legacy_for(&headers), &domain, &headers, request).await
}

async fn create_once(
    context: &Context,
    generation: Generation,
    domain: &str,
    headers: &HeaderMap,
    request: CreateRequest,
) -> ApiResult<Response> {
    let mut timings = Timings::start();
    let mut replay = None;
    if let Some(key) = headers.get("idempotency-key").filter(|key| !key.is_empty()) {
        let asked = sha256(serde_json::to_vec(&request).unwrap_or_default());
        let slot = context.replays.turn(key.as_bytes()).await;
        match &*slot {
            Some((first, sandbox)) if *first == asked => return Ok(created(sandbox.clone(), &timings)),
            Some(_) => {
                return Err(ApiError::new(
                    StatusCode::CONFLICT,
                    "this Idempotency-Key was used for a different request",
                ));
            }
            None => replay = Some((slot, asked)),
        }
    }
    let (mut new, drives) = request.check(context, generation)?;
    let in_metadata = context.config.image_metadata_key.as_ref().and_then(|key| new.metadata.get(key));
    new.image = named_image(&new.template, in_metadata.map(String::as_str));
    let affinity = crate::affinity(new.image.as_ref().unwrap_or(&new.template));
    let mut _pinned = None;
    if new.image.is_some() || !drives.is_empty() {
        _pinned = add_images(context, &mut new, drives).await?;
        timings.lap("image");
    }
    let sandbox = context.node.create(new, &mut timings).await?;
    context.recents.note(affinity);
    let record = sandbox.record();
    record.alias.iter().for_each(|name| context.builder.note_spawn(name));
    let sandbox = SandboxInfo::new(context, &record, domain);
    if let Some((mut slot, asked)) = replay {
        *slot = Some((asked, sandbox.clone()));
    }
    Ok(created(sandbox, &timings))
}

pub(super) fn created(sandbox: SandboxInfo, timings: &Timings) -> Response {
    let id = [("x-agentenv-sandbox-id", sandbox.identity.sandbox_id.clone())];
    (StatusCode::CREATED, id, server_timing(timings), Json(sandbox)).into_response()
}

#[derive(Deserialize, ToSchema)]
pub struct ForkRequest {
    /// How many children; 1 by default.
    #[schema(minimum = 1, maximum = 100)]
    count: Option<usize>,
    /// Their lifetime in seconds; 300 by default.
    timeout: Option<u32>,
}

/// One child, or why it did not start.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForkResult {
    Sandbox(SandboxInfo),
    Error(ApiError),
}

/// Fork a sandbox
///
/// It is captured once and runs on. Each child continues its processes, under a new ID and new tokens.
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/fork", params(SandboxPath), request_body = ForkRequest,
    responses((status = 201, description = "A result for each child", body = Vec<ForkResult>)))]
pub async fn fork(
    State(context): Shared,
    Found(parent): Found,
    Domain(domain): Domain,
    relay: Option<Extension<Relay>>,
    Body(request): Body<ForkRequest>,
) -> ApiResult<Response> {
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(ApiError::invalid(format!("count must be from 1 to {MAX_FORKS}, not {count}")));
    }
    let ttl = wire::ttl(&context, request.timeout, DEFAULT_TTL)?;
    let (children, timings) =
        context.node.fork(&parent, count, relay.map_or(0, |relay| relay.spill), ttl).await?;
    let records = children.iter().flatten().map(|child| child.record());
    let parked = records.filter(|record| record.lifecycle.is_migrating()).map(|record| record.id.clone());
    let parked = Some(parked.collect::<Vec<_>>()).filter(|ids| !ids.is_empty()).map(Hint::Parked);
    let show = |child: aenv_sandbox::Result<aenv_sandbox::Sandbox>| match child {
        Ok(child) => ForkResult::Sandbox(SandboxInfo::new(&context, &child.record(), &domain)),
        Err(error) => ForkResult::Error(error.into()),
    };
    let results: Vec<_> = children.into_iter().map(show).collect();
    Ok((StatusCode::CREATED, server_timing(&timings), hint_header(parked.as_ref()), Json(results))
        .into_response())
}
