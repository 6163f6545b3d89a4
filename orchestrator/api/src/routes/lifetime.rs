//! Pausing, resuming and killing a sandbox, and its deadlines.

use aenv_sandbox::{Connect, Error, Sandbox, Seconds};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use utoipa::ToSchema;

use super::repository::{Until, Wait};
use super::wire::{self, DEFAULT_TTL, LEGACY_TTL, SandboxInfo, SandboxPath, server_timing};
use crate::Context;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Body, Domain, Found, PathId, Query, Shared};

/// Kill a sandbox, running or paused
#[utoipa::path(delete, path = "/sandboxes/{sandboxID}", params(SandboxPath),
    responses((status = 204, description = "Nothing is left of it")))]
pub async fn kill(State(context): Shared, PathId(id): PathId) -> ApiResult<StatusCode> {
    context.node.kill(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PauseRequest {
    /// False keeps only the disk, so that resuming is a reboot.
    memory: Option<bool>,
    /// True refuses, with 503, while the guest does not answer.
    require_healthy_guest: Option<bool>,
}

/// Pause a sandbox
///
/// 409 means that it is paused already, and nothing else. `wait` holds for that answer too.
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/pause", params(SandboxPath, Wait), request_body = PauseRequest,
    responses((status = 204, description = "It is saved")))]
pub async fn pause(
    State(context): Shared,
    Found(sandbox): Found,
    Query(wait): Query<Wait>,
    Body(request): Body<PauseRequest>,
) -> ApiResult<Response> {
    let paused =
        sandbox.pause(wire::scope(request.memory), request.require_healthy_guest == Some(true)).await;
    if wait.until() != Until::Local && matches!(paused, Ok(_) | Err(Error::Paused(_))) {
        context.node.catalog().paused.sync(&sandbox.record().id).await?;
        if wait.is_for_stored() {
            context.node.wait_paused_stored(&sandbox.record()).await?;
        }
    }
    let mut outcome = paused?;
    outcome.timings.lap("wait");
    Ok((StatusCode::NO_CONTENT, server_timing(&outcome.timings)).into_response())
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConnectRequest {
    /// The least number of seconds that it is to run on for.
    timeout: Option<u32>,
    /// False resumes a paused sandbox by booting its disk.
    memory: Option<bool>,
    /// A new size needs such a boot.
    cpu_count: Option<u32>,
    /// Its new memory. See `cpuCount`.
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    /// Whether its deadline pauses it, if that is to change.
    auto_pause: Option<bool>,
}

/// Connects, and says whether that was a resume.
async fn attach(
    context: &Context,
    sandbox: &Sandbox,
    domain: &str,
    request: ConnectRequest,
    default_ttl: Seconds,
) -> ApiResult<(StatusCode, Response)> {
    let connect = Connect {
        ttl: wire::ttl(context, request.timeout, default_ttl)?,
        reboot: request.memory == Some(false),
        size: wire::size(request.cpu_count, request.memory_mb),
        auto_pause: request.auto_pause,
    };
    let outcome = sandbox.connect(connect).await.map_err(|error| match error {
        Error::Unresponsive(_) => ApiError {
            error_code: Some("sandbox_snapshot_guest_agent_unresponsive"),
            ..ApiError::new(
                StatusCode::CONFLICT,
                format!("{error}, and stays paused; \"memory\": false boots its disk"),
            )
        },
        error => error.into(),
    })?;
    let body = Json(SandboxInfo::new(context, &outcome.record, domain));
    let status = if outcome.resumed { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, (server_timing(&outcome.timings), body).into_response()))
}

/// Connect to a sandbox, resuming it if it is paused
///
/// It never shortens a lifetime; the default is 300 seconds.
#[utoipa::path(post, path = "/v2/sandboxes/{sandboxID}/connect", params(SandboxPath), request_body = ConnectRequest,
    responses((status = 200, description = "It was running", body = SandboxInfo),
        (status = 201, description = "It was resumed", body = SandboxInfo)))]
pub async fn connect(
    State(context): Shared,
    Found(sandbox): Found,
    Domain(domain): Domain,
    Body(request): Body<ConnectRequest>,
) -> ApiResult<(StatusCode, Response)> {
    attach(&context, &sandbox, &domain, request, DEFAULT_TTL).await
}

/// Connect to a sandbox, by the older path
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/connect", params(SandboxPath), request_body = ConnectRequest,
    responses((status = 200, description = "It was running", body = SandboxInfo),
        (status = 201, description = "It was resumed", body = SandboxInfo)))]
pub async fn connect_v1(
    context: Shared,
    sandbox: Found,
    domain: Domain,
    request: Body<ConnectRequest>,
) -> ApiResult<(StatusCode, Response)> {
    connect(context, sandbox, domain, request).await
}

/// Resume a sandbox
///
/// The oldest form of connect; the default lifetime is 15 seconds.
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/resume", params(SandboxPath), request_body = ConnectRequest,
    responses((status = 201, description = "It runs", body = SandboxInfo)))]
pub async fn resume(
    State(context): Shared,
    Found(sandbox): Found,
    Domain(domain): Domain,
    Body(request): Body<ConnectRequest>,
) -> ApiResult<(StatusCode, Response)> {
    let (_, response) = attach(&context, &sandbox, &domain, request, LEGACY_TTL).await?;
    Ok((StatusCode::CREATED, response))
}

/// On these routes E2B's clients know a paused sandbox as one that is not found.
fn running_only(error: Error) -> ApiError {
    match error {
        Error::Paused(id) => ApiError::new(
            StatusCode::NOT_FOUND,
            format!("sandbox {id} was not found among the running: it is paused"),
        ),
        error => error.into(),
    }
}

#[derive(Deserialize, ToSchema)]
pub struct TimeoutRequest {
    /// Seconds from now.
    timeout: u32,
}

/// Set a running sandbox's deadline, sooner or later
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/timeout", params(SandboxPath), request_body = TimeoutRequest,
    responses((status = 204, description = "It is set")))]
pub async fn set_timeout(
    State(context): Shared,
    Found(sandbox): Found,
    Body(request): Body<TimeoutRequest>,
) -> ApiResult<StatusCode> {
    sandbox.set_timeout(wire::ttl(&context, Some(request.timeout), 0)?).await.map_err(running_only)?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
pub struct RefreshRequest {
    /// Seconds from now; 15 by default.
    duration: Option<u32>,
}

/// Keep a running sandbox alive, never shortening its lifetime
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/refreshes", params(SandboxPath), request_body = RefreshRequest,
    responses((status = 204, description = "It lives at least that long")))]
pub async fn refresh(
    State(context): Shared,
    Found(sandbox): Found,
    Body(request): Body<RefreshRequest>,
) -> ApiResult<StatusCode> {
    sandbox.extend(wire::ttl(&context, request.duration, LEGACY_TTL)?).await.map_err(running_only)?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RetentionRequest {
    /// Seconds from each pause; null for ever.
    paused_retention_seconds: Option<u32>,
}

/// Set how long a sandbox may stay paused before it is deleted
#[utoipa::path(put, path = "/sandboxes/{sandboxID}/paused-retention", params(SandboxPath),
    request_body = RetentionRequest, responses((status = 204, description = "It is set")))]
pub async fn set_retention(
    Found(sandbox): Found,
    Body(request): Body<RetentionRequest>,
) -> ApiResult<StatusCode> {
    sandbox.set_retention(wire::retention(request.paused_retention_seconds)?).await?;
    Ok(StatusCode::NO_CONTENT)
}
