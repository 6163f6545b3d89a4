//! A sandbox's disks after the root, and where they are mounted.
//!
//! A drive's data is one of the snapshot's disks like any other, so captures, forks and resumes carry
//! it without knowing of it. A drive that stands for a volume is only marked so.

use std::path::{Component, Path};

use aenv_guest_protocol::Mount;
use aenv_store::Stack;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::limits::MAX_MOUNTS;
use crate::record::GuestSetup;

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
            Error::Invalid(format!(
                "cannot mount on {path:?}: it must be an absolute path of up to {MAX_PATH_BYTES} bytes without '..', and not / or under /dev, /proc or /sys"
            ))
        })?;
        let inside = |sub_path| {
            plain(sub_path)
                .ok_or_else(|| Error::Invalid(format!("subPath {sub_path:?} must stay inside its disk")))
        };
        let sub_path = sub_path.map(inside).transpose()?.filter(|sub_path| !sub_path.is_empty());
        Ok(Drive { path, read_only, sub_path, volume: None })
    }

    pub(crate) fn mount(&self) -> Mount {
        Mount { path: self.path.clone(), read_only: self.read_only, sub_path: self.sub_path.clone() }
    }
}

impl GuestSetup {
    /// Adds drives on top of those that there are, and gives their disks in the same order.
    pub(crate) fn add_drives(&mut self, mut added: Vec<(Drive, Stack)>) -> Result<Vec<Stack>> {
        // One that is mounted inside another comes after it.
        added.sort_by(|(one, _), (other, _)| one.path.cmp(&other.path));
        if let Some(pair) = added.windows(2).find(|pair| pair[0].0.path == pair[1].0.path) {
            return Err(Error::Invalid(format!("two disks are to be mounted on {}", pair[0].0.path)));
        }
        let inherited = self.drives.len();
        if inherited + added.len() > MAX_MOUNTS {
            return Err(Error::Invalid(format!(
                "a sandbox has at most {MAX_MOUNTS} volumes and drives; this one would have {} and its snapshot's {inherited}",
                added.len()
            )));
        }
        let (drives, disks): (Vec<_>, _) = added.into_iter().unzip();
        self.drives.extend(drives);
        Ok(disks)
    }

    /// The positions and IDs of the volumes that are written to.
    pub(crate) fn written_volumes(&self) -> Vec<(usize, String)> {
        let drives = self.drives.iter().enumerate().filter(|(_, drive)| !drive.read_only);
        drives.filter_map(|(at, drive)| Some((at, drive.volume.as_ref()?.id.clone()))).collect()
    }

    /// Which of the drives is the volume with this ID.
    pub(crate) fn position_of(&self, volume: &str) -> Option<usize> {
        self.drives.iter().position(|drive| drive.volume.as_ref().is_some_and(|own| own.id == volume))
    }
}
