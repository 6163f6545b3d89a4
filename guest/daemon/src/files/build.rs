//! `/build/*`: what a template's build needs besides commands. It works in images that have no tools.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};

use hyper::StatusCode;

use super::archive::{append, receive, send};
use super::{Walk, blocking, ensure_directory, ensure_parent};
use crate::Daemon;
use crate::accounts::{Account, Accounts};
use crate::control::Caller;
use crate::error::{AtPath, Code, Result};
use crate::http::{self, Query, Request, Response};

const FIRST_USER_ID: u32 = 1000;

pub async fn serve(
    daemon: &Daemon,
    request: &mut Request,
    query: &Query,
    caller: Caller,
) -> Result<Response> {
    let text = |name| query.get(name).unwrap_or_default().to_owned();
    match request.uri().path() {
        "/build/export" => return Ok(export(text("path"))),
        "/build/copy" => {
            let (path, owner) = (caller.resolve(&text("path")), owner(query, &caller)?);
            let mode = query.get("mode").and_then(|mode| u32::from_str_radix(mode, 8).ok());
            let is_named = query.get("single").is_some() && !text("path").ends_with('/') && !path.is_dir();
            receive(request, move |archive| copy(archive, &path, is_named, owner, mode)).await?;
        }
        "/build/account" if daemon.machine.is_some() => {
            let (name, opens) = (text("name"), query.get("open").is_some());
            blocking(move || ensure_account(&name).and_then(|()| if opens { open_up() } else { Ok(()) }))
                .await?;
        }
        "/build/settle" if daemon.machine.is_some() => {
            // For PID 1 this is every other process. There may be none.
            let _ = rustix::process::kill_process_group(
                rustix::process::Pid::INIT,
                rustix::process::Signal::KILL,
            );
        }
        other => return Err(Code::NotFound.because(format_args!("there is no route {other}"))),
    }
    Ok(http::json(StatusCode::OK, &serde_json::json!({})))
}

/// `-` is the caller. With none, the archive's owners stay.
fn owner(query: &Query, caller: &Caller) -> Result<Option<Account>> {
    query
        .get("owner")
        .map(|name| if name == "-" { Ok(caller.account.clone()) } else { account(name) })
        .transpose()
}

fn account(name: &str) -> Result<Account> {
    Accounts::load()
        .find(name)
        .ok_or_else(|| Code::InvalidArgument.because(format_args!("invalid username: '{name}'")))
}

/// Whatever matches a pattern, each under its whole path. Mounted file systems are left out.
fn export(pattern: String) -> Response {
    send(move |archive| {
        let root = fs::metadata("/")?.dev();
        for matched in glob::glob(&pattern).map_err(io::Error::other)?.flatten() {
            // What is named is followed, as Docker does.
            let real = matched.canonicalize().unwrap_or_else(|_| matched.clone());
            let mut pending =
                vec![(real, Path::new(".").join(matched.strip_prefix("/").unwrap_or(&matched)))];
            while let Some((path, name)) = pending.pop() {
                let metadata = fs::symlink_metadata(&path)?;
                append(archive, &path, &name, metadata.file_type())?;
                let below = Walk::below(&path, (metadata.is_dir() && metadata.dev() == root).into());
                pending.extend(
                    below.map(|(path, _)| (path.clone(), name.join(path.file_name().unwrap_or_default()))),
                );
            }
        }
        Ok(())
    })
}

/// Merges an archive into a directory; or, if `is_named`, makes its one entry the file at `destination`.
fn copy(
    archive: impl Read,
    destination: &Path,
    is_named: bool,
    owner: Option<Account>,
    mode: Option<u32>,
) -> Result<()> {
    let maker = owner.clone().map_or_else(|| account("root"), Ok)?;
    if !is_named {
        ensure_directory(destination, &maker)?;
    }
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let name: PathBuf =
            entry.path()?.components().filter(|part| matches!(part, Component::Normal(_))).collect();
        let (path, header) =
            (if is_named { destination.into() } else { destination.join(name) }, entry.header().clone());
        ensure_parent(&path, &maker)?;
        let kind = header.entry_type();
        if !(kind.is_dir() && path.is_dir()) {
            // If it stays, unpacking says why.
            let _ = fs::remove_file(&path);
            entry.unpack(&path).at(&path)?;
        } else if path.is_symlink() {
            continue;
        }
        let (uid, gid) = match &owner {
            Some(owner) => (owner.uid, owner.gid),
            None => (header.uid()? as u32, header.gid()? as u32),
        };
        lchown(&path, Some(uid), Some(gid)).at(&path)?;
        // After the owner, whose change clears the set-ID bits.
        if !kind.is_symlink() {
            fs::set_permissions(&path, Permissions::from_mode(mode.unwrap_or(header.mode()?))).at(&path)?;
        }
    }
    Ok(())
}

fn add_line(path: &str, line: &str, mode: u32) -> Result<()> {
    let add = || {
        let is_unended = fs::read(path).is_ok_and(|text| text.last().is_some_and(|last| *last != b'\n'));
        let mut options = File::options();
        let mut file = std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode)
            .append(true)
            .create(true)
            .open(path)?;
        writeln!(file, "{}{line}", if is_unended { "\n" } else { "" })
    };
    add().at(Path::new(path))
}

/// Makes an account with a home and the right to use sudo, unless it exists.
fn ensure_account(name: &str) -> Result<()> {
    let accounts = Accounts::load();
    if accounts.find(name).is_some() {
        return Ok(());
    }
    if !name.starts_with(char::is_alphabetic)
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    {
        return Err(Code::InvalidArgument.because(format_args!("cannot make an account named '{name}'")));
    }
    let is_free = |id: &u32| {
        [accounts.user_name(*id), accounts.group_name(*id)].iter().all(|name| *name == id.to_string())
    };
    let id = (FIRST_USER_ID..u32::MAX).find(is_free).unwrap_or_default();
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    for directory in ["/etc/sudoers.d", "/home"].map(Path::new) {
        fs::create_dir_all(directory).at(directory)?;
    }
    add_line("/etc/passwd", &format!("{name}:x:{id}:{id}::/home/{name}:{shell}"), 0o644)?;
    add_line("/etc/group", &format!("{name}:x:{id}:"), 0o644)?;
    add_line("/etc/shadow", &format!("{name}:*:::::::"), 0o600)?;
    add_line(&format!("/etc/sudoers.d/{name}"), &format!("{name} ALL=(ALL:ALL) NOPASSWD: ALL"), 0o440)?;

    let made = account(name)?;
    ensure_directory(&made.home, &made)?;
    for (path, _) in Walk::below(Path::new("/etc/skel"), 1).filter(|(_, kind)| kind.is_file()) {
        let own = made.home.join(path.file_name().unwrap_or_default());
        if !own.exists() {
            fs::copy(&path, &own).and_then(|_| lchown(&own, Some(id), Some(id))).at(&own)?;
        }
    }
    lchown(&made.home, Some(id), Some(id)).at(&made.home)
}

/// Code written for E2B installs packages as `user`.
fn open_up() -> Result<()> {
    for top in ["/code", "/usr/local"].map(Path::new) {
        fs::create_dir_all(top).at(top)?;
        let below = Walk::below(top, u32::MAX).filter_map(|(path, kind)| kind.is_dir().then_some(path));
        for directory in below.chain([top.into()]) {
            fs::set_permissions(&directory, Permissions::from_mode(0o777)).at(&directory)?;
        }
    }
    Ok(())
}
