//! Files that only their owner can read, their versions, and settings that may name one.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::lock;

/// Makes a directory, with those above it, unless it is there.
pub fn create_private_dir(path: impl AsRef<Path>) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Replaces a file atomically, by way of `draft`. With `sync`, a power cut leaves one of the two whole.
pub fn replace_file(draft: &Path, path: &Path, bytes: &[u8], sync: bool) -> io::Result<()> {
    let replace = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(draft)?;
        file.write_all(bytes)?;
        if sync {
            file.sync_all()?;
        }
        fs::rename(draft, path)
    };
    replace().inspect_err(|_| drop(fs::remove_file(draft)))
}

/// The same, and waits until the new file would survive a power cut.
pub fn write_durably(draft: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_file(draft, path, bytes, true)?;
    sync_path(&path.with_file_name("."))
}

/// Waits until a file or a directory would survive a power cut. Once that has failed for one, it always does:
/// Linux reports a failed write once, and then takes the lost pages for clean.
pub fn sync_path(path: &Path) -> io::Result<()> {
    sync_with(File::open(path)?, File::sync_all)
}

fn sync_with(file: File, sync: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    /// A device and an inode number, the file, and the error. The file stays open, so that no other gets its inode.
    type Failure = ((u64, u64), File, String);
    static FAILED: Mutex<Vec<Failure>> = Mutex::new(Vec::new());
    let inode = file.metadata().map(|file| (file.dev(), file.ino()))?;
    let (outcome, mut failed) = (sync(&file), lock(&FAILED));
    if let Some((.., cause)) = failed.iter().find(|(other, ..)| *other == inode) {
        return Err(io::Error::other(format!("an earlier sync of it failed: {cause}")));
    }
    outcome.inspect_err(|error| failed.push((inode, file, error.to_string())))
}

/// Syncs one directory. Callers who wait at the same time share one sync.
pub struct DirSync {
    path: PathBuf,
    requested: AtomicU64,
    /// The last request that a finished sync has covered.
    done: Mutex<u64>,
}

impl DirSync {
    /// For the directory at `path`.
    pub fn new(path: PathBuf) -> Self {
        Self { path, requested: AtomicU64::new(0), done: Mutex::new(0) }
    }

    /// The directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Waits until every change of its names so far would survive a power cut.
    pub fn sync(&self) -> io::Result<()> {
        let request = self.requested.fetch_add(1, Ordering::SeqCst) + 1;
        let mut done = lock(&self.done);
        if *done < request {
            let covered = self.requested.load(Ordering::SeqCst);
            sync_path(&self.path)?;
            *done = covered;
        }
        Ok(())
    }
}

/// Refuses another version than the `known` one. The error goes after the name of what has it.
pub fn check_version(version: u32, known: u32) -> Result<(), String> {
    if version != known {
        return Err(format!("has format version {version}, and this release reads version {known}"));
    }
    Ok(())
}

/// Reads a JSON object whose field `version` is checked first. The error is like [`check_version`]'s.
pub fn parse_versioned<T: DeserializeOwned>(json: &[u8], known: u32) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let corrupt = |error: serde_json::Error| format!("is corrupt: {error}");
    check_version(serde_json::from_slice::<Versioned>(json).map_err(corrupt)?.version, known)?;
    serde_json::from_slice(json).map_err(corrupt)
}

/// The text of the file that a setting names, or else the setting itself, without stray white space.
///
/// What looks like a path must be one, or a mistyped path would become a secret. But one random secret in
/// 64 begins with a slash, so base64 with capitals in it does not look like one, unless it begins with a
/// directory that exists.
pub fn file_or_text(setting: &str) -> io::Result<String> {
    let setting = setting.trim();
    let is_base64 = setting.chars().all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c))
        && setting.contains(|c: char| c.is_ascii_uppercase())
        && !PathBuf::from_iter(Path::new(setting).components().take(2)).is_dir();
    let is_path = Path::new(setting).is_file() || setting.starts_with(['/', '.']) && !is_base64;
    let text = if is_path { fs::read_to_string(setting)? } else { setting.to_owned() };
    Ok(text.trim_start_matches('\u{feff}').trim().lines().map(str::trim).collect::<Vec<_>>().join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_sync_is_never_forgotten_and_spares_other_files() {
        let [failing, other] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        assert!(sync_with(failing.reopen().unwrap(), |_| Err(io::Error::other("bad sector"))).is_err());
        for _ in 0..2 {
            assert!(sync_path(failing.path()).unwrap_err().to_string().contains("bad sector"));
        }
        sync_path(other.path()).unwrap();
    }

    #[test]
    fn a_secret_may_begin_with_a_slash_and_a_mistyped_path_is_no_secret() {
        let secret = "/q8Zk1+vT0bXw3/9mHc2LrYp5uJd7NfAeS4gKo6iVxE=";
        assert_eq!(file_or_text(secret).unwrap(), secret);
        for path in ["/nowhere/aenv/clustersecretforproduction", "./No-Such-Secret", "/etc/NoSuchSecret"] {
            assert_eq!(file_or_text(path).unwrap_err().kind(), io::ErrorKind::NotFound);
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "\u{feff} one \r\ntwo\r\n").unwrap();
        assert_eq!(file_or_text(file.path().to_str().unwrap()).unwrap(), "one\ntwo");
    }
}
