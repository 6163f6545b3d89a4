//! `/archive`, which envd lacks: a directory's contents as one tar stream, with modes, times and links.
//!
//! `aenv upload` and `aenv download` use it, so they work in images that have no `tar`.

use std::fs::{File, FileType};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use hyper::StatusCode;
use tokio::sync::mpsc;

use super::upload::decoded_body;
use super::{Walk, blocking, ensure_directory, require_directory};
use crate::accounts::Account;
use crate::error::{AtPath, Code, Result};
use crate::http::{self, Request, Response};
use crate::identity::Caller;

const CHUNK_BYTES: usize = 128 << 10;

pub async fn pack(directory: PathBuf) -> Result<Response> {
    let directory = blocking(move || require_directory(&directory).map(|()| directory)).await?;
    Ok(send(move |archive| {
        for (path, kind) in Walk::below(&directory, u32::MAX) {
            append(archive, &path, path.strip_prefix(&directory).map_err(io::Error::other)?, kind)?;
        }
        Ok(())
    }))
}

type Outgoing<'a> = tar::Builder<&'a mut BufWriter<ChunkWriter>>;

/// Streams the archive that `fill` writes.
pub(super) fn send(fill: impl FnOnce(&mut Outgoing) -> io::Result<()> + Send + 'static) -> Response {
    send_written("application/x-tar", move |out| {
        let mut archive = tar::Builder::new(out);
        archive.follow_symlinks(false);
        if let Err(error) = fill(&mut archive) {
            // Dropping it would write a well-formed end.
            std::mem::forget(archive);
            return Err(error);
        }
        archive.finish()
    })
}

/// Streams what `write` writes. Its failure breaks the stream.
pub(super) fn send_written(
    content_type: &'static str,
    write: impl FnOnce(&mut BufWriter<ChunkWriter>) -> io::Result<()> + Send + 'static,
) -> Response {
    let (sender, mut chunks) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, ChunkWriter(sender.clone()));
        if let Err(error) = write(&mut out).and_then(|()| out.flush()) {
            // The client may have gone.
            let _ = sender.blocking_send(Err(error));
        }
    });
    http::streamed(content_type, stream::poll_fn(move |context| chunks.poll_recv(context)))
}

/// Sockets, devices and FIFOs are left out.
pub(super) fn append(archive: &mut Outgoing, path: &Path, name: &Path, kind: FileType) -> io::Result<()> {
    if kind.is_file() {
        append_file(archive, path, name)
    } else if kind.is_dir() || kind.is_symlink() {
        archive.append_path_with_name(path, name)
    } else {
        Ok(())
    }
}

/// Exactly as many bytes as the header says, even if the file changes meanwhile.
fn append_file(archive: &mut tar::Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&metadata);
    archive.append_data(&mut header, name, file.chain(io::repeat(0)).take(metadata.len()))
}

pub async fn unpack(request: &mut Request, caller: &Caller, path: &str) -> Result<Response> {
    let (directory, account) = (caller.resolve(path), caller.account.clone());
    receive(request, move |archive| extract(archive, &directory, &account)).await?;
    Ok(http::json(StatusCode::OK, &serde_json::json!({})))
}

/// Has `work` read the request's body.
pub(super) async fn receive(
    request: &mut Request,
    work: impl FnOnce(ChunkReader) -> Result<()> + Send + 'static,
) -> Result<()> {
    let mut body = decoded_body(request)?;
    let (sender, chunks) = mpsc::channel(2);
    let feeding = async move {
        while let Some(chunk) = body.next().await
            && sender.send(chunk).await.is_ok()
        {}
    };
    tokio::join!(blocking(move || work(ChunkReader { chunks, current: Bytes::new() })), feeding).0
}

fn extract(stream: impl Read, directory: &Path, account: &Account) -> Result<()> {
    ensure_directory(directory, account)?;
    let malformed = |error| Code::InvalidArgument.because(format_args!("cannot read the archive: {error}"));
    for entry in tar::Archive::new(stream).entries().map_err(malformed)? {
        let mut entry = entry.map_err(malformed)?;
        let name = entry.path().map_err(malformed)?;
        let path = directory.join(name.strip_prefix("/").unwrap_or(&name));
        if !entry.unpack_in(directory).at(&path)? {
            return Err(
                Code::InvalidArgument.because(format_args!("'{}' leaves the directory", path.display()))
            );
        }
        lchown(&path, Some(account.uid), Some(account.gid)).at(&path)?;
    }
    Ok(())
}

pub(super) struct ChunkWriter(mpsc::Sender<io::Result<Bytes>>);

impl Write for ChunkWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct ChunkReader {
    chunks: mpsc::Receiver<io::Result<Bytes>>,
    current: Bytes,
}

impl Read for ChunkReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(chunk) = self.chunks.blocking_recv() else { return Ok(0) };
            self.current = chunk?;
        }
        let piece = self.current.split_to(buffer.len().min(self.current.len()));
        buffer[..piece.len()].copy_from_slice(&piece);
        Ok(piece.len())
    }
}
