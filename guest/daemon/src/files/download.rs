//! `GET /files`: a file's bytes, or one range of them, a chunk at a time.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use hyper::StatusCode;
use hyper::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, HeaderValue};

use super::blocking;
use crate::error::{AtPath, Code, Result};
use crate::http::{self, Request, Response};

const CHUNK_BYTES: u64 = 256 << 10;
const CONTENT_TYPE: &str = "application/octet-stream";

struct Opened {
    size: u64,
    range: Option<Range<u64>>,
    first: Bytes,
    rest: Take<File>,
}

pub async fn download(request: &Request, path: PathBuf) -> Result<Response> {
    let range = http::header(request, "range").map(str::to_owned);
    let Opened { size, range, first, rest } = blocking(move || open(&path, range.as_deref())).await?;
    // Files under /proc and /sys misstate their size, so only reading tells where they end.
    let mut response = if (first.len() as u64) < CHUNK_BYTES {
        http::whole(CONTENT_TYPE, first)
    } else {
        let length = (size > 0).then(|| CHUNK_BYTES + rest.limit());
        let rest = stream::try_unfold(rest, |mut file| async {
            let (chunk, file) = tokio::task::spawn_blocking(|| (read_chunk(&mut file), file)).await?;
            chunk.map(|chunk| (!chunk.is_empty()).then_some((chunk, file)))
        });
        let mut response = http::streamed(CONTENT_TYPE, stream::iter([Ok(first)]).chain(rest));
        response.headers_mut().extend(length.map(|length| (CONTENT_LENGTH, length.into())));
        response
    };
    response.headers_mut().insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    if let Some(range) = range {
        let (status, span) = if range.is_empty() {
            (StatusCode::RANGE_NOT_SATISFIABLE, "*".to_owned())
        } else {
            (StatusCode::PARTIAL_CONTENT, format!("{}-{}", range.start, range.end - 1))
        };
        *response.status_mut() = status;
        let value = HeaderValue::try_from(format!("bytes {span}/{size}"));
        response.headers_mut().extend(value.ok().map(|value| (CONTENT_RANGE, value)));
    }
    Ok(response)
}

fn open(path: &Path, range: Option<&str>) -> Result<Opened> {
    // Opening a FIFO would otherwise wait for a writer.
    let mut file =
        File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).at(path)?;
    let metadata = file.metadata().at(path)?;
    if metadata.is_dir() {
        return Err(Code::InvalidArgument.because(format_args!("path '{}' is a directory", path.display())));
    }
    let size = metadata.len();
    let range = range.filter(|_| size > 0).and_then(|range| parse_range(range, size));
    let length = match &range {
        Some(range) => file.seek(SeekFrom::Start(range.start)).map(|_| range.end - range.start).at(path)?,
        None if size == 0 => u64::MAX,
        None => size,
    };
    let mut rest = file.take(length);
    Ok(Opened { size, range, first: read_chunk(&mut rest).at(path)?, rest })
}

fn read_chunk(file: &mut Take<File>) -> io::Result<Bytes> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES.min(file.limit()) as usize);
    file.take(CHUNK_BYTES).read_to_end(&mut chunk)?;
    Ok(chunk.into())
}

/// Empty if it lies past the end. None for what HTTP lets a server ignore, such as several ranges.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    match header.trim().strip_prefix("bytes=")?.split_once('-')? {
        ("", suffix) => Some(size.saturating_sub(suffix.parse().ok()?)..size),
        (first, last) => {
            let first: u64 = first.parse().ok()?;
            let last = if last.is_empty() { u64::MAX } else { last.parse().ok()? };
            (first <= last).then(|| first.min(size)..last.saturating_add(1).min(size))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_clamped_to_the_file() {
        for (header, range) in [
            ("bytes=2-4", Some(2..5)),
            ("bytes=2-", Some(2..10)),
            ("bytes=-3", Some(7..10)),
            ("bytes=-30", Some(0..10)),
            ("bytes=5-18446744073709551615", Some(5..10)),
            ("bytes=10-", Some(10..10)),
            ("bytes=4-2", None),
            ("bytes=0-1,3-4", None),
            ("lines=1-2", None),
        ] {
            assert_eq!(parse_range(header, 10), range, "{header}");
        }
    }
}
