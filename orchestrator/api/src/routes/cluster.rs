//! What only a gateway may ask of a node. None of it is part of the API.

use std::sync::Arc;

use aenv_cluster::wire::{HandOver, Relay, Status};
use aenv_common::processors;
use aenv_sandbox::{HostMemory, Record};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post, put};
use axum::{Json, Router};
use serde::Deserialize;

use crate::Context;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Found, OpenBody, PathId, Shared};

pub(super) fn router() -> Router<Arc<Context>> {
    let cordon = |is_cordoned| async move |State(context): Shared| context.node.cordon(is_cordoned);
    Router::new()
        .route("/cluster/status", get(status))
        .route("/cluster/cordon", put(cordon(true)).delete(cordon(false)))
        .route("/cluster/flush", post(flush))
        .route("/cluster/signer", post(signer))
        .route("/cluster/sandboxes/{id}/hand-over", post(hand_over_sandbox))
        .route("/cluster/sandboxes/{id}/arrive", post(arrive))
        .route("/cluster/volumes/{id}/hand-over", post(hand_over_volume))
        .route("/cluster/volumes/{id}/readers", get(readers))
        .route_layer(middleware::from_fn(require_gateway))
}

async fn require_gateway(request: Request, next: Next) -> ApiResult<Response> {
    match request.extensions().get::<Relay>() {
        Some(Relay { client: None, .. }) => Ok(next.run(request).await),
        _ => Err(ApiError::new(StatusCode::NOT_FOUND, "the API has nothing under /cluster")),
    }
}

async fn status(State(context): Shared) -> Json<Status> {
    let ((room, cpu), memory) = (context.node.capacity(), HostMemory::read());
    Json(Status {
        is_draining: context.node.is_draining(),
        guests: context.node.counts().guests as u64,
        room,
        memory_bytes: memory.total_bytes,
        available_bytes: memory.available_bytes,
        processors: processors() as u64,
        cpu_percent: context.cpu_meter.percent(),
        cpu: cpu.clone(),
        cached: context.recents.all(),
        image_metadata_key: context.config.image_metadata_key.clone(),
    })
}

async fn flush(State(context): Shared) -> ApiResult<()> {
    Ok(context.node.catalog().wait_all_stored().await?)
}

#[derive(Deserialize)]
struct SignedRequest {
    method: String,
    target: String,
}

/// The ID of the sandbox whose token signed a URL, if it is here.
async fn signer(State(context): Shared, OpenBody(request): OpenBody<SignedRequest>) -> Json<Option<String>> {
    let Some((method, uri)) = request.method.parse::<Method>().ok().zip(request.target.parse::<Uri>().ok())
    else {
        return Json(None);
    };
    Json(crate::proxy::find_signer(&context, &uri, method).await.ok().map(|found| found.record().id.clone()))
}

async fn hand_over_sandbox(Found(sandbox): Found, OpenBody(to): OpenBody<HandOver>) -> ApiResult<()> {
    Ok(sandbox.hand_over(to).await?)
}

async fn arrive(Found(sandbox): Found) -> ApiResult<()> {
    Ok(sandbox.arrive().await?)
}

async fn hand_over_volume(
    State(context): Shared,
    PathId(id): PathId,
    OpenBody(to): OpenBody<HandOver>,
) -> ApiResult<()> {
    Ok(context.node.volumes().hand_over(&id, to.node).await?)
}

/// The sandboxes here that have a volume mounted, whoever owns it.
async fn readers(State(context): Shared, PathId(id): PathId) -> Json<Vec<String>> {
    let mounts = |record: &Arc<Record>| {
        record.guest.drives.iter().any(|drive| drive.volume.as_ref().is_some_and(|volume| volume.id == id))
    };
    let records = context.node.sandboxes().into_iter().map(|sandbox| sandbox.record());
    Json(records.filter(mounts).map(|record| record.id.clone()).collect())
}
