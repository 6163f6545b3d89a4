//! The back end for a POSIX directory, local or shared.
//!
//! An object is written in `drafts/`, synced, and renamed. A conditional write compares and renames under
//! a lock on the file `lock`, which the file system must honour between nodes, as NFS 4 does.
//!
//! A file system that is unmounted leaves an empty place. That is never taken for a repository that has lost
//! its objects, nor written to.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aenv_common::{create_private_dir, random_hex, sha256, sync_path};

use crate::{Backend, IDENTITY, Listed, Object, found};

/// A directory of objects, which only its owner can read. It is created at the first write.
pub struct Directory {
    root: PathBuf,
    /// Whether it has been seen to hold a repository.
    was_there: AtomicBool,
}

/// A file that is removed unless it has been renamed.
struct Draft(PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Creates the directory that `path` is in, durably, and gives it.
fn ensure_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().ok_or(ErrorKind::InvalidInput)?;
    if !parent.exists() {
        let above = ensure_parent(parent)?;
        create_private_dir(parent)?;
        sync_path(above)?;
    }
    Ok(parent)
}

fn create(path: &Path) -> io::Result<File> {
    ensure_parent(path)?;
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}

impl Directory {
    /// The directory at `root`, which need not exist yet.
    pub fn new(root: PathBuf) -> Self {
        Self { root, was_there: AtomicBool::new(false) }
    }

    fn path(&self, key: &str) -> io::Result<PathBuf> {
        let is_there = self.root.join(IDENTITY).try_exists()?;
        if self.was_there.fetch_or(is_there, Ordering::Relaxed) && !is_there {
            return Err(io::Error::other("the repository is gone from there; is its file system mounted?"));
        }
        Ok(self.root.join(key))
    }

    fn draft(&self, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<Draft> {
        let draft = Draft(self.path("drafts")?.join(random_hex::<8>()));
        let mut file = create(&draft.0)?;
        fill(&mut file)?;
        file.sync_all()?;
        aenv_common::failpoint::reach("directory.drafted");
        Ok(draft)
    }

    fn commit(&self, draft: Draft, key: &str) -> io::Result<()> {
        let path = self.path(key)?;
        let parent = ensure_parent(&path)?;
        fs::rename(&draft.0, &path)?;
        sync_path(parent)
    }

    /// The lock, if under it the object has this tag.
    fn lock_if(&self, key: &str, tag: Option<&str>) -> io::Result<Option<File>> {
        let lock = create(&self.path("lock")?)?;
        lock.lock()?;
        let current = found(self.get(key))?.map(|object| object.tag);
        Ok((current.as_deref() == tag).then_some(lock))
    }
}

impl Backend for Directory {
    fn get(&self, key: &str) -> io::Result<Object> {
        fs::read(self.path(key)?).map(|bytes| Object { tag: sha256(&bytes), bytes })
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> io::Result<Vec<u8>> {
        let file = File::open(self.path(key)?)?;
        if file.metadata()?.len() < range.end {
            return Err(io::Error::new(ErrorKind::InvalidData, "it is truncated"));
        }
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
    }

    fn size(&self, key: &str) -> io::Result<u64> {
        // Opening, unlike `stat`, goes past NFS's cache of attributes.
        Ok(File::open(self.path(key)?)?.metadata()?.len())
    }

    fn put(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.commit(self.draft(|file| file.write_all(bytes))?, key)
    }

    fn put_if(&self, key: &str, bytes: &[u8], tag: Option<&str>) -> io::Result<bool> {
        let draft = self.draft(|file| file.write_all(bytes))?;
        let Some(_lock) = self.lock_if(key, tag)? else { return Ok(false) };
        self.commit(draft, key).map(|()| true)
    }

    fn put_file(&self, key: &str, mut file: &File) -> io::Result<()> {
        file.rewind()?;
        self.commit(self.draft(|draft| io::copy(&mut file, draft).map(drop))?, key)
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        let path = self.path(key)?;
        found(fs::remove_file(&path).and_then(|()| path.parent().map_or(Ok(()), sync_path))).map(drop)
    }

    fn delete_if(&self, key: &str, tag: &str) -> io::Result<()> {
        self.lock_if(key, Some(tag))?.map_or(Ok(()), |_lock| self.delete(key))
    }

    fn list(&self, folder: &str) -> io::Result<Vec<Listed>> {
        let mut listed = Vec::new();
        for entry in found(fs::read_dir(self.path(folder)?))?.into_iter().flatten() {
            let entry = entry?;
            let key = format!("{folder}{}", entry.file_name().to_string_lossy());
            match found(entry.metadata())? {
                // NFS keeps a deleted file under such a name while someone has it open.
                _ if entry.file_name().as_encoded_bytes().starts_with(b".") => {}
                Some(file) if file.is_dir() => listed.extend(self.list(&format!("{key}/"))?),
                Some(file) => listed.push(Listed { key, bytes: file.len() }),
                None => {}
            }
        }
        Ok(listed)
    }

    fn clear_unfinished(&self, age: Duration) -> io::Result<()> {
        for Listed { key, .. } in self.list("drafts/")? {
            let modified = found(fs::metadata(self.path(&key)?).and_then(|file| file.modified()))?;
            if modified.is_some_and(|time| time.elapsed().unwrap_or_default() >= age) {
                self.delete(&key)?;
            }
        }
        Ok(())
    }
}
