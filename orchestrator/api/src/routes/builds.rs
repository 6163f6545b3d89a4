//! Building a template: asking for a build, uploading its files, starting it, following it, and cancelling it.

use std::sync::Arc;

use aenv_build::{Build, NewBuild, Status};
use aenv_sandbox::{Level, LogEntry};
use aenv_types::{Name, now};
use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use chrono::{DateTime, Utc};
use ring::hmac;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::{IntoParams, ToSchema};

use super::build_start::BuildStart;
use super::observe::LogFilter;
use super::wire::{self, mebibytes};
use crate::Context;
use crate::body::{BODY_TIMEOUT, unstalled};
use crate::error::{ApiError, ApiResult};
use crate::extract::{Body, Origin, PathId, Query, Shared};

const UPLOAD_LINK_SECONDS: i64 = 3600;

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildRequest {
    /// `name` or `name:tag`.
    name: Option<String>,
    /// The older word for `name`.
    alias: Option<String>,
    /// An older spelling of `name` and `tags`: one name, with each of its tags.
    names: Option<Vec<String>>,
    /// The tags that move to the build if it succeeds.
    tags: Option<Vec<String>>,
    /// A node has one team, which any ID means.
    #[serde(rename = "teamID")]
    _team_id: Option<String>,
    /// Refused if the template would have more.
    max_cpu_count: Option<u32>,
    /// Refused if the template would have more.
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
    /// The template's vCPUs.
    cpu_count: Option<u32>,
    /// The template's memory.
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    /// By default an image's disk has 16 GiB to spare.
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: Option<u32>,
    /// The disk grows until so much is free.
    min_free_disk_mb: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct RegisteredBuild {
    /// The template's name.
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    public: bool,
    names: Vec<String>,
    aliases: Vec<String>,
    tags: Vec<String>,
}

/// Ask for a build
#[utoipa::path(post, path = "/v3/templates", request_body = BuildRequest,
    responses((status = 202, description = "It waits to be started", body = RegisteredBuild)))]
pub async fn register(
    State(context): Shared,
    Body(request): Body<BuildRequest>,
) -> ApiResult<(StatusCode, Json<RegisteredBuild>)> {
    let size = wire::size(request.cpu_count, request.memory_mb);
    let resolved = context.node.size_for(size)?;
    if request.max_cpu_count.is_some_and(|max| max < resolved.vcpus.into())
        || request.max_memory_mb.is_some_and(|max| max < resolved.memory_mib)
    {
        return Err(ApiError::invalid(format!("{resolved} is more than maxCpuCount or maxMemoryMB")));
    }
    let (mut names, mut tags) =
        (request.names.unwrap_or_default().into_iter(), request.tags.unwrap_or_default());
    let name = request.name.or(request.alias).or_else(|| names.next()).unwrap_or_default();
    for other in names {
        tags.push(Name::parse(&other)?.to_string());
    }
    let build = context.builder.register(NewBuild {
        name,
        tags,
        size,
        disk_bytes: mebibytes(request.disk_size_mb),
        min_free_bytes: mebibytes(request.min_free_disk_mb).unwrap_or(0),
    })?;
    let (template_id, build_id, tags) = (build.template.clone(), build.id.clone(), build.tags.clone());
    let names = vec![template_id.clone()];
    Ok((
        StatusCode::ACCEPTED,
        Json(RegisteredBuild { template_id, build_id, public: false, aliases: names.clone(), names, tags }),
    ))
}

#[derive(Serialize, ToSchema)]
pub struct UploadLink {
    present: bool,
    /// Takes a PUT, with no key, for an hour.
    url: String,
}

fn signature(context: &Context, hash: &str, expires: i64) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, context.upload_key.expose().as_bytes());
    BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&key, format!("{expires}:{hash}").as_bytes()))
}

