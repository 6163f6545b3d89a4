//! envd's Filesystem service and its `/files` routes.
//!
//! Everything here runs as root. The caller's account decides only where relative paths start and who
//! owns what is created.

mod archive;
pub mod build;
mod disk_path;
mod download;
mod entry;
mod form;
mod inotify;
pub mod snapshot;
mod upload;
mod volume;
mod watch;

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::json;

pub use self::archive::{pack, unpack};
pub use self::download::download;
use self::entry::Entry;
pub use self::upload::upload;
pub use self::volume::content;
pub use self::watch::Watchers;
use crate::Daemon;
use crate::accounts::{Account, Accounts};
use crate::error::{AtPath, Code, Result};
use crate::http::connect::{self, Timing};
use crate::http::{Request, Response};
use crate::identity::Caller;

/// A listing is held whole, in memory that the sandbox's commands need.
const MAX_LISTED: usize = 200_000;

/// The fields of all the service's requests.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Arguments {
    path: String,
    source: String,
    destination: String,
    depth: u32,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    #[serde(alias = "allow_network_mounts")]
    allow_network_mounts: bool,
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

pub async fn call(daemon: &Daemon, method: &str, request: &mut Request, caller: Caller) -> Result<Response> {
    let arguments: Arguments = connect::message(request).await?;
    let (path, account) = (caller.resolve(&arguments.path), caller.account.clone());
    let described = |path: &Path| Ok(json!({ "entry": Entry::of(path, &Accounts::load())? }));
    let reply = match method {
        "Stat" => blocking(move || described(&path)).await?,
        "MakeDir" => {
            blocking(move || make_directory(&path, &account).and_then(|()| described(&path))).await?
        }
        "Move" => {
            let (from, to) = (caller.resolve(&arguments.source), caller.resolve(&arguments.destination));
            blocking(move || rename(&from, &to, &account).and_then(|()| described(&to))).await?
        }
        "Remove" => blocking(move || remove(&path)).await.map(|()| json!({}))?,
        "ListDir" => {
            #[derive(serde::Serialize)]
            struct Listing {
                entries: Vec<Entry>,
            }
            let entries = blocking(move || list(&path, arguments.depth.max(1))).await?;
            return Ok(connect::reply(&Listing { entries }));
        }
        "WatchDir" => return watch::stream(path, &arguments, Timing::of(request)?).await,
        "CreateWatcher" => json!({ "watcherId": daemon.watchers.create(path, &arguments).await? }),
        "GetWatcherEvents" => json!({ "events": daemon.watchers.events(&arguments.watcher_id)? }),
        "RemoveWatcher" => daemon.watchers.remove(&arguments.watcher_id).map(|()| json!({}))?,
        _ => return Err(Code::Unimplemented.because(format_args!("Filesystem has no method {method}"))),
    };
    Ok(connect::reply(&reply))
}

/// Runs `work` off the thread that serves connections.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Code::Internal.because(error))?
}

fn not_a_directory(path: &Path) -> crate::error::Error {
    Code::InvalidArgument.because(format_args!("path '{}' is not a directory", path.display()))
}

fn require_directory(path: &Path) -> Result<()> {
    if fs::metadata(path).at(path)?.is_dir() { Ok(()) } else { Err(not_a_directory(path)) }
}

/// Makes `path` and its missing parents, owned by `account`.
fn ensure_directory(path: &Path, account: &Account) -> Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|ancestor| !ancestor.is_dir()).collect();
    for directory in missing.into_iter().rev() {
        match fs::create_dir(directory) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => require_directory(directory)?,
            created => created
                .and_then(|()| lchown(directory, Some(account.uid), Some(account.gid)))
                .at(directory)?,
        }
    }
    Ok(())
}

fn ensure_parent(path: &Path, account: &Account) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| ensure_directory(parent, account))
}

fn make_directory(path: &Path, account: &Account) -> Result<()> {
    if path.is_dir() {
        return Err(
            Code::AlreadyExists.because(format_args!("directory '{}' already exists", path.display()))
        );
    }
    ensure_directory(path, account)
}

fn rename(from: &Path, to: &Path, account: &Account) -> Result<()> {
    fs::symlink_metadata(from).at(from)?;
    ensure_parent(to, account)?;
    fs::rename(from, to).at(to)
}

fn remove(path: &Path) -> Result<()> {
    let is_directory = fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir());
    match if is_directory { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.at(path),
    }
}

fn list(root: &Path, depth: u32) -> Result<Vec<Entry>> {
    require_directory(root)?;
    let accounts = Accounts::load();
    Ok(Walk::below(root, depth).listed()?.filter_map(|(path, _)| Entry::of(&path, &accounts).ok()).collect())
}

fn listed<T>(entries: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let found = Vec::from_iter(entries.take(MAX_LISTED + 1));
    if found.len() > MAX_LISTED {
        return Err(Code::InvalidArgument.because(format_args!(
            "a listing has at most {MAX_LISTED} entries; use less depth, or run find"
        )));
    }
    Ok(found)
}

/// What is under a directory, depth first in lexical order, not following links. It passes over whatever
/// vanishes on the way.
struct Walk {
    /// In reverse order, each with the number of levels that may still be entered.
    pending: Vec<(PathBuf, fs::FileType, u32)>,
}

impl Walk {
    fn below(root: &Path, depth: u32) -> Self {
        let mut walk = Self { pending: Vec::new() };
        walk.enter(root, depth);
        walk
    }

    /// All of it, unless that is too much for one answer.
    fn listed(self) -> Result<impl Iterator<Item = (PathBuf, fs::FileType)>> {
        Ok(listed(self)?.into_iter())
    }

    fn enter(&mut self, directory: &Path, depth: u32) {
        let Some(below) = depth.checked_sub(1) else { return };
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let start = self.pending.len();
        self.pending.extend(entries.filter_map(|entry| Some((entry.path(), entry.file_type().ok()?, below))));
        self.pending[start..].sort_by(|a, b| b.0.as_os_str().cmp(a.0.as_os_str()));
    }
}

impl Iterator for Walk {
    type Item = (PathBuf, fs::FileType);

    fn next(&mut self) -> Option<Self::Item> {
        let (path, kind, depth) = self.pending.pop()?;
        if kind.is_dir() {
            self.enter(&path, depth);
        }
        Some((path, kind))
    }
}
