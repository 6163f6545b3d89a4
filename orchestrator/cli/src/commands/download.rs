//! `aenv download`.
//!
//! A sandbox may be hostile, so nothing that it sends decides where bytes land outside the target: names
//! are plain relative paths, no link is ever followed, and a file takes its place by a rename once it is
//! whole. Only permission bits are kept, never set-user-ID or ownership.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde::Deserialize;
use tar::EntryType;
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;
use tokio_util::io::SyncIoBridge;

use super::transfer::{copied_name, progress};
use super::{keeping_alive, running_sandbox};
use crate::client::{Api, Guest, Reader, Refusal, Snapshot};
use crate::output;

const BUFFER_BYTES: usize = 256 << 10;

#[derive(Args)]
pub struct Download {
    /// A sandbox's ID, or the ID or name of a snapshot or a checkpoint
    #[arg(value_name = "SANDBOX")]
    source: String,
    /// What to copy; DIR/. copies a directory's contents
    remote: String,
    /// Its new path, or a directory to put it in: one that exists, or ends in a slash
    #[arg(default_value = ".")]
    local: PathBuf,
    /// Whose home a sandbox's relative paths start at [default: the template's account]
    #[arg(short, long)]
    user: Option<String>,
    /// Replace files that are in the way
    #[arg(short, long)]
    force: bool,
}

#[derive(Deserialize)]
struct SnapshotEntry {
    r#type: String,
    size: u64,
    mode: u32,
}

impl Download {
    pub async fn run(self, api: &Api) -> Result<()> {
        match running_sandbox(api, &self.source).await {
            Ok(sandbox) => {
                keeping_alive(api, &sandbox, self.out_of_guest(&api.guest(&sandbox, self.user.clone()))).await
            }
            Err(missing) if Refusal::is_not_found(&missing) => {
                let snapshot = api.snapshot(&self.source).await;
                let neither = |error| if Refusal::is_not_found(&error) { missing } else { error };
                self.out_of_snapshot(api, &snapshot.map_err(neither)?).await
            }
            Err(error) => Err(error),
        }
    }

    async fn out_of_guest(&self, guest: &Guest) -> Result<()> {
        let entry = guest.stat(&self.remote).await?;
        let is_directory = entry.is_directory();
        let stream = if is_directory {
            guest.read_archive(&self.remote).await?
        } else {
            guest.read_file(&self.remote).await?
        };
        self.copy(stream, is_directory, entry.size(), entry.mode).await
    }

    async fn out_of_snapshot(&self, api: &Api, snapshot: &Snapshot) -> Result<()> {
        ensure!(
            self.remote.starts_with('/'),
            "a path in a snapshot must be absolute, and {} is not",
            self.remote
        );
        let query = [("path", self.remote.as_str())];
        let SnapshotEntry { r#type, size, mode } = api.get(&snapshot.path("/path"), &query).await?;
        let is_directory = r#type == "directory";
        let stream =
            api.stream(&snapshot.path(if is_directory { "/archive" } else { "/files" }), &query).await?;
        self.copy(stream, is_directory, Some(size), mode).await
    }

    async fn copy(&self, stream: Reader, is_directory: bool, size: Option<u64>, mode: u32) -> Result<()> {
        let (target, writer) = (self.target()?, Writer { force: self.force });
        let bar = progress(size.filter(|_| !is_directory));
        let report = format!("to {}.", target.display());
        let stream = bar.wrap_read(SyncIoBridge::new(stream));
        if is_directory {
            spawn_blocking(move || {
                writer.unpack(BufReader::with_capacity(BUFFER_BYTES, stream), &target, mode)
            })
            .await??;
        } else {
            spawn_blocking(move || writer.place(&target, fill(&target, stream, mode, None)?)).await??;
        }
        bar.finish_and_clear();
        output::tell(format!("Downloaded {} {report}", output::bytes(bar.position())));
        Ok(())
    }

    fn target(&self) -> Result<PathBuf> {
        if self.local.as_os_str().as_encoded_bytes().ends_with(b"/") {
            fs::create_dir_all(&self.local)
                .with_context(|| format!("cannot create {}", self.local.display()))?;
        }
        Ok(match copied_name(&self.remote) {
            _ if !self.local.is_dir() => self.local.clone(),
            Some(name) => self.local.join(name),
            // The user named this directory, so it may be a link.
            None => self.local.canonicalize()?,
        })
    }
}

fn permissions(mode: u32) -> Permissions {
    Permissions::from_mode(mode & 0o777)
}

fn directory_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("."))
}

/// A temporary file beside `path`.
fn fill(path: &Path, contents: impl Read, mode: u32, modified: Option<SystemTime>) -> Result<NamedTempFile> {
    let write = || -> io::Result<_> {
        let mut file = NamedTempFile::new_in(directory_of(path))?;
        io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, contents), &mut file)?;
        file.as_file().set_permissions(permissions(mode))?;
        modified.map_or(Ok(()), |time| file.as_file().set_modified(time)).map(|()| file)
    };
    write().with_context(|| format!("cannot download {}", path.display()))
}

#[derive(Clone, Copy)]
struct Writer {
    force: bool,
}

