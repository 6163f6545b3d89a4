//! `POST /files`: one file as the body, or several as a form, gzipped or not, a chunk at a time.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::pin::pin;

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use futures_util::stream::{self, BoxStream, Stream, StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::StatusCode;
use serde_json::{Value, json};

use super::entry::{self, Metadata};
use super::{blocking, ensure_parent, form};
use crate::accounts::Account;
use crate::error::{AtPath, Code, Result};
use crate::http::{self, Request, Response, broken_body};
use crate::identity::Caller;

const METADATA_HEADER: &str = "x-metadata-";
const MAX_METADATA_BYTES: usize = 4096;
/// A little gzip can unpack to a lot, so it is handed on in pieces of about this size.
const UNPACKED_CHUNK_BYTES: usize = 256 << 10;

pub async fn upload(request: &mut Request, caller: &Caller, path: &str) -> Result<Response> {
    let metadata = metadata(request)?;
    let content_type = http::header(request, "content-type").unwrap_or_default().to_owned();
    let body = decoded_body(request)?;
    let mut written = Vec::new();
    if content_type.to_ascii_lowercase().starts_with("multipart/") {
        let boundary = multer::parse_boundary(content_type).map_err(broken_body)?;
        let is_from_browser = form::is_from_browser(&boundary);
        let mut parts = multer::Multipart::new(body, boundary);
        while let Some(part) = parts.next_field().await.map_err(broken_body)? {
            if part.name() == Some("file") {
                let disposition = part.headers().get("content-disposition").map(|value| value.as_bytes());
                let disposition = String::from_utf8_lossy(disposition.unwrap_or_default());
                let quoted = form::file_name(&disposition, is_from_browser);
                let own = quoted.as_deref().or(part.file_name()).unwrap_or_default();
                let name = if path.is_empty() { own } else { path };
                let destination = destination(caller, name)?;
                written.push(save(destination, &caller.account, &metadata, part.map_err(broken_body)).await?);
            }
        }
    } else {
        written.push(
            save(destination(caller, path)?, &caller.account, &metadata, body.map_err(broken_body)).await?,
        );
    }
    Ok(http::json(StatusCode::OK, &written))
}

fn destination(caller: &Caller, name: &str) -> Result<PathBuf> {
    if name.is_empty() {
        Err(Code::InvalidArgument.because("the upload names no path"))
    } else {
        Ok(caller.resolve(name))
    }
}

fn metadata(request: &Request) -> Result<Metadata> {
    let pairs = request.headers().iter().filter_map(|(name, value)| {
        let key = name.as_str().strip_prefix(METADATA_HEADER).filter(|key| !key.is_empty())?;
        Some((key.to_owned(), String::from_utf8_lossy(value.as_bytes()).into_owned()))
    });
    let metadata: Metadata = pairs.collect();
    if metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_METADATA_BYTES {
        return Err(Code::InvalidArgument
            .because(format_args!("metadata may have at most {MAX_METADATA_BYTES} bytes")));
    }
    Ok(metadata)
}

pub(super) fn decoded_body(request: &mut Request) -> Result<BoxStream<'_, std::io::Result<Bytes>>> {
    let encoding =
        http::header(request, "content-encoding").unwrap_or("identity").trim().to_ascii_lowercase();
    let body = request.body_mut().into_data_stream().map_err(std::io::Error::other).boxed();
    match encoding.as_str() {
        "identity" => Ok(body),
        "gzip" => Ok(gunzip(body).boxed()),
        other => Err(Code::InvalidArgument
            .because(format_args!("Content-Encoding {other} is not supported; use gzip"))),
    }
}

fn gunzip(body: BoxStream<'_, std::io::Result<Bytes>>) -> impl Stream<Item = std::io::Result<Bytes>> + Send {
    let start = Some((body, MultiGzDecoder::new(Vec::new()), Bytes::new()));
    stream::try_unfold(start, |state| async {
        let Some((mut body, mut decoder, mut input)) = state else { return Ok(None) };
        // Input is at hand for long stretches, and a form's parser buffers whatever is ready.
        tokio::task::yield_now().await;
        while decoder.get_ref().len() < UNPACKED_CHUNK_BYTES {
            if input.is_empty() {
                let Some(chunk) = body.try_next().await? else {
                    return Ok(Some((decoder.finish()?.into(), None)));
                };
                input = chunk;
                continue;
            }
            match decoder.write(&input)? {
                0 => return Err(std::io::ErrorKind::InvalidData.into()),
                used => input.advance(used),
            }
        }
        let unpacked = std::mem::take(decoder.get_mut());
        Ok(Some((unpacked.into(), Some((body, decoder, input)))))
    })
}

async fn save(
    path: PathBuf,
    account: &Account,
    metadata: &Metadata,
    chunks: impl Stream<Item = Result<Bytes>>,
) -> Result<Value> {
    let mut chunks = pin!(chunks);
    // A body that is wrong from its start leaves the old file alone.
    let first = chunks.try_next().await?;
    let has_ended = first.is_none();
    let mut file = {
        let (path, account, metadata) = (path.clone(), account.clone(), metadata.clone());
        blocking(move || append(create(&path, &account, &metadata)?, &first.unwrap_or_default(), &path))
            .await?
    };
    while !has_ended && let Some(chunk) = chunks.try_next().await? {
        let path = path.clone();
        file = blocking(move || append(file, &chunk, &path)).await?;
    }
    let mut description =
        json!({ "name": entry::name_of(&path), "type": "file", "path": path.to_string_lossy() });
    if !metadata.is_empty() {
        description["metadata"] = json!(metadata);
    }
    Ok(description)
}

fn create(path: &Path, account: &Account, metadata: &Metadata) -> Result<File> {
    ensure_parent(path, account)?;
    // Opening a FIFO would otherwise wait for a reader.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o644)
        .custom_flags(flags)
        .open(path)
        .at(path)?;
    // Writing to /dev/null must not give it away.
    if file.metadata().at(path)?.is_file() {
        fchown(&file, Some(account.uid), Some(account.gid)).at(path)?;
        entry::replace_metadata(&file, metadata).at(path)?;
    }
    Ok(file)
}

fn append(mut file: File, chunk: &[u8], path: &Path) -> Result<File> {
    file.write_all(chunk).map(|()| file).at(path)
}
