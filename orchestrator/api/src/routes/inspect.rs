//! Listing and describing sandboxes. It is all served from memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_sandbox::{OnTimeout, Record, State as Phase};
use aenv_store::Scope;
use axum::Json;
use axum::extract::State;
use axum::response::Response;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::checkpoints::CheckpointConfig;
use super::network::NetworkConfig;
use super::repository::Storage;
use super::volumes::VolumeMount;
use super::wire::{Ancestry, Credentials, Identity, SandboxPath, SandboxState};
use crate::Context;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Domain, Found, Query, Shared};
use crate::paging::Paging;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ListedSandbox {
    #[serde(flatten)]
    identity: Identity,
    state: SandboxState,
    /// Present while it is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    storage: Option<Storage>,
    started_at: DateTime<Utc>,
    /// Its deadline, or when it was paused.
    end_at: DateTime<Utc>,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    metadata: BTreeMap<String, String>,
    volume_mounts: Vec<VolumeMount>,
    checkpoints: CheckpointConfig,
    #[schema(required)]
    paused_retention_seconds: Option<u32>,
    /// When a paused sandbox will be deleted.
    #[schema(required)]
    expires_at: Option<DateTime<Utc>>,
}

impl ListedSandbox {
    fn new(context: &Context, record: &Record) -> ListedSandbox {
        ListedSandbox {
            identity: Identity::new(context, record),
            state: SandboxState::of(record),
            storage: (SandboxState::of(record) == SandboxState::Paused)
                .then(|| context.node.catalog().paused.durability(&record.id).into()),
            started_at: record.started_at,
            end_at: match (record.lifecycle.deadline(), record.lifecycle.state) {
                (Some(end), _) | (_, Phase::Paused { since: end, .. }) => end,
                _ => aenv_types::now(),
            },
            disk_size_mb: record.disk_bytes >> 20,
            metadata: record.metadata.clone(),
            checkpoints: record.checkpoints.into(),
            volume_mounts: VolumeMount::all_of(record),
            paused_retention_seconds: record.lifecycle.retention,
            expires_at: record.lifecycle.expires_at(),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LifecyclePolicy {
    auto_resume: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    idle_timeout: Option<u32>,
    /// `kill` or `pause`.
    on_timeout: &'static str,
    /// While a pause holds its deadline off, the seconds that it had left. If it had none, the lifetime that it was created
    /// with.
    #[serde(skip_serializing_if = "Option::is_none")]
    time_left: Option<u32>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxDetail {
    #[serde(flatten)]
    listed: ListedSandbox,
    #[serde(flatten)]
    credentials: Credentials,
    #[serde(flatten)]
    ancestry: Ancestry,
    /// Null if the client did not say.
    allow_internet_access: Option<bool>,
    network: NetworkConfig,
    lifecycle: LifecyclePolicy,
    /// What a paused sandbox kept: `full` or `filesystem`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pause_mode: Option<&'static str>,
}

/// Describe a sandbox
///
/// For a while after one has ended, the 404 says why it did.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}", params(SandboxPath),
    responses((status = 200, description = "The sandbox", body = SandboxDetail)))]
pub async fn detail(
    State(context): Shared,
    Found(sandbox): Found,
    Domain(domain): Domain,
) -> Json<SandboxDetail> {
    let record = sandbox.record();
    Json(SandboxDetail {
        listed: ListedSandbox::new(&context, &record),
        credentials: Credentials::new(&record, &domain),
        ancestry: context.node.descent_of_sandbox(&record).into(),
        allow_internet_access: record.egress.allow_internet,
        network: NetworkConfig::of(&record, &context.egress.keyring),
        lifecycle: LifecyclePolicy {
            auto_resume: record.lifecycle.auto_resume,
            idle_timeout: record.lifecycle.idle_timeout,
            on_timeout: if record.lifecycle.on_timeout == OnTimeout::Kill { "kill" } else { "pause" },
            time_left: record.lifecycle.time_left(),
        },
        pause_mode: match record.lifecycle.state {
            Phase::Paused { scope: Scope::Full, .. } => Some("full"),
            Phase::Paused { scope: Scope::DiskOnly, .. } => Some("filesystem"),
            _ => None,
        },
    })
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// `key=value&key=value`, with each side percent-encoded; all must match.
    metadata: Option<String>,
    /// `running`, `paused`, or both with a comma between.
    state: Option<String>,
    /// The ID or name of the template that it was created from.
    template: Option<String>,
    /// The earliest `startedAt`.
    started_after: Option<DateTime<Utc>>,
}

/// The SDKs encode each side twice, beside the encoding of the query itself.
fn metadata_pairs(filter: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    form_urlencoded::parse(filter.as_bytes()).map(|(key, value)| (decode(&key), decode(&value))).collect()
}

impl Filter {
    /// The first `count` beyond `after`.
    fn select(
        &self,
        context: &Context,
        after: Option<(DateTime<Utc>, &str)>,
        is_ascending: bool,
        count: usize,
    ) -> ApiResult<Vec<Arc<Record>>> {
        let parse_state = |state: &str| match state.trim().to_ascii_lowercase().as_str() {
            "running" => Ok(SandboxState::Running),
            "paused" => Ok(SandboxState::Paused),
            _ => Err(ApiError::invalid(format!("state must be running or paused, not {state:?}"))),
        };
        let states = self.state.as_deref().unwrap_or("running,paused").split(',');
        let states = states.map(parse_state).collect::<ApiResult<Vec<_>>>()?;
        let pairs = metadata_pairs(self.metadata.as_deref().unwrap_or_default());
        let template =
            self.template.as_deref().map(|asked| (asked, context.node.snapshots().resolve(asked).ok()));
        let is_wanted = |record: &Record| {
            states.contains(&SandboxState::of(record))
                && pairs.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
                && self.started_after.is_none_or(|earliest| record.started_at >= earliest)
                && template.as_ref().is_none_or(|(asked, entry)| {
                    record.template_id == entry.as_ref().map_or(*asked, |entry| &entry.record.id)
                        || record.alias.as_deref() == Some(asked)
                })
        };
        Ok(context.node.sandboxes_in_order(after, is_ascending, count, is_wanted))
    }
}

/// List sandboxes, running and paused
#[utoipa::path(get, path = "/v2/sandboxes", params(Filter, Paging),
    responses((status = 200, description = "A page", body = Vec<ListedSandbox>,
        headers(("X-Next-Token" = String, description = "Absent on the last page"),
            ("X-Missing-Nodes" = String, description = "In a cluster, the nodes that did not answer in time")))))]
pub async fn list(
    State(context): Shared,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> ApiResult<Response> {
    paging.respond(
        // One more tells whether there is a next page.
        filter.select(&context, paging.after()?, paging.is_ascending()?, paging.limit()? + 1)?,
        |record| (record.started_at, record.id.as_str()),
        |record| ListedSandbox::new(&context, record),
    )
}

/// List running sandboxes, without pages
#[utoipa::path(get, path = "/sandboxes", params(Filter),
    responses((status = 200, description = "Newest first", body = Vec<ListedSandbox>)))]
pub async fn list_running(
    State(context): Shared,
    Query(filter): Query<Filter>,
) -> ApiResult<Json<Vec<ListedSandbox>>> {
    let records =
        Filter { state: Some("running".into()), ..filter }.select(&context, None, false, usize::MAX)?;
    Ok(Json(records.iter().map(|record| ListedSandbox::new(&context, record)).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_filters_decode_as_the_sdks_encode_them() {
        let pairs = metadata_pairs("k%2520y=a%2526b&plain=100%");
        assert_eq!(pairs, [("k y".into(), "a&b".into()), ("plain".into(), "100%".into())]);
    }
}
