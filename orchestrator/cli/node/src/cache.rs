//! Images that are slow to make, kept for all of a user's nodes.
//!
//! An entry is a directory named by a digest of all that went into it. It appears by a rename, so it
//! is whole or absent, and never changes afterwards. A lock makes concurrent runs build it once.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::data_dir::user_directory;
use crate::error::{Context, Result};

pub(crate) struct Cache {
    root: PathBuf,
}

impl Cache {
    pub fn open() -> Result<Self> {
        match std::env::var_os("AENV_CACHE_DIR") {
            Some(root) => Self::at(Path::new(&root)),
            None => Self::at(&user_directory("XDG_CACHE_HOME", ".cache")?),
        }
    }

    fn at(root: &Path) -> Result<Self> {
        let root = fs::create_dir_all(root)
            .and_then(|()| root.canonicalize())
            .context(format_args!("create the cache in {}", root.display()))?;
        Ok(Self { root })
    }

    /// The entry for `inputs`; if there is none yet, `make` fills an empty directory.
    pub fn entry(
        &self,
        name: &str,
        inputs: &[&[u8]],
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let entry = self.root.join(format!("{name}-{}", digest(inputs)));
        if entry.exists() {
            return Ok(entry);
        }
        let lock = File::create(self.root.join(format!("{name}.lock"))).context("create the cache's lock")?;
        lock.lock().context("lock the cache")?;
        if entry.exists() {
            return Ok(entry);
        }
        let staging = self.root.join(format!("{name}.partial"));
        if staging.exists() {
            fs::remove_dir_all(&staging).context(format_args!("remove {}", staging.display()))?;
        }
        fs::create_dir(&staging).context(format_args!("create {}", staging.display()))?;
        make(&staging)?;
        sync_files(&staging).and_then(|()| fs::rename(&staging, &entry)).context("add to the cache")?;
        Ok(entry)
    }
}

fn digest(inputs: &[&[u8]]) -> String {
    let mut hasher = Sha256::new();
    for input in inputs {
        hasher.update(input.len().to_le_bytes());
        hasher.update(input);
    }
    format!("{:.16x}", hasher.finalize())
}

fn sync_files(directory: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            File::open(entry.path())?.sync_all()?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;
    use crate::Error;

    #[test]
    fn concurrent_runs_make_an_entry_once() {
        let root = tempfile::tempdir().unwrap();
        let made = AtomicU32::new(0);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let entry = Cache::at(root.path()).unwrap().entry("disk", &[b"recipe"], |staging| {
                        made.fetch_add(1, Ordering::Relaxed);
                        fs::write(staging.join("file"), "whole").context("write")
                    });
                    assert_eq!(fs::read(entry.unwrap().join("file")).unwrap(), b"whole");
                });
            }
        });
        assert_eq!(made.into_inner(), 1);
    }

    #[test]
    fn a_failed_attempt_leaves_nothing_for_the_next() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::at(root.path()).unwrap();
        let failed = cache.entry("disk", &[], |staging| {
            fs::write(staging.join("half"), "").unwrap();
            Err(Error::NoHome("test"))
        });
        assert!(failed.is_err());
        assert!(!cache.entry("disk", &[], |_| Ok(())).unwrap().join("half").exists());
    }

    #[test]
    fn inputs_are_told_apart_wherever_they_split() {
        assert_ne!(digest(&[b"ab", b"c"]), digest(&[b"a", b"bc"]));
    }
}
