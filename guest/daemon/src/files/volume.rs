//! `/drives/{position}/{file,dir,path}`: E2B's volume content API, on one of the disks after the root.
//!
//! A volume's token opens the volume and not the sandbox, so no path or link leads off the disk.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::{Method, StatusCode};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use serde::Deserialize;
use serde_json::Value;

use super::disk_path::{Found, Target, describe};
use super::{Walk, blocking, remove};
use crate::error::{AtPath, Code, Result};
use crate::http::{self, Query, Request, Response, broken_body, connect};

/// The account `user`, as which commands run by default.
const DEFAULT_OWNER: u32 = 1000;
const FILE_MODE: u32 = 0o644;
const DIRECTORY_MODE: u32 = 0o755;
/// ext4's own, and no part of what a user put there.
const HIDDEN: &str = "/lost+found";

pub async fn content(
    root: Arc<File>,
    resource: &str,
    request: &mut Request,
    query: &Query,
) -> Result<Response> {
    let target = Target::named_by(query, root)?;
    let force = query.get("force").is_some_and(|force| force.eq_ignore_ascii_case("true"));
    let asked =
        Attributes { uid: number(query, "uid")?, gid: number(query, "gid")?, mode: number(query, "mode")? };
    let (status, answer) = match (request.method(), resource) {
        (&Method::GET, "file") => return target.download(request).await,
        (&Method::PUT, "file") => (StatusCode::CREATED, put_file(target, request, asked, force).await?),
        (&Method::GET, "dir") => {
            let depth = number(query, "depth")?.unwrap_or(1).max(1);
            (StatusCode::OK, blocking(move || target.list(depth)).await?)
        }
        (&Method::POST, "dir") => {
            let make = move || target.make_directory(asked, force).and_then(|()| target.describe());
            (StatusCode::CREATED, blocking(make).await?)
        }
        (&Method::GET, "path") => (StatusCode::OK, blocking(move || target.describe()).await?),
        (&Method::PATCH, "path") => {
            let change: Attributes = connect::message(request).await?;
            let apply = move || {
                change.apply(&target.follow()?.path()).at(&target.path)?;
                target.describe()
            };
            (StatusCode::OK, blocking(apply).await?)
        }
        (&Method::DELETE, "path") => {
            blocking(move || target.remove()).await?;
            return Ok(http::no_content());
        }
        (method, _) => return Err(Code::NotFound.because(format_args!("there is no {method} {resource}"))),
    };
    Ok(http::json(status, &answer))
}

pub(super) fn number(query: &Query, name: &str) -> Result<Option<u32>> {
    let parse = |text: &str| {
        text.parse().map_err(|_| Code::InvalidArgument.because(format_args!("{name} must be a whole number")))
    };
    query.get(name).map(parse).transpose()
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Attributes {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

impl Attributes {
    fn or_default(self, mode: u32) -> Self {
        let owner = Some(DEFAULT_OWNER);
        Self { uid: self.uid.or(owner), gid: self.gid.or(owner), mode: self.mode.or(Some(mode)) }
    }

    /// The owner comes first, since changing it clears the set-user-ID bit.
    fn apply(self, path: &Path) -> io::Result<()> {
        if self.uid.or(self.gid).is_some() {
            chown(path, self.uid, self.gid)?;
        }
        self.mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode & 0o7777)))
    }
}

impl Target {
    fn list(&self, depth: u32) -> Result<Value> {
        let directory = self.require(fs::Metadata::is_dir, "a directory")?;
        let top = directory.path();
        let entry = |(real, _): (PathBuf, _)| {
            let path = self.path.join(real.strip_prefix(&top).ok()?);
            describe(&real, &path).ok().filter(|_| !path.starts_with(HIDDEN) || self.path.starts_with(HIDDEN))
        };
        Ok(Walk::below(&top, depth).listed()?.filter_map(entry).collect())
    }

    /// With `force` it makes its parents too, and may exist.
    fn make_directory(&self, asked: Attributes, force: bool) -> Result<()> {
        let mut missing = vec![self.clone()];
        if force {
            missing = std::iter::successors(Some(self.clone()), Self::parent)
                .take_while(|ancestor| ancestor.require(fs::Metadata::is_dir, "").is_err())
                .collect();
        }
        for directory in missing.iter().rev() {
            match directory.at_name(|real| fs::create_dir(real)) {
                Ok(()) => {
                    asked.or_default(DIRECTORY_MODE).apply(&directory.follow()?.path()).at(&self.path)?
                }
                // Another request has made it meanwhile.
                Err(_) if force && directory.require(fs::Metadata::is_dir, "").is_ok() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn remove(&self) -> Result<()> {
        if self.parent().is_none() {
            return Err(Code::InvalidArgument.because("a volume's root cannot be removed"));
        }
        self.at_name(|real| fs::symlink_metadata(real))?;
        self.at_name(|real| Ok(remove(real)))?
    }

    /// A file without a name, so that an upload that breaks off leaves nothing.
    fn begin_file(&self, asked: Attributes, force: bool) -> Result<File> {
        let parent = self.parent().ok_or_else(|| Code::AlreadyExists.because("path '/' is a directory"))?;
        if force {
            parent.make_directory(Attributes { mode: None, ..asked }, true)?;
        }
        if self.at_name(|real| fs::symlink_metadata(real)).is_ok_and(|old| old.is_dir() || !force) {
            return Err(io::Error::from(ErrorKind::AlreadyExists)).at(&self.path);
        }
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        rustix::fs::open(parent.follow()?.path(), flags, Mode::RUSR).map(File::from).at(&self.path)
    }

    fn finish_file(&self, file: File, asked: Attributes, force: bool) -> Result<()> {
        let draft = format!(".upload-{}", file.metadata().at(&self.path)?.ino());
        let file = Found(file.into());
        self.at_name(|real| {
            asked.or_default(FILE_MODE).apply(&file.path())?;
            let link = |name: &Path| rustix::fs::linkat(CWD, file.path(), CWD, name, AtFlags::SYMLINK_FOLLOW);
            if !force {
                return Ok(link(real)?);
            }
            let draft = real.with_file_name(draft);
            link(&draft)?;
            fs::rename(&draft, real).inspect_err(|_| drop(fs::remove_file(&draft)))
        })
    }
}

async fn put_file(target: Target, request: &mut Request, asked: Attributes, force: bool) -> Result<Value> {
    let shared = target.clone();
    let mut file = blocking(move || shared.begin_file(asked, force)).await?;
    while let Some(frame) = request.body_mut().frame().await {
        let (chunk, path) =
            (frame.map_err(broken_body)?.into_data().unwrap_or_default(), target.path.clone());
        file = blocking(move || file.write_all(&chunk).map(|()| file).at(&path)).await?;
    }
    blocking(move || target.finish_file(file, asked, force).and_then(|()| target.describe())).await
}