/// Whether files have been uploaded, and where to send them
#[utoipa::path(get, path = "/templates/{templateID}/files/{hash}", params(("templateID" = String, Path), ("hash" = String, Path)),
    responses((status = 201, description = "The link", body = UploadLink)))]
pub async fn upload_link(
    State(context): Shared,
    Origin(origin): Origin,
    PathId(path): PathId<(String, String)>,
) -> ApiResult<(StatusCode, Json<UploadLink>)> {
    let (_, hash) = path;
    let (present, expires) = (context.builder.uploads().has(&hash)?, now().timestamp() + UPLOAD_LINK_SECONDS);
    // A gateway must bring the upload here.
    let node = context.node.ownership().map(|own| format!("&node={}", own.tag())).unwrap_or_default();
    let url = format!(
        "{origin}/uploads/{hash}?expires={expires}&signature={}{node}",
        signature(&context, &hash, expires)
    );
    Ok((StatusCode::CREATED, Json(UploadLink { present, url })))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Signed {
    /// When the link stops working.
    expires: i64,
    /// The link's signature.
    signature: String,
}

/// Upload a tar archive, which may be compressed
#[utoipa::path(put, path = "/uploads/{hash}", security(()), params(("hash" = String, Path), Signed),
    responses((status = 200, description = "It is kept until it has gone unused for a day")))]
pub async fn upload(
    State(context): Shared,
    PathId(hash): PathId,
    Query(link): Query<Signed>,
    request: Request,
) -> ApiResult<()> {
    let is_signed = signature(&context, &hash, link.expires).as_bytes().ct_eq(link.signature.as_bytes());
    if !bool::from(is_signed) || link.expires < now().timestamp() {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "the link has expired, or is not this server's"));
    }
    let body = SyncIoBridge::new(StreamReader::new(unstalled(request.into_body(), BODY_TIMEOUT)));
    Ok(context.builder.upload(hash, body).await?)
}

fn no_build(template: &str, id: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("build {id} of template '{template}' does not exist"))
}

/// A build; or `None` if all that is left of it is the template that it made.
async fn find(context: &Context, template: &str, id: &str) -> ApiResult<Option<Arc<Build>>> {
    if let Some(build) = context.builder.build(template, id) {
        return Ok(Some(build));
    }
    let builds = context.builder.template(template).await?.builds;
    builds.iter().any(|build| build.id == id).then_some(None).ok_or_else(|| no_build(template, id))
}

/// Start a build
///
/// If the request is refused, the build has failed; only after a 429 does it go on waiting.
#[utoipa::path(post, path = "/v2/templates/{templateID}/builds/{buildID}", request_body = BuildStart,
    params(("templateID" = String, Path), ("buildID" = String, Path)), responses((status = 202, description = "It is building")))]
pub async fn start(
    State(context): Shared,
    PathId(path): PathId<(String, String)>,
    request: ApiResult<Body<BuildStart>>,
) -> ApiResult<StatusCode> {
    let (template, id) = path;
    let build = context.builder.build(&template, &id).ok_or_else(|| no_build(&template, &id))?;
    // The parser's own message is not saved, since it may quote a password.
    let unreadable = "the request to start the build was too large, or was not JSON of the right shape";
    let Body(request) = request.inspect_err(|_| build.refuse(unreadable))?;
    let plan = request.plan().inspect_err(|error| build.refuse(&error.message))?;
    let egress = aenv_types::Egress { recording: plan.recording.clone(), ..Default::default() };
    context.node.prepare_egress(&egress).await.inspect_err(|error| build.refuse(&error.to_string()))?;
    context.builder.start(build, plan)?;
    Ok(StatusCode::ACCEPTED)
}

/// Cancel a build
///
/// Its guest ends, its status becomes `error`, and it gets none of its names. Finished steps stay cached.
#[utoipa::path(post, path = "/templates/{templateID}/builds/{buildID}/cancel",
    params(("templateID" = String, Path), ("buildID" = String, Path)),
    responses((status = 204, description = "It has ended, or had failed already")))]
