//! Bodies that stream: a piece is read only when the one before has been taken.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use aenv_common::blocking;
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, TryStreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, SizeHint};
use rustix::io::ReadWriteFlags;

const PIECE_BYTES: u64 = 256 << 10;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

pub fn boxed(body: impl hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Body {
    body.map_err(Into::into).boxed_unsync()
}

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    boxed(Full::new(bytes.into()))
}

pub fn streamed(pieces: impl Stream<Item = Result<Bytes, BoxError>> + Send + 'static) -> Body {
    StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync()
}

/// The first `len` bytes of a file.
pub fn of_file(file: File, len: u64) -> Body {
    let next = move |mut reader: FileReader| async move {
        Ok(if reader.offset == len { None } else { Some((reader.read_before(len).await?, reader)) })
    };
    streamed(stream::try_unfold(FileReader::new(file), next))
}

pub struct FileReader {
    file: Arc<File>,
    pub offset: u64,
    buffer: BytesMut,
}

impl FileReader {
    pub fn new(file: File) -> FileReader {
        FileReader { file: file.into(), offset: 0, buffer: BytesMut::new() }
    }

    /// The next piece, which is not empty. The file must reach as far as `end`.
    pub async fn read_before(&mut self, end: u64) -> io::Result<Bytes> {
        self.buffer.resize((end - self.offset).min(PIECE_BYTES) as usize, 0);
        // What is in the page cache takes no other thread.
        let into = &mut [IoSliceMut::new(&mut self.buffer)];
        let piece = match rustix::io::preadv2(&self.file, into, self.offset, ReadWriteFlags::NOWAIT) {
            Ok(len @ 1..) => self.buffer.split_to(len),
            _ => {
                let (file, offset, mut piece) = (self.file.clone(), self.offset, self.buffer.split());
                blocking(move || file.read_exact_at(&mut piece, offset).map(|()| piece)).await?
            }
        };
        self.offset += piece.len() as u64;
        Ok(piece.freeze())
    }
}

/// Whether `bytes` more would leave the file's disk with `keep_free` bytes.
pub fn has_room(file: &File, bytes: u64, keep_free: u64) -> bool {
    let free = rustix::fs::fstatvfs(file).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
    free >= keep_free.saturating_add(bytes)
}

/// Blocks.
pub fn write_if_room(file: &File, offset: u64, bytes: &[u8], keep_free: u64) -> io::Result<()> {
    if !has_room(file, bytes.len() as u64, keep_free) {
        return Err(io::Error::other("the node's disk is nearly full"));
    }
    file.write_all_at(bytes, offset)
}

/// Is told what passes through a body, and is dropped with it.
pub trait Observer: Send + Unpin + 'static {
    fn data(&mut self, bytes: &Bytes);
    fn end(&mut self) {}
    fn error(&mut self, _: &BoxError) {}
}

pub fn observed(body: Body, mut observer: impl Observer) -> Body {
    if hyper::body::Body::is_end_stream(&body) {
        observer.end();
    }
    Observed { body, observer }.boxed_unsync()
}

struct Observed<O> {
    body: Body,
    observer: O,
}

impl<O: Observer> hyper::body::Body for Observed<O> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        match frame.as_ref().map(|frame| frame.as_ref().map(Frame::data_ref)) {
            Some(Err(error)) => self.observer.error(error),
            Some(Ok(Some(bytes))) => {
                self.observer.data(bytes);
                // A reader that knows the length asks no further.
                if self.body.is_end_stream() {
                    self.observer.end();
                }
            }
            Some(Ok(None)) | None => self.observer.end(),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
