//! A snapshot's files, and how they differ from another's. A clean guest does the work, and its answers are passed on
//! with none of its headers but the length.

use std::io;

use aenv_sandbox::{Error, Serving};
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::timeout;
use utoipa::{IntoParams, ToSchema};

use super::volume_content::complaint;
use crate::Context;
use crate::body::BODY_TIMEOUT;
use crate::error::{ApiError, ApiResult};
use crate::extract::{PathId, Query, Shared};

const JSON: &str = "application/json";
const MAX_PATH_BYTES: usize = 4095;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct SnapshotPath {
    /// The ID or name of a snapshot, a checkpoint or a template.
    #[serde(rename = "snapshotID")]
    _id: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct At {
    /// From the disk's root. Links are followed, and never leave the disk.
    path: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Levels {
    /// How many levels to list; 1 by default.
    depth: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum DiffFormat {
    Json,
    Patch,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct DiffQuery {
    /// The snapshot, checkpoint or template to compare with; its parent by default.
    from: Option<String>,
    /// Only this file or directory; `/` by default. No link in it is followed.
    path: Option<String>,
    /// `patch` gives what `git apply` takes in that directory.
    #[param(inline)]
    format: Option<DiffFormat>,
}

/// A file, as a diff describes it.
#[derive(Serialize, ToSchema)]
pub struct FileState {
    /// `file`, `directory`, `symlink` or `unknown`.
    r#type: Option<String>,
    size: Option<u64>,
    mode: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
    /// Where a link points.
    target: Option<String>,
}

/// A path whose type, contents, mode or owner differs. It is described as it is now, unless it was deleted.
#[derive(Serialize, ToSchema)]
pub struct FileChange {
    path: String,
    /// `added`, `modified` or `deleted`.
    change: String,
    #[serde(flatten)]
    new: FileState,
    /// As it was, unless it was added.
    old: Option<FileState>,
}

/// Read a file of a snapshot
#[utoipa::path(get, path = "/snapshots/{snapshotID}/files", params(SnapshotPath, At),
    responses((status = 200, description = "Its bytes", content_type = "application/octet-stream")))]
pub async fn read_snapshot_file(
    State(context): Shared,
    PathId(id): PathId,
    Query(at): Query<At>,
) -> ApiResult<Response> {
    read(&context, &id, "file?", &at.path, "application/octet-stream").await
}

/// Describe a path of a snapshot
#[utoipa::path(get, path = "/snapshots/{snapshotID}/path", params(SnapshotPath, At),
    responses((status = 200, description = "What it leads to", body = Object)))]
pub async fn describe_snapshot_path(
    State(context): Shared,
    PathId(id): PathId,
    Query(at): Query<At>,
) -> ApiResult<Response> {
    read(&context, &id, "path?", &at.path, JSON).await
}

/// List a directory of a snapshot
#[utoipa::path(get, path = "/snapshots/{snapshotID}/dir", params(SnapshotPath, At, Levels),
    responses((status = 200, description = "Its entries", body = Vec<Object>)))]
pub async fn list_snapshot_directory(
    State(context): Shared,
    PathId(id): PathId,
    Query(at): Query<At>,
    Query(levels): Query<Levels>,
) -> ApiResult<Response> {
    read(&context, &id, &format!("dir?depth={}&", levels.depth.unwrap_or(1)), &at.path, JSON).await
}

/// Read a directory of a snapshot as a tar stream
#[utoipa::path(get, path = "/snapshots/{snapshotID}/archive", params(SnapshotPath, At),
    responses((status = 200, description = "Its files, directories and links", content_type = "application/x-tar")))]
pub async fn read_snapshot_archive(
    State(context): Shared,
    PathId(id): PathId,
    Query(at): Query<At>,
) -> ApiResult<Response> {
    read(&context, &id, "archive?", &at.path, "application/x-tar").await
}

/// List the files in which a snapshot differs from another
#[utoipa::path(get, path = "/snapshots/{snapshotID}/diff", params(SnapshotPath, DiffQuery),
    responses((status = 200, description = "The changes, by path", content((Vec<FileChange> = "application/json"), ("text/x-diff")))))]
pub async fn diff_snapshots(
    State(context): Shared,
    PathId(id): PathId,
    Query(query): Query<DiffQuery>,
) -> ApiResult<Response> {
    let (node, path) = (&context.node, query.path.as_deref().filter(|path| !path.is_empty()).unwrap_or("/"));
    let as_patch = query.format == Some(DiffFormat::Patch);
    let target = with_path(if as_patch { "diff?format=patch&" } else { "diff?" }, path)?;
    let new = node.snapshots().find(&id).await?;
    let old = match query.from.filter(|from| !from.is_empty()) {
        Some(from) => node.snapshots().find(&from).await?,
        None => node.snapshots().parent(&new.record.lineage).ok_or_else(|| {
            ApiError::invalid(format!("{id} has no parent; say with `from` what to compare it with"))
        })?,
    };
    let (old, new) = (node.captured_disk(&old, path).await?, node.captured_disk(&new, path).await?);
    pass_on(node.diff_disks(old, new, &target).await?, if as_patch { "text/x-diff" } else { JSON }).await
}

fn with_path(route: &str, path: &str) -> ApiResult<String> {
    if path.is_empty() || path.len() > MAX_PATH_BYTES || path.contains('\0') {
        return Err(ApiError::invalid(format!(
            "path must have from 1 to {MAX_PATH_BYTES} bytes, and no NUL"
        )));
    }
    Ok(format!("{route}path={}", form_urlencoded::byte_serialize(path.as_bytes()).collect::<String>()))
}

async fn read(
    context: &Context,
    id: &str,
    route: &str,
    path: &str,
    content_type: &'static str,
) -> ApiResult<Response> {
    let (node, target) = (&context.node, with_path(route, path)?);
    let disk = node.captured_disk(&*node.snapshots().find(id).await?, path).await?;
    pass_on(node.read_disk(disk, &target).await?, content_type).await
}

async fn pass_on(
    (answer, serving): (hyper::Response<Incoming>, Serving),
    content_type: &'static str,
) -> ApiResult<Response> {
    let (head, body) = answer.into_parts();
    if head.status != StatusCode::OK {
        let message = timeout(BODY_TIMEOUT, complaint(body)).await.unwrap_or_default();
        return Err(match head.status {
            StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND => ApiError::new(head.status, message),
            _ => Error::UnreadableDisk(message).into(),
        });
    }
    let headers = [(CONTENT_TYPE, content_type), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    let mut response = (headers, relayed(body, serving)).into_response();
    response
        .headers_mut()
        .extend(head.headers.get(CONTENT_LENGTH).map(|length| (CONTENT_LENGTH, length.clone())));
    Ok(response)
}

/// A guest or a client that stalls loses its turn, and the body then ends in an error.
fn relayed(body: Incoming, serving: Serving) -> Body {
    let (sender, receiver) = mpsc::channel(2);
    tokio::spawn(async move {
        let (_serving, mut pieces) = (serving, body.into_data_stream());
        while let Ok(Ok(piece)) = timeout(BODY_TIMEOUT, pieces.next()).await.map(Option::transpose) {
            let is_end = piece.is_none();
            if sender.send_timeout(piece, BODY_TIMEOUT).await.is_err() || is_end {
                break;
            }
        }
    });
    Body::from_stream(stream::try_unfold(receiver, |mut receiver| async move {
        let piece = receiver.recv().await.ok_or_else(|| io::Error::other("the answer broke off"))?;
        Ok::<_, io::Error>(piece.map(|piece| (piece, receiver)))
    }))
}
