//! `/snapshot/{file,path,dir,archive,diff}`: reading another sandbox's disk, which is the first after the root.
//!
//! The disk may be hostile, and does not change. No link leads off it, and what cannot be read is an error, never a gap.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use aenv_diff::{Candidates, Change, Entry, Kind, Tree};
use aenv_guest_protocol::DiffRequest;
use hyper::StatusCode;
use rustix::fs::Advice;
use serde::Serialize;
use serde_json::Value;
use walkdir::WalkDir;

use super::disk_path::{Target, describe};
use super::volume::number;
use super::{archive, blocking, listed};
use crate::error::{Code, Error, Result};
use crate::http::{self, Query, Request, Response, connect};
use crate::system::device_at;

pub async fn serve(
    root: Arc<File>,
    older: Option<Arc<File>>,
    resource: &str,
    request: &mut Request,
    query: &Query,
) -> Result<Response> {
    let target = Target::named_by(query, root)?;
    let answer = match (resource, older) {
        ("file", _) => return target.download(request).await,
        ("archive", _) => return pack(target).await,
        ("diff", Some(older)) => {
            let as_patch = query.get("format") == Some("patch");
            return diff(older, target, connect::message(request).await?, as_patch).await;
        }
        ("path", _) => blocking(move || target.describe_followed()).await?,
        ("dir", _) => {
            let depth = number(query, "depth")?.unwrap_or(1).max(1);
            blocking(move || list(&target, depth)).await?
        }
        _ => return Err(Code::NotFound.because(format_args!("a snapshot has no {resource}"))),
    };
    Ok(http::json(StatusCode::OK, &answer))
}

fn walk(top: &Path) -> WalkDir {
    WalkDir::new(top).min_depth(1).sort_by_file_name()
}

fn list(target: &Target, depth: u32) -> Result<Value> {
    let directory = target.require(fs::Metadata::is_dir, "a directory")?;
    let top = directory.path();
    let on_disk = |real: &Path| target.path.join(real.strip_prefix(&top).unwrap_or(Path::new("")));
    let unreadable = |path, source| Error::from(aenv_diff::Error::Unreadable { path, source });
    let entries = listed(walk(&top).max_depth(depth as usize).into_iter())?.into_iter();
    let described = entries.map(|entry| match entry {
        Ok(entry) => {
            let path = on_disk(entry.path());
            describe(entry.path(), &path).map_err(|error| unreadable(path, error))
        }
        Err(error) => {
            let path = on_disk(error.path().unwrap_or(&top));
            Err(unreadable(path, error.into_io_error().unwrap_or_else(|| io::ErrorKind::InvalidData.into())))
        }
    });
    described.collect()
}

async fn pack(target: Target) -> Result<Response> {
    let directory = blocking(move || target.require(fs::Metadata::is_dir, "a directory")).await?;
    Ok(archive::send(move |archive| {
        let top = directory.path();
        for entry in walk(&top) {
            let entry = entry?;
            let name = entry.path().strip_prefix(&top).map_err(io::Error::other)?;
            // A directory's word on what it holds is not believed.
            archive::append(archive, entry.path(), name, entry.metadata()?.file_type())?;
        }
        Ok(())
    }))
}

async fn diff(old: Arc<File>, new: Target, request: DiffRequest, as_patch: bool) -> Result<Response> {
    let (older, target) = (old.clone(), new.clone());
    let changes = blocking(move || {
        let candidates = request.changed.and_then(|changed| {
            candidates(&changed)
                .inspect_err(|error| eprintln!("aenv-guest: every file is read: {error}"))
                .ok()
        });
        Ok(aenv_diff::compare(Tree(&older), Tree(&target.root), &target.path, candidates)?)
    })
    .await?;
    if !as_patch {
        return Ok(http::json(StatusCode::OK, &Vec::from_iter(changes.iter().map(Listed::of))));
    }
    aenv_diff::check_patch(&new.path, &changes)?;
    let write =
        move |out: &mut _| aenv_diff::write_patch(Tree(&old), Tree(&new.root), &new.path, &changes, out);
    Ok(archive::send_written("text/x-diff", write))
}

fn candidates(changed: &[Range<u64>]) -> anyhow::Result<Candidates> {
    let open = |position| {
        let device = File::open(device_at(position)?)?;
        rustix::fs::fadvise(&device, 0, None, Advice::Random)?;
        anyhow::Ok(device)
    };
    Ok(aenv_diff::candidates(&open(1)?, &open(0)?, changed)?)
}

impl From<aenv_diff::Error> for Error {
    fn from(error: aenv_diff::Error) -> Self {
        match error {
            aenv_diff::Error::Missing(_) => Code::NotFound.because(error),
            aenv_diff::Error::Unreadable { .. } => Code::DataLoss.because(error),
            _ => Code::InvalidArgument.because(error),
        }
    }
}

/// A change, as the API lists it.
#[derive(Serialize)]
struct Listed {
    path: String,
    change: &'static str,
    #[serde(flatten)]
    new: Option<Side>,
    #[serde(skip_serializing_if = "Option::is_none")]
    old: Option<Side>,
}

#[derive(Serialize)]
struct Side {
    r#type: &'static str,
    size: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

impl Listed {
    fn of(Change { path, old, new }: &Change) -> Listed {
        let side = |&Entry { ref kind, size, mode, owner: (uid, gid) }: &Entry| {
            let (r#type, target) = match kind {
                Kind::File => ("file", None),
                Kind::Directory => ("directory", None),
                Kind::Link(target) => ("symlink", Some(target.to_string_lossy().into())),
                Kind::Other(..) => ("unknown", None),
            };
            Side { r#type, size, mode, uid, gid, target }
        };
        let change = match (old, new) {
            (None, _) => "added",
            (_, None) => "deleted",
            _ => "modified",
        };
        Listed {
            path: path.to_string_lossy().into(),
            change,
            new: new.as_ref().map(side),
            old: old.as_ref().map(side),
        }
    }
}
