//! Telling a new directory from the empty place that an unmounted file system leaves.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

fn is_mounted_on(dir: &Path) -> bool {
    let device = |path: &Path| fs::metadata(path).map(|file| file.dev()).ok();
    let is_listed = || mount_points("/proc/self/mounts").iter().any(|point| point == dir);
    device(dir).is_some() && (device(dir) != dir.parent().and_then(device) || is_listed())
}

/// The second column of a file like `/etc/fstab`.
fn mount_points(table: &str) -> Vec<PathBuf> {
    let text = fs::read_to_string(table).unwrap_or_default();
    let entries = text.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    entries.filter_map(|line| Some(line.split_whitespace().nth(1)?.replace("\\040", " ").into())).collect()
}

/// The directory on the way to `path` that looks as if something should be mounted on it.
pub fn missing_below(path: &Path) -> Option<PathBuf> {
    let expected =
        mount_points("/etc/fstab").into_iter().find(|point| path.starts_with(point) && !is_mounted_on(point));
    let is_bare = |parent: &&Path| {
        !path.exists()
            && !is_mounted_on(parent)
            && fs::read_dir(parent).map_or(true, |mut names| names.next().is_none())
    };
    expected.or_else(|| path.parent().filter(is_bare).map(Path::to_owned))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_or_missing_parent_is_taken_for_a_mount_point() {
        let dir = tempfile::tempdir().unwrap();
        let (mount, repository) = (dir.path().join("nfs"), dir.path().join("nfs/aenv"));
        assert_eq!(missing_below(&repository).as_ref(), Some(&mount));
        fs::create_dir(&mount).unwrap();
        assert_eq!(missing_below(&repository).as_ref(), Some(&mount));
        fs::create_dir(&repository).unwrap();
        assert_eq!((missing_below(&repository), missing_below(&mount.join("other"))), (None, None));
    }
}
