//! Snapshots: taking, finding and deleting them, rewinding to one, and the tree that they form.

use aenv_catalog::{Kind, SnapshotRecord};
use aenv_sandbox::{Rewind, Timings};
use aenv_store::Scope;
use aenv_types::{Name, Size};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::repository::{Storage, Until, Wait};
use super::wire::{self, Ancestry, SandboxInfo, SandboxPath, SandboxState, server_timing};
use crate::Context;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Body, Domain, Found, PathId, Query, Shared};
use crate::paging::Paging;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotInfo {
    /// It also serves as a `templateID`.
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    /// Its `name:tag`, unless a newer snapshot has taken that over.
    names: Vec<String>,
    /// The sandbox that it was taken of.
    #[serde(rename = "sandboxID", skip_serializing_if = "Option::is_none")]
    sandbox_id: Option<String>,
    /// False if it holds only the disk.
    memory: bool,
    /// False if its guest did not write its latest files to its disk, so that reading the snapshot may miss them.
    files_synced: bool,
    storage: Storage,
    cpu_count: u8,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    created_at: DateTime<Utc>,
    /// The same: a snapshot never changes.
    updated_at: DateTime<Utc>,
    #[serde(flatten)]
    ancestry: Ancestry,
}

impl SnapshotInfo {
    fn new(context: &Context, record: &SnapshotRecord) -> SnapshotInfo {
        SnapshotInfo {
            snapshot_id: record.id.clone(),
            names: context.node.snapshots().current_name(record).iter().map(ToString::to_string).collect(),
            sandbox_id: record.kind.sandbox_id().cloned(),
            memory: record.scope == Scope::Full,
            files_synced: record.has_whole_disks(),
            storage: context.node.snapshots().durability(&record.id).into(),
            cpu_count: record.size.vcpus,
            memory_mb: record.size.memory_mib,
            disk_size_mb: record.disk_bytes >> 20,
            created_at: record.created_at,
            updated_at: record.created_at,
            ancestry: context.node.descent_of_snapshot(record).into(),
        }
    }
}

#[derive(Deserialize, ToSchema)]
pub struct SnapshotRequest {
    /// `name` or `name:tag`. A name means the newest snapshot that was given it.
    name: Option<String>,
    /// False keeps only the disk, so that its sandboxes boot.
    memory: Option<bool>,
}

/// Take a snapshot of a sandbox, which runs on
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/snapshots", params(SandboxPath, Wait), request_body = SnapshotRequest,
    responses((status = 201, description = "It is saved", body = SnapshotInfo)))]
pub async fn create_snapshot(
    State(context): Shared,
    Found(sandbox): Found,
    Query(wait): Query<Wait>,
    Body(request): Body<SnapshotRequest>,
) -> ApiResult<Response> {
    let (entry, timings) =
        context.node.snapshot(&sandbox, parse_name(request.name)?, wire::scope(request.memory)).await?;
    saved(&context, &entry.record, wait, timings).await
}

pub(super) fn parse_name(name: Option<String>) -> ApiResult<Option<Name>> {
    Ok(name.as_deref().filter(|name| !name.is_empty()).map(Name::parse).transpose()?)
}

/// The answer about a new snapshot, once that is as safe as the request asks.
pub(super) async fn saved(
    context: &Context,
    record: &SnapshotRecord,
    wait: Wait,
    mut timings: Timings,
) -> ApiResult<Response> {
    let (catalog, id) = (context.node.snapshots(), &record.id);
    let named = |error: aenv_catalog::Error| ApiError {
        message: format!("snapshot {id}: {error}"),
        ..ApiError::from(error)
    };
    if wait.until() != Until::Local {
        catalog.sync(id).await.map_err(named)?;
    }
    if wait.is_for_stored() {
        catalog.wait_stored(id).await.map_err(named)?;
    }
    timings.lap("wait");
    Ok((StatusCode::CREATED, server_timing(&timings), Json(SnapshotInfo::new(context, record)))
        .into_response())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SnapshotFilter {
    /// Only those taken of this sandbox.
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    /// Only those that were given this name, or have this ID.
    name: Option<String>,
}

/// List snapshots
#[utoipa::path(get, path = "/snapshots", params(SnapshotFilter, Paging),
    responses((status = 200, description = "A page", body = Vec<SnapshotInfo>,
        headers(("X-Next-Token" = String, description = "Absent on the last page")))))]
pub async fn list_snapshots(
    State(context): Shared,
    Query(filter): Query<SnapshotFilter>,
    Query(paging): Query<Paging>,
) -> ApiResult<Response> {
    let catalog = context.node.snapshots();
    let mut entries = match &filter.name {
        Some(name) => catalog.find_matching(&Name::parse(name)?).await?,
        None => catalog.entries(),
    };
    entries.retain(|entry| {
        matches!(&entry.record.kind, Kind::Snapshot { sandbox_id } if filter.sandbox_id.as_ref().is_none_or(|asked| asked == sandbox_id))
    });
    paging.respond(
        entries,
        |entry| (entry.record.created_at, entry.record.id.as_str()),
        |entry| SnapshotInfo::new(&context, &entry.record),
    )
}