pub async fn cancel(State(context): Shared, PathId(path): PathId<(String, String)>) -> ApiResult<StatusCode> {
    let (template, id) = path;
    let succeeded = || ApiError::new(StatusCode::CONFLICT, format!("build {id} has succeeded already"));
    let build = find(&context, &template, &id).await?.ok_or_else(succeeded)?;
    context.builder.cancel(&build).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub fn status_name(status: Status) -> &'static str {
    match status {
        Status::Waiting => "waiting",
        Status::Building => "building",
        Status::Ready => "ready",
        Status::Error => "error",
    }
}

#[derive(Serialize, ToSchema)]
pub struct BuildLogEntry {
    timestamp: DateTime<Utc>,
    level: &'static str,
    message: String,
}

impl From<LogEntry> for BuildLogEntry {
    fn from(LogEntry { time, level, message }: LogEntry) -> BuildLogEntry {
        let level = match level {
            Level::Debug | Level::Info => "info",
            Level::Warn => "warn",
            Level::Error => "error",
        };
        BuildLogEntry { timestamp: time, level, message }
    }
}

#[derive(Serialize, ToSchema)]
pub struct BuildReason {
    message: String,
    /// `base`, `finalize`, or a step's number from 1.
    step: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildStatus {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    /// `waiting`, `building`, `ready` or `error`.
    status: &'static str,
    /// Always empty.
    logs: Vec<String>,
    log_entries: Vec<BuildLogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<BuildReason>,
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct LogCursor {
    /// How many entries the client has had.
    logs_offset: Option<usize>,
}

/// A build's status, and a page of its log
#[utoipa::path(get, path = "/templates/{templateID}/builds/{buildID}/status", params(("templateID" = String, Path), ("buildID" = String, Path), LogCursor),
    responses((status = 200, description = "The status", body = BuildStatus)))]
pub async fn build_status(
    State(context): Shared,
    PathId(path): PathId<(String, String)>,
    Query(cursor): Query<LogCursor>,
) -> ApiResult<Json<BuildStatus>> {
    let (template_id, build_id) = path;
    let (status, failure, log) = match find(&context, &template_id, &build_id).await? {
        Some(build) => build.report(cursor.logs_offset.unwrap_or(0)).await,
        None => (Status::Ready, None, Vec::new()),
    };
    Ok(Json(BuildStatus {
        template_id,
        build_id,
        status: status_name(status),
        logs: Vec::new(),
        log_entries: log.into_iter().map(Into::into).collect(),
        reason: failure.map(|failure| BuildReason { message: failure.message, step: failure.step }),
    }))
}

#[derive(Serialize, ToSchema)]
pub struct BuildLogs {
    logs: Vec<BuildLogEntry>,
}

/// A build's log, by time and level
#[utoipa::path(get, path = "/templates/{templateID}/builds/{buildID}/logs", params(("templateID" = String, Path), ("buildID" = String, Path), LogFilter),
    responses((status = 200, description = "The entries", body = BuildLogs)))]
pub async fn build_logs(
    State(context): Shared,
    PathId(path): PathId<(String, String)>,
    Query(filter): Query<LogFilter>,
) -> ApiResult<Json<BuildLogs>> {
    let entries = match find(&context, &path.0, &path.1).await? {
        Some(build) => build.entries().await,
        None => Vec::new(),
    };
    Ok(Json(BuildLogs { logs: filter.select(entries)? }))
}

/// Forget cached steps, converted layers and the images that creates named
///
/// What templates, snapshots and sandboxes use of them stays.
#[utoipa::path(delete, path = "/build-cache", responses((status = 204, description = "They are forgotten")))]
pub async fn prune(State(context): Shared) -> ApiResult<StatusCode> {
    context.builder.prune().await?;
    Ok(StatusCode::NO_CONTENT)
}
