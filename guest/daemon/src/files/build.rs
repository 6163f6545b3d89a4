//! `/build/*`: what a template's build needs besides commands. It works in images that have no tools.

mod account;
mod copy;
mod export;
mod scrub;
mod step;

use std::io;
use std::path::{Component, Path, PathBuf};

use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;

use self::account::{ensure_account, open_up};
use self::copy::Destination;
use super::archive::receive;
use super::blocking;
use crate::Daemon;
use crate::accounts::{Account, Accounts};
use crate::error::{AtPath, Code, Result};
use crate::http::{self, Query, Request, Response};
use crate::identity::Caller;

const MAX_PREPARATION_BYTES: usize = 16 << 20;
/// As in Linux.
const MAX_LINKS_FOLLOWED: usize = 40;

pub async fn serve(
    daemon: &Daemon,
    request: &mut Request,
    query: &Query,
    caller: Caller,
) -> Result<Response> {
    match request.uri().path() {
        "/build/export" => return export::export(query),
        "/build/copy" => {
            let destination = Destination::new(query, &caller)?;
            receive(request, move |archive| destination.unpack(archive)).await?;
        }
        "/build/account" if daemon.machine.is_some() => {
            let (name, opens) =
                (query.get("name").unwrap_or_default().to_owned(), query.get("open").is_some());
            blocking(move || ensure_account(&name).and_then(|()| if opens { open_up() } else { Ok(()) }))
                .await?;
        }
        "/build/prepare" if daemon.machine.is_some() => {
            let body = Limited::new(request.body_mut(), MAX_PREPARATION_BYTES).collect().await;
            let body = body.map_err(http::broken_body)?.to_bytes();
            step::prepare(&serde_json::from_slice(&body).map_err(http::broken_body)?)?;
        }
        "/build/scrub" if daemon.machine.is_some() => {
            let path = PathBuf::from(query.get("path").unwrap_or_default());
            blocking(move || scrub::scrub(&path).at(&path)).await?;
        }
        "/build/settle" if daemon.machine.is_some() => step::settle()?,
        other => return Err(Code::NotFound.because(format_args!("there is no route {other}"))),
    }
    Ok(http::json(StatusCode::OK, &serde_json::json!({})))
}

fn account(name: &str) -> Result<Account> {
    Accounts::load()
        .find(name)
        .ok_or_else(|| Code::InvalidArgument.because(format_args!("invalid username: '{name}'")))
}

/// Where `path` leads if `root` is taken for `/`, with every link followed. It need not exist.
fn resolve(root: &Path, path: &Path) -> Result<PathBuf> {
    let (mut resolved, mut rest, mut links) = (PathBuf::new(), path.to_owned(), 0);
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Ok(root.join(resolved).components().collect()) };
        let mut next = parts.as_path().to_owned();
        match part {
            Component::RootDir => resolved.clear(),
            Component::ParentDir => drop(resolved.pop()),
            Component::Normal(name) => match root.join(&resolved).join(name).read_link() {
                Ok(_) if links == MAX_LINKS_FOLLOWED => {
                    return Err(io::Error::from(rustix::io::Errno::LOOP)).at(path);
                }
                Ok(target) => (next, links) = (target.join(next), links + 1),
                Err(_) => resolved.push(name),
            },
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = next;
    }
}
