//! Paths on one of the disks after the root.
//!
//! Every path and link is resolved as if the disk were the root. What was found is then used through its descriptor.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use serde_json::{Value, json};

use super::entry::{LAST_TIME, name_of};
use super::{blocking, download};
use crate::error::{AtPath, Code, Result};
use crate::http::{Query, Request, Response};

fn normalized(path: &str) -> PathBuf {
    let mut normal = PathBuf::from("/");
    for part in Path::new(path).components() {
        match part {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => drop(normal.pop()),
            _ => {}
        }
    }
    normal
}

/// A file that has been found. Its path leads to it for as long as this lasts.
pub struct Found(pub OwnedFd);

impl Found {
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// A path on a disk. Its methods block, but for the asynchronous one.
#[derive(Clone)]
pub struct Target {
    pub root: Arc<File>,
    pub path: PathBuf,
}

impl Target {
    /// What a request's `path` names.
    pub fn named_by(query: &Query, root: Arc<File>) -> Result<Self> {
        let path = query.get("path").filter(|path| !path.is_empty());
        let path = path.ok_or_else(|| Code::InvalidArgument.because("the request names no path"))?;
        Ok(Self { root, path: normalized(path) })
    }

    pub fn parent(&self) -> Option<Self> {
        Some(Self { root: self.root.clone(), path: self.path.parent()?.into() })
    }

    pub fn follow(&self) -> Result<Found> {
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        loop {
            match rustix::fs::openat2(&self.root, &self.path, flags, Mode::empty(), within) {
                // Something was renamed meanwhile.
                Err(rustix::io::Errno::AGAIN) => {}
                opened => return opened.map(Found).at(&self.path),
            }
        }
    }

    pub fn require(&self, is_fit: fn(&fs::Metadata) -> bool, what: &str) -> Result<Found> {
        let found = self.follow()?;
        if is_fit(&fs::metadata(found.path()).at(&self.path)?) {
            return Ok(found);
        }
        Err(Code::InvalidArgument.because(format_args!("path '{}' is not {what}", self.path.display())))
    }

    /// Does something with the name itself, which may be missing or a link, in its directory.
    pub fn at_name<T>(&self, act: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
        let directory = self.parent().as_ref().unwrap_or(self).follow()?;
        act(&directory.path().join(self.path.file_name().unwrap_or(".".as_ref()))).at(&self.path)
    }

    pub fn describe(&self) -> Result<Value> {
        self.at_name(|real| describe(real, &self.path))
    }

    /// The same for what it leads to, if it is a link.
    pub fn describe_followed(&self) -> Result<Value> {
        let found = self.follow()?;
        Ok(described(&fs::metadata(found.path()).at(&self.path)?, &self.path))
    }

    pub async fn download(self, request: &Request) -> Result<Response> {
        let file = blocking(move || self.require(fs::Metadata::is_file, "a file")).await?;
        download(request, file.path()).await
    }
}

pub fn describe(real: &Path, path: &Path) -> io::Result<Value> {
    let file = fs::symlink_metadata(real)?;
    let mut entry = described(&file, path);
    if file.is_symlink() {
        entry["target"] = fs::read_link(real)?.to_string_lossy().into();
    }
    Ok(entry)
}

fn described(file: &fs::Metadata, path: &Path) -> Value {
    let time = |seconds: i64, nanoseconds: i64| {
        let since = Duration::new(seconds.max(0) as u64, nanoseconds as u32).min(LAST_TIME);
        humantime::format_rfc3339_micros(UNIX_EPOCH + since).to_string()
    };
    let kinds = [(file.is_file(), "file"), (file.is_dir(), "directory"), (file.is_symlink(), "symlink")];
    json!({
        "name": name_of(path),
        "type": kinds.iter().find(|(is_it, _)| *is_it).map_or("unknown", |(_, kind)| kind),
        "path": path.to_string_lossy(),
        "size": file.len(),
        "mode": file.mode() & 0o7777,
        "uid": file.uid(),
        "gid": file.gid(),
        "atime": time(file.atime(), file.atime_nsec()),
        "mtime": time(file.mtime(), file.mtime_nsec()),
        "ctime": time(file.ctime(), file.ctime_nsec()),
    })
}
