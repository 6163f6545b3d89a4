//! A sandbox's disks after the root, and where they are mounted.
//!
//! A drive's data is one of the snapshot's disks like any other, so captures, forks and resumes carry
//! it without knowing of it. A drive that stands for a volume is only marked so.

use std::path::{Component, Path};

use aenv_guest_protocol::{Mount, Untrusted};
use serde::{Deserialize, Serialize};

use crate::{Invalid, Result};

/// The guest daemon needs these as they are.
const RESERVED: [&str; 3] = ["/dev", "/proc", "/sys"];
const MAX_PATH_BYTES: usize = 1024;

/// Names a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeRef {
    /// Its ID.
    pub id: String,
    /// Its name.
    pub name: String,
}

/// One disk after the root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drive {
    /// Where it is mounted.
    pub path: String,
    /// Whether it is mounted read-only.
    pub read_only: bool,
    /// The disk's directory that appears at `path`, in place of its root.
    pub sub_path: Option<String>,
    /// The volume that it is. Without one it is the sandbox's own, and ends with that.
    pub volume: Option<VolumeRef>,
    /// Set if it is a snapshot's disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub untrusted: Option<Untrusted>,
}

/// The names in `path` joined by single slashes, unless it goes upwards or cannot be a path.
fn plain(path: &str) -> Option<String> {
    let names: Vec<_> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    let goes_up = Path::new(path).components().any(|part| part == Component::ParentDir);
    (!goes_up && !path.contains('\0') && path.len() <= MAX_PATH_BYTES).then(|| names.join("/"))
}

impl Drive {
    /// A drive that is no volume, if its paths are fit for one.
    pub fn new(path: &str, read_only: bool, sub_path: Option<&str>) -> Result<Drive> {
        let is_free =
            |path: &String| path != "/" && !RESERVED.iter().any(|own| Path::new(path).starts_with(own));
        let mount_point = plain(path).filter(|_| path.starts_with('/')).map(|names| format!("/{names}"));
        let path = mount_point.filter(is_free).ok_or_else(|| {
            Invalid(format!(
                "cannot mount on {path:?}: it must be an absolute path of up to {MAX_PATH_BYTES} bytes without '..', and not / or under /dev, /proc or /sys"
            ))
        })?;
        let inside = |sub_path| {
            plain(sub_path).ok_or_else(|| Invalid(format!("subPath {sub_path:?} must stay inside its disk")))
        };
        let sub_path = sub_path.map(inside).transpose()?.filter(|sub_path| !sub_path.is_empty());
        Ok(Drive { path, read_only, sub_path, volume: None, untrusted: None })
    }

    /// What the guest daemon is told of it.
    pub fn mount(&self) -> Mount {
        let Drive { path, read_only, sub_path, untrusted, .. } = self.clone();
        Mount { path, read_only, sub_path, untrusted }
    }
}