impl Writer {
    fn place<F>(self, path: &Path, file: NamedTempFile<F>) -> Result<()> {
        let file = file.into_temp_path();
        match if self.force { file.persist(path) } else { file.persist_noclobber(path) }
            .map_err(io::Error::from)
        {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                bail!("{} exists; pass --force to replace it", path.display())
            }
            placed => placed.with_context(|| format!("cannot write {}", path.display())),
        }
    }

    /// Leaves a real directory at `path`, never a link to one, and says whether it is new.
    fn make_directory(self, path: &Path) -> Result<bool> {
        match fs::symlink_metadata(path) {
            Ok(present) if present.is_dir() => return Ok(false),
            Ok(_) if self.force => fs::remove_file(path)?,
            Ok(_) => bail!("{} exists and is not a directory; pass --force to replace it", path.display()),
            Err(_) => {}
        }
        fs::create_dir(path).map(|()| true).with_context(|| format!("cannot create {}", path.display()))
    }

    fn unpack(self, stream: impl Read, root: &Path, root_mode: u32) -> Result<()> {
        // Nothing here replaces a directory, so these stay real ones.
        let mut directories = HashSet::from([root.to_owned()]);
        // Set last, since they may forbid writing. Directories that were there keep theirs.
        let mut modes = Vec::from_iter(self.make_directory(root)?.then(|| (root.to_owned(), root_mode)));
        for entry in tar::Archive::new(stream).entries()? {
            let mut entry = entry.context("the download broke off")?;
            let name = entry.path()?.into_owned();
            let path = root.join(&name);
            let is_plain = name.components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(
                is_plain && path != root && directories.contains(directory_of(&path)),
                "the sandbox sent {name:?}, which does not lie in {}",
                root.display()
            );
            let path: PathBuf = path.components().collect();
            let (header, size) = (entry.header(), entry.size());
            let (mode, modified) =
                (header.mode()?, UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?)));
            match header.entry_type() {
                EntryType::Directory => {
                    modes.extend(self.make_directory(&path)?.then(|| (path.clone(), mode)));
                    directories.insert(path);
                }
                EntryType::Regular => {
                    let file = fill(&path, &mut entry, mode, modified)?;
                    ensure!(file.as_file().metadata()?.len() == size, "the download broke off in {name:?}");
                    self.place(&path, file)?;
                }
                EntryType::Symlink => {
                    let target = entry.link_name()?.unwrap_or_default();
                    let link = tempfile::Builder::new()
                        .make_in(directory_of(&path), |link| symlink(&target, link))?;
                    self.place(&path, link)?;
                }
                kind => bail!("the sandbox sent {name:?} as a {kind:?}, which is never downloaded"),
            }
        }
        Ok(modes
            .into_iter()
            .rev()
            .try_for_each(|(path, mode)| fs::set_permissions(path, permissions(mode)))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Names are written raw, as the tar crate's own builder would refuse to.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (kind, name, content) in entries {
            let mut header = tar::Header::new_gnu();
            let data = if kind.is_file() { content.as_bytes() } else { &[] };
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(content).unwrap();
            header.set_entry_type(*kind);
            header.set_size(data.len() as u64);
            header.set_mode(0o4750);
            header.set_cksum();
            builder.append(&header, data).unwrap();
        }
        builder.into_inner().unwrap()
    }

    #[test]
    fn nothing_outside_the_target_changes() {
        use EntryType::{Directory, Link, Regular, Symlink};
        let scratch = tempfile::tempdir().unwrap();
        let outside = scratch.path().join("outside");
        let absolute = outside.join("file").to_str().unwrap().to_owned();
        fs::create_dir(&outside).unwrap();
        fs::write(&absolute, "untouched").unwrap();
        let state = || {
            let metadata = [outside.metadata().unwrap(), fs::metadata(&absolute).unwrap()];
            let metadata = metadata.map(|entry| (entry.permissions(), entry.modified().unwrap()));
            (metadata, fs::read(&absolute).unwrap())
        };
        let before = state();
        let archives: [&[_]; 8] = [
            &[(Regular, "../outside/file", "changed")],
            &[(Regular, &absolute, "changed")],
            &[(Symlink, "link", "../outside"), (Regular, "link/file", "changed")],
            &[(Symlink, "link", "../outside/file"), (Regular, "link", "changed")],
            &[(Symlink, "link", "../outside"), (Directory, "link/", ""), (Regular, "link/file", "changed")],
            &[(Symlink, "link", "../outside"), (Directory, "link/.", "")],
            &[(Directory, "link", ""), (Symlink, "link", "../outside"), (Regular, "link/file", "changed")],
            &[(Link, "link", "../outside/file")],
        ];
        for (number, entries) in archives.into_iter().enumerate() {
            for force in [false, true] {
                let root = scratch.path().join(format!("target-{number}-{force}"));
                let outcome = Writer { force }.unpack(archive(entries).as_slice(), &root, 0o755);
                assert!(force || outcome.is_err(), "{entries:?}");
                assert_eq!(state(), before, "{entries:?}");
            }
        }
    }

    #[test]
    fn set_user_id_is_dropped_and_a_cut_file_replaces_nothing() {
        let root = tempfile::tempdir().unwrap();
        let unpack = |bytes: &[u8]| Writer { force: true }.unpack(bytes, root.path(), 0o755);
        unpack(&archive(&[(EntryType::Regular, "tool", "whole")])).unwrap();
        assert!(unpack(&archive(&[(EntryType::Regular, "tool", "replacement")])[..515]).is_err());
        let tool = root.path().join("tool");
        assert_eq!(fs::read(&tool).unwrap(), b"whole");
        assert_eq!(tool.metadata().unwrap().permissions().mode() & 0o7777, 0o750);
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
    }
}
