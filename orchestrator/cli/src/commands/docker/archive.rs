//! Tar streams into and out of a container, whether it runs or not.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use futures_util::stream::{self, StreamExt};
use hyper::StatusCode;
use hyper::body::Incoming;
use serde_json::json;
use tar::{EntryType, Header};
use tokio::task::{spawn_blocking, spawn_local};
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::Engine;
use super::container::Container;
use super::wire::{self, Query, Request, Response, invalid};
use crate::client::{Entry, Guest, reader, streamed_body};
use crate::commands::keeping_alive;
use crate::commands::transfer::copied_name;

const BUFFER_BYTES: usize = 256 << 10;
/// Go's bits for a file's type.
const IS_DIRECTORY: u32 = 1 << 31;
const IS_LINK: u32 = 1 << 27;

/// A client's archive in a temporary file. The API lets it be gzipped without saying so.
pub async fn spool(body: Incoming) -> Result<File> {
    let mut body = SyncIoBridge::new(reader(body));
    let copy = move || {
        let (mut file, mut magic) = (tempfile::tempfile()?, Vec::new());
        (&mut body).take(2).read_to_end(&mut magic)?;
        let mut whole = BufReader::with_capacity(BUFFER_BYTES, magic.chain(body));
        if magic == [0x1F, 0x8B] {
            io::copy(&mut flate2::bufread::MultiGzDecoder::new(whole), &mut file)?;
        } else {
            io::copy(&mut whole, &mut file)?;
        }
        file.rewind().map(|()| file)
    };
    spawn_blocking(copy).await?.map_err(|error| invalid(format!("cannot read the archive: {error}")))
}

/// What is at the request's path. A link is not followed, unless a slash comes after it.
struct Found {
    guest: Guest,
    path: String,
    entry: Entry,
}

impl Found {
    async fn of(engine: &Engine, container: &Container, query: &Query) -> Result<Found> {
        let (guest, path) =
            (container.files(engine).await?, format!("/{}", query.require("path")?.trim_start_matches('/')));
        let mut entry = guest.stat(&path).await?;
        entry.symlink_target.take_if(|_| path.ends_with('/') || path.ends_with("/."));
        Ok(Found { guest, path, entry })
    }

    fn name(&self) -> &str {
        copied_name(&self.path).unwrap_or(".")
    }

    fn describe(&self, mut response: Response) -> Result<Response> {
        let entry = &self.entry;
        let kind = if entry.symlink_target.is_some() {
            IS_LINK
        } else if entry.is_directory() {
            IS_DIRECTORY
        } else {
            0
        };
        let stat = json!({
            "name": self.name(), "size": entry.size().unwrap_or(0), "mode": kind | entry.mode & 0o777, "mtime": entry.modified_time,
            "linkTarget": entry.symlink_target.as_deref().unwrap_or_default(),
        });
        response
            .headers_mut()
            .insert("x-docker-container-path-stat", BASE64_STANDARD.encode(stat.to_string()).try_into()?);
        Ok(response)
    }
}

pub async fn describe(engine: &Engine, container: &Container, query: &Query) -> Result<Response> {
    Found::of(engine, container, query).await?.describe(wire::empty(StatusCode::OK))
}

pub async fn put(
    engine: &Engine,
    container: &Container,
    request: Request,
    query: &Query,
) -> Result<Response> {
    let archive = tokio::fs::File::from_std(spool(request.into_body()).await?);
    query.refuse(&["copyUIDGID"])?;
    let Found { guest, path, entry } = Found::of(engine, container, query).await?;
    if !entry.is_directory() {
        return Err(invalid(format!("extraction point {path} is not a directory")));
    }
    let write = guest.write_archive(&path, streamed_body(ReaderStream::with_capacity(archive, BUFFER_BYTES)));
    keeping_alive(&engine.api, &container.sandbox(), write).await.map(|()| wire::empty(StatusCode::OK))
}

pub async fn get(engine: &Engine, container: &Container, query: &Query) -> Result<Response> {
    let found = Found::of(engine, container, query).await?;
    let Found { guest, path, entry } = &found;
    let mut header = Header::new_gnu();
    let modified = humantime::parse_rfc3339(&entry.modified_time).map_or(0, wire::seconds);
    let (kind, contents) = match &entry.symlink_target {
        Some(_) => (EntryType::Symlink, Box::new(tokio::io::empty()) as _),
        None if entry.is_directory() => (EntryType::Directory, guest.read_archive(path).await?),
        None => (EntryType::Regular, guest.read_file(path).await?),
    };
    header.set_entry_type(kind);
    header.set_size(entry.size().filter(|_| kind.is_file()).unwrap_or(0));
    header.set_mode(entry.mode & 0o7777);
    header.set_mtime(modified);
    header.set_uid(0);
    header.set_gid(0);

    let ((writer, body), name, target) =
        (tokio::io::duplex(BUFFER_BYTES), found.name().to_owned(), entry.symlink_target.clone());
    let (contents, writer) =
        (BufReader::with_capacity(BUFFER_BYTES, SyncIoBridge::new(contents)), SyncIoBridge::new(writer));
    let packing =
        spawn_blocking(move || pack(header, Path::new(&name), target, contents, BufWriter::new(writer)));
    let (api, sandbox) = (engine.api.clone(), container.sandbox());
    let packed = spawn_local(async move { keeping_alive(&api, &sandbox, packing).await? });
    // A failure breaks the connection, so that the client cannot take a part for the whole.
    let failure = stream::once(packed)
        .filter_map(async |packed| packed.unwrap_or_else(|error| Err(error.into())).err().map(Err));
    let body = streamed_body(ReaderStream::with_capacity(body, BUFFER_BYTES).chain(failure));
    found.describe(wire::typed("application/x-tar", body))
}

/// One entry, and if that is a directory, all of `contents` under it.
fn pack(
    mut header: Header,
    name: &Path,
    target: Option<String>,
    contents: impl Read,
    mut out: impl Write,
) -> io::Result<()> {
    // Dropping it after a failure would write a well-formed end.
    let mut archive = std::mem::ManuallyDrop::new(tar::Builder::new(&mut out));
    if let Some(target) = target {
        archive.append_link(&mut header, name, target)?;
    } else if header.entry_type().is_file() {
        let size = header.size()?;
        archive.append_data(&mut header, name, contents.chain(io::repeat(0)).take(size))?;
    } else {
        archive.append_data(&mut header, name, io::empty())?;
        for entry in tar::Archive::new(contents).entries()? {
            let entry = entry?;
            let (mut header, path) = (entry.header().clone(), name.join(entry.path()?));
            match entry.link_name()?.map(std::borrow::Cow::into_owned) {
                Some(target) => archive.append_link(&mut header, path, target)?,
                None => archive.append_data(&mut header, path, entry)?,
            }
        }
    }
    archive.finish()?;
    out.flush()
}
