//! Volumes: E2B's routes, with AgentENV's fields.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use aenv_catalog::{Volume, VolumeMode};
use aenv_sandbox::Record;
use aenv_store::Stack;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::repository::{Storage, Wait};
use crate::Context;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Body, Domain, PathId, Query, Shared};

const DEFAULT_SIZE_MB: u64 = 64 << 10;
const SIZES_MB: RangeInclusive<u64> = 16..=256 << 10;

/// Describes the path parameter of the volume routes.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct VolumePath {
    /// Its ID or name.
    #[serde(rename = "volumeID")]
    _id: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct VolumeMount {
    /// The volume's name; in a request, its ID will do too.
    name: String,
    path: String,
}

impl VolumeMount {
    pub fn all_of(record: &Record) -> Vec<VolumeMount> {
        let drives = record.guest.drives.iter();
        drives
            .filter_map(|drive| {
                Some(VolumeMount { name: drive.volume.clone()?.name, path: drive.path.clone() })
            })
            .collect()
    }
}

/// The volumes to mount, as E2B lists them or as AgentENV's map from paths to names.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a list of {name, path}, or a map from paths to names")]
pub enum VolumeMounts {
    List(Vec<VolumeMount>),
    Map(BTreeMap<String, String>),
}

impl VolumeMounts {
    pub fn into_pairs(self) -> Vec<(String, String)> {
        match self {
            VolumeMounts::List(mounts) => mounts.into_iter().map(|mount| (mount.path, mount.name)).collect(),
            VolumeMounts::Map(names) => names.into_iter().collect(),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// One sandbox mounts it, and may write.
    Exclusive,
    /// Any number mount it, read-only.
    Ro,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NewVolume {
    /// Letters, digits, `-` and `_`.
    name: String,
    /// 65,536 by default. Only what is written takes space. A clone has its origin's.
    #[serde(rename = "sizeMB")]
    size_mb: Option<u64>,
    /// `exclusive` by default.
    mode: Option<Mode>,
    /// The name or ID of a volume to clone.
    from_volume: Option<String>,
    /// An OCI image whose files it starts with.
    image: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ListedVolume {
    #[serde(rename = "volumeID")]
    volume_id: String,
    name: String,
    #[serde(rename = "sizeMB")]
    size_mb: u64,
    mode: Mode,
    /// Always `ready`: a volume can be used while it is being uploaded.
    status: &'static str,
    /// `stored` only if the repository has all that has been written to it.
    storage: Storage,
    created_at: DateTime<Utc>,
    /// The running and paused sandboxes that have it mounted.
    mounted_by: Vec<String>,
}

impl ListedVolume {
    fn new(volume: &Volume) -> ListedVolume {
        let record = &volume.record;
        ListedVolume {
            volume_id: record.id.clone(),
            name: record.name.clone(),
            size_mb: record.bytes >> 20,
            mode: if record.mode == VolumeMode::Exclusive { Mode::Exclusive } else { Mode::Ro },
            status: "ready",
            storage: volume.durability().into(),
            created_at: record.created_at,
            mounted_by: volume.holders(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct VolumeDetail {
    #[serde(flatten)]
    listed: ListedVolume,
    /// For `/volumecontent`, as `Authorization: Bearer`.
    token: String,
    /// Without one, the SDKs would send the token and the files to E2B's own.
    domain: String,
}

fn detail(volume: &Volume, domain: String) -> Json<VolumeDetail> {
    Json(VolumeDetail {
        listed: ListedVolume::new(volume),
        token: volume.record.token.expose().into(),
        domain,
    })
}

/// The disk that a new volume starts with.
async fn disk_of(context: &Context, new: &NewVolume) -> ApiResult<Stack> {
    if let Some(size) = new.size_mb.filter(|size| !SIZES_MB.contains(size)) {
        let (min, max) = SIZES_MB.into_inner();
        return Err(ApiError::invalid(format!("sizeMB must be from {min} to {max}, not {size}")));
    }
    let volumes = context.node.volumes();
    match (&new.from_volume, &new.image) {
        (Some(_), Some(_)) => {
            Err(ApiError::invalid("a volume starts from fromVolume or from image, not both"))
        }
        (Some(origin), None) => {
            let origin = volumes.find(origin).await?;
            let size = origin.record.bytes >> 20;
            if new.size_mb.is_some_and(|asked| asked != size) {
                return Err(ApiError::invalid(format!("a clone has the sizeMB of its origin, {size}")));
            }
            Ok(volumes.disk_of(&origin).await?)
        }
        (None, Some(image)) => Ok(context.builder.disk(image, new.size_mb.map(|size| size << 20)).await?),
        (None, None) => Ok(volumes.empty_disk(new.size_mb.unwrap_or(DEFAULT_SIZE_MB) << 20).await?),
    }
}

/// Create a volume
///
/// It is empty, or an instant clone of another, even of one that a sandbox is writing to.
#[utoipa::path(post, path = "/volumes", request_body = NewVolume,
    responses((status = 201, description = "The volume", body = VolumeDetail)))]
pub async fn create_volume(
    State(context): Shared,
    Domain(domain): Domain,
    Body(new): Body<NewVolume>,
) -> ApiResult<(StatusCode, Json<VolumeDetail>)> {
    let (volumes, name) = (context.node.volumes(), new.name.trim());
    context.node.catalog().volumes.check_name(name)?;
    let mode = if matches!(new.mode, Some(Mode::Ro)) { VolumeMode::ReadOnly } else { VolumeMode::Exclusive };
    let volume = volumes.create(name, mode, disk_of(&context, &new).await?).await?;
    Ok((StatusCode::CREATED, detail(&volume, domain)))
}

/// List volumes
#[utoipa::path(get, path = "/volumes",
    responses((status = 200, description = "All of them, newest first", body = Vec<ListedVolume>)))]
pub async fn list_volumes(State(context): Shared) -> Json<Vec<ListedVolume>> {
    let mut volumes = context.node.catalog().volumes.all();
    volumes.sort_by_key(|volume| std::cmp::Reverse(volume.record.created_at));
    Json(volumes.iter().map(|volume| ListedVolume::new(volume)).collect())
}

/// Describe a volume
#[utoipa::path(get, path = "/volumes/{volumeID}", params(VolumePath, Wait),
    responses((status = 200, description = "The volume", body = VolumeDetail)))]
pub async fn volume(
    State(context): Shared,
    PathId(id): PathId,
    Query(wait): Query<Wait>,
    Domain(domain): Domain,
) -> ApiResult<Json<VolumeDetail>> {
    let volume = context.node.volumes().find(&id).await?;
    if wait.is_for_stored() {
        context.node.volumes().wait_stored(&volume).await?;
    }
    Ok(detail(&volume, domain))
}

/// Delete a volume
///
/// 409 while a running or paused sandbox has it mounted.
#[utoipa::path(delete, path = "/volumes/{volumeID}", params(VolumePath),
    responses((status = 204, description = "It is gone")))]
pub async fn delete_volume(State(context): Shared, PathId(id): PathId) -> ApiResult<StatusCode> {
    context.node.volumes().delete(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}
