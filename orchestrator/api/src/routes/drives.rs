//! The further disks that a create names: images, and the root disks of snapshots.

use aenv_guest_protocol::Untrusted;
use aenv_store::Stack;
use aenv_types::{Drive, MAX_MOUNTS};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::wire::mebibytes;
use crate::Context;
use crate::error::{ApiError, ApiResult};

/// One of the two.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct DriveSource {
    /// An OCI image.
    image: Option<String>,
    /// The ID or name of a snapshot, a checkpoint or a template.
    #[serde(rename = "snapshotID")]
    snapshot_id: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AttachedDrive {
    #[serde(rename = "driveID")]
    drive_id: String,
    source: DriveSource,
    /// True by default. Writes are the sandbox's own.
    read_only: Option<bool>,
    /// `/mnt/{driveID}` by default.
    mount_path: Option<String>,
    /// Only this directory of the disk is mounted.
    sub_path: Option<String>,
    /// For an image.
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: Option<u32>,
    /// For a snapshot: true lets its symbolic links work, though they can lead to the new sandbox's own files.
    follow_links: Option<bool>,
}

/// What a drive's disk is to be.
pub(super) enum Source {
    Image { name: String, disk_bytes: Option<u64> },
    Snapshot(String),
}

impl Source {
    /// The disk. That of an image comes from the cache of images that creates named, if `is_cached`.
    pub async fn disk(&self, context: &Context, drive: &Drive, is_cached: bool) -> ApiResult<Stack> {
        Ok(match self {
            Source::Image { name, disk_bytes } if is_cached => {
                context.builder.image_drive(name, *disk_bytes).await?
            }
            Source::Image { name, disk_bytes } => context.builder.disk(name, *disk_bytes).await?,
            Source::Snapshot(reference) => {
                let entry = context.node.snapshots().find(reference).await?;
                context.node.captured_disk(&entry, drive.sub_path.as_deref().unwrap_or_default()).await?
            }
        })
    }
}

impl AttachedDrive {
    /// Refuses what is wrong with them before any image is pulled.
    pub(super) fn check_all(drives: Vec<AttachedDrive>) -> ApiResult<Vec<(Drive, Source)>> {
        if drives.len() > MAX_MOUNTS {
            return Err(ApiError::invalid(format!("a sandbox has at most {MAX_MOUNTS} drives")));
        }
        drives.into_iter().map(AttachedDrive::check).collect()
    }

    fn check(self) -> ApiResult<(Drive, Source)> {
        let path = self.mount_path.unwrap_or(format!("/mnt/{}", self.drive_id));
        let drive = Drive::new(&path, self.read_only != Some(false), self.sub_path.as_deref())?;
        match (self.source.image, self.source.snapshot_id) {
            (Some(name), None) if self.follow_links != Some(false) => {
                Ok((drive, Source::Image { name, disk_bytes: mebibytes(self.disk_size_mb) }))
            }
            (None, Some(reference)) if self.disk_size_mb.is_none() => {
                let untrusted = Some(Untrusted { follows_links: self.follow_links == Some(true) });
                Ok((Drive { untrusted, ..drive }, Source::Snapshot(reference)))
            }
            _ => Err(ApiError::invalid(format!(
                "the drive {:?} needs one source: an image, which takes diskSizeMB, or a snapshotID, which takes followLinks",
                self.drive_id
            ))),
        }
    }
}
