//! Checkpoints: when a sandbox takes them, listing them, and promoting one to a snapshot.

use aenv_catalog::SnapshotRecord;
use aenv_sandbox::{CheckpointPolicy, MAX_KEPT_CHECKPOINTS};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::repository::Wait;
use super::snapshots::{parse_name, saved};
use super::wire::{Ancestry, SandboxPath, server_timing};
use crate::Context;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Body, Found, PathId, Query, Shared};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum After {
    Command,
    Request,
}

/// When a sandbox takes checkpoints, and how many it keeps. What is left out stays as it is.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct CheckpointConfig {
    /// `command` takes one after each command and each write of a file; `request`, the default, only when asked.
    #[schema(inline)]
    after: Option<After>,
    /// How many of the latest are kept; 100 by default.
    #[schema(minimum = 1, maximum = 1000)]
    keep: Option<u32>,
}

impl CheckpointConfig {
    pub fn applied_to(&self, policy: CheckpointPolicy) -> ApiResult<CheckpointPolicy> {
        let keep = self.keep.unwrap_or(policy.keep);
        if !(1..=MAX_KEPT_CHECKPOINTS).contains(&keep) {
            return Err(ApiError::invalid(format!(
                "keep must be from 1 to {MAX_KEPT_CHECKPOINTS} checkpoints, not {keep}"
            )));
        }
        let after_command = self.after.map_or(policy.after_command, |after| after == After::Command);
        Ok(CheckpointPolicy { after_command, keep })
    }
}

impl From<CheckpointPolicy> for CheckpointConfig {
    fn from(policy: CheckpointPolicy) -> CheckpointConfig {
        let after = if policy.after_command { After::Command } else { After::Request };
        CheckpointConfig { after: Some(after), keep: Some(policy.keep) }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CheckpointInfo {
    /// It serves wherever a snapshot's ID does.
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    /// It counts from 1, and goes on counting after a rewind.
    step: u64,
    /// What was done just before; null if it was asked for.
    #[schema(required)]
    command: Option<String>,
    /// Null unless a command was run.
    #[schema(required)]
    exit_code: Option<i32>,
    /// When it was taken, or promoted.
    created_at: DateTime<Utc>,
    /// Whether it has become a snapshot.
    promoted: bool,
    #[serde(flatten)]
    ancestry: Ancestry,
}

impl CheckpointInfo {
    fn new(context: &Context, record: &SnapshotRecord) -> CheckpointInfo {
        let step = record.step.clone().unwrap_or_default();
        CheckpointInfo {
            snapshot_id: record.id.clone(),
            step: step.number,
            command: step.command,
            exit_code: step.exit_code,
            created_at: record.created_at,
            promoted: !record.kind.is_checkpoint(),
            ancestry: context.node.descent_of_snapshot(record).into(),
        }
    }
}

/// List a sandbox's checkpoints
///
/// It includes that of every command which has been answered.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/checkpoints", params(SandboxPath),
    responses((status = 200, description = "Oldest first", body = Vec<CheckpointInfo>)))]
pub async fn list_checkpoints(
    State(context): Shared,
    Found(sandbox): Found,
) -> ApiResult<Json<Vec<CheckpointInfo>>> {
    let entries = context.node.checkpoints(&sandbox).await?;
    Ok(Json(entries.iter().map(|entry| CheckpointInfo::new(&context, &entry.record)).collect()))
}

/// Take a checkpoint now
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/checkpoints", params(SandboxPath),
    responses((status = 201, description = "It can be rewound to", body = CheckpointInfo)))]
pub async fn create_checkpoint(State(context): Shared, Found(sandbox): Found) -> ApiResult<Response> {
    let (entry, timings) = sandbox.checkpoint().await?;
    Ok((StatusCode::CREATED, server_timing(&timings), Json(CheckpointInfo::new(&context, &entry.record)))
        .into_response())
}

/// Change when a sandbox takes checkpoints, and how many it keeps
#[utoipa::path(patch, path = "/sandboxes/{sandboxID}/checkpoints", params(SandboxPath), request_body = CheckpointConfig,
    responses((status = 200, description = "What holds now", body = CheckpointConfig)))]
pub async fn configure_checkpoints(
    Found(sandbox): Found,
    Body(request): Body<CheckpointConfig>,
) -> ApiResult<Json<CheckpointConfig>> {
    let outcome = sandbox.set_checkpoint_policy(request.applied_to(sandbox.record().checkpoints)?).await?;
    Ok(Json(outcome.record.checkpoints.into()))
}

#[derive(Deserialize, ToSchema)]
pub struct PromoteRequest {
    /// `name` or `name:tag`, as for any snapshot.
    name: Option<String>,
}

/// Make a checkpoint a snapshot
///
/// It keeps its ID, and stays until it is deleted.
#[utoipa::path(post, path = "/snapshots/{snapshotID}/promote", request_body = PromoteRequest,
    params(("snapshotID" = String, Path, description = "A checkpoint's ID"), Wait),
    responses((status = 201, description = "It is saved", body = super::snapshots::SnapshotInfo)))]
pub async fn promote(
    State(context): Shared,
    PathId(reference): PathId,
    Query(wait): Query<Wait>,
    Body(request): Body<PromoteRequest>,
) -> ApiResult<Response> {
    let timings = aenv_sandbox::Timings::start();
    let entry = context.node.promote(&reference, parse_name(request.name)?).await?;
    saved(&context, &entry.record, wait, timings).await
}
