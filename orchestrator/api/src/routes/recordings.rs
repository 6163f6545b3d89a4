//! Listing, showing and deleting recordings. Sandboxes and builds make them.

use aenv_catalog::{Recording, StoredExchange};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use chrono::{DateTime, Utc};
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::ApiResult;
use crate::extract::{PathId, Query, Shared};
use crate::paging::Paging;

const MAX_SHOWN: usize = 10_000;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RecordingInfo {
    name: String,
    created_at: DateTime<Utc>,
}

impl RecordingInfo {
    fn of(recording: &Recording) -> RecordingInfo {
        RecordingInfo { name: recording.name.clone(), created_at: recording.created_at }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RecordingDetail {
    #[serde(flatten)]
    info: RecordingInfo,
    exchange_count: usize,
    /// The size of all their bodies.
    bytes: u64,
    /// Up to 10,000 of them, oldest first.
    exchanges: Vec<RecordedExchange>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RecordedExchange {
    method: String,
    /// Without the values of its query.
    url: String,
    status: u16,
    /// The size of the answer's body.
    bytes: u64,
    /// The SHA-256 of that body.
    sha256: String,
    recorded_at: DateTime<Utc>,
}

/// List the recordings
#[utoipa::path(get, path = "/recordings", params(Paging),
    responses((status = 200, description = "A page of them", body = Vec<RecordingInfo>)))]
pub async fn list_recordings(State(context): Shared, Query(paging): Query<Paging>) -> ApiResult<Response> {
    let recordings = context.egress.recordings.list().await?;
    paging.respond(recordings, |recording| (recording.created_at, &recording.name), RecordingInfo::of)
}

/// Describe a recording and its exchanges
#[utoipa::path(get, path = "/recordings/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "The recording", body = RecordingDetail)))]
pub async fn recording(State(context): Shared, PathId(name): PathId) -> ApiResult<Json<RecordingDetail>> {
    let recordings = &context.egress.recordings;
    let info = RecordingInfo::of(&recordings.get(&name).await?);
    let (exchanges, exchange_count, bytes) = recordings.exchanges(&name, MAX_SHOWN).await?;
    let show = |StoredExchange { method, url, status, bytes, digest, recorded_at, .. }| RecordedExchange {
        method,
        url,
        status,
        bytes,
        sha256: digest,
        recorded_at,
    };
    Ok(Json(RecordingDetail {
        info,
        exchange_count,
        bytes,
        exchanges: exchanges.into_iter().map(show).collect(),
    }))
}

/// Delete a recording
///
/// Every request of a sandbox that replays it fails from then on. One that still records makes it anew.
#[utoipa::path(delete, path = "/recordings/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "It is gone")))]
pub async fn delete_recording(State(context): Shared, PathId(name): PathId) -> ApiResult<StatusCode> {
    context.egress.recordings.delete(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}