/// Describe a snapshot
#[utoipa::path(get, path = "/snapshots/{snapshotID}", params(("snapshotID" = String, Path, description = "An ID or a name"), Wait),
    responses((status = 200, description = "The snapshot", body = SnapshotInfo)))]
pub async fn snapshot(
    State(context): Shared,
    PathId(reference): PathId,
    Query(wait): Query<Wait>,
) -> ApiResult<Json<SnapshotInfo>> {
    let entry = context.node.snapshots().find(&reference).await?;
    if wait.is_for_synced() {
        context.node.snapshots().sync(&entry.record.id).await?;
    }
    if wait.is_for_stored() {
        context.node.snapshots().wait_stored(&entry.record.id).await?;
    }
    Ok(Json(SnapshotInfo::new(&context, &entry.record)))
}

/// Delete a snapshot, or all that were given a name
///
/// Sandboxes and snapshots that descend from it stay whole.
#[utoipa::path(delete, path = "/templates/{templateID}", params(("templateID" = String, Path, description = "An ID or a name")),
    responses((status = 204, description = "It is deleted")))]
pub async fn delete_snapshot(State(context): Shared, PathId(reference): PathId) -> ApiResult<StatusCode> {
    context.node.delete_snapshot(&reference).await?;
    context.builder.forget_builds_of(&reference);
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
pub struct RewindRequest {
    /// The ID or name of any snapshot, checkpoint or template.
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    /// A new lifetime in seconds. Without it a running sandbox keeps its deadline.
    timeout: Option<u32>,
    /// True also puts its volumes back, and erases what has been written to them since.
    volumes: Option<bool>,
}

/// Put a sandbox back to a snapshot
///
/// It keeps its ID, tokens, variables, metadata, policies and volumes, and runs afterwards even if it was paused.
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/rewind", params(SandboxPath), request_body = RewindRequest,
    responses((status = 200, description = "Its guest is ready", body = SandboxInfo)))]
pub async fn rewind(
    State(context): Shared,
    Found(sandbox): Found,
    Domain(domain): Domain,
    Body(request): Body<RewindRequest>,
) -> ApiResult<Response> {
    let ttl = request.timeout.map(|asked| wire::ttl(&context, Some(asked), 0)).transpose()?;
    let how = Rewind { ttl, volumes: request.volumes == Some(true) };
    let outcome = sandbox.rewind(context.node.snapshots().find(&request.snapshot_id).await?, how).await?;
    Ok((server_timing(&outcome.timings), Json(SandboxInfo::new(&context, &outcome.record, &domain)))
        .into_response())
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LineageItem {
    id: String,
    /// `template`, `snapshot`, `checkpoint` or `sandbox`.
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<SandboxState>,
    created_at: DateTime<Utc>,
    cpu_count: u8,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
    #[serde(flatten)]
    ancestry: Ancestry,
}

impl LineageItem {
    fn new(
        id: &str,
        kind: &'static str,
        created_at: DateTime<Utc>,
        size: Size,
        ancestry: Ancestry,
    ) -> LineageItem {
        let (cpu_count, memory_mb) = (size.vcpus, size.memory_mib);
        LineageItem {
            id: id.to_owned(),
            kind,
            name: None,
            state: None,
            created_at,
            cpu_count,
            memory_mb,
            ancestry,
        }
    }
}

/// The tree of all templates, snapshots, checkpoints and sandboxes
#[utoipa::path(get, path = "/lineage", responses((status = 200, description = "Oldest first", body = Vec<LineageItem>)))]
pub async fn lineage(State(context): Shared) -> Json<Vec<LineageItem>> {
    let (node, mut items) = (&context.node, Vec::new());
    for entry in node.snapshots().entries().iter().filter(|entry| !entry.record.kind.is_cached_disk()) {
        let record = &entry.record;
        let kind = match record.kind {
            Kind::Snapshot { .. } => "snapshot",
            Kind::Checkpoint { .. } => "checkpoint",
            _ => "template",
        };
        let item = LineageItem::new(
            &record.id,
            kind,
            record.created_at,
            record.size,
            node.descent_of_snapshot(record).into(),
        );
        items.push(LineageItem {
            name: node.snapshots().current_name(record).map(ToString::to_string),
            ..item
        });
    }
    for record in node.sandboxes().iter().map(|sandbox| sandbox.record()) {
        let item = LineageItem::new(
            &record.id,
            "sandbox",
            record.started_at,
            record.size,
            node.descent_of_sandbox(&record).into(),
        );
        items.push(LineageItem { state: Some(SandboxState::of(&record)), ..item });
    }
    items.sort_by_key(|item| item.created_at);
    Json(items)
}
