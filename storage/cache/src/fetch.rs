//! Getting verified chunks from an origin, with as many attempts as a deadline allows.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use aenv_common::in_parallel;

use crate::{CHUNK, Origin};

/// The most chunks in one request.
pub const RUN: u64 = 16;
/// How often an origin may say that a chunk is gone, or give the wrong bytes, before it is believed.
const STUBBORN_ATTEMPTS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Each of the consecutive `chunks` of a layer of `size` bytes, or why not. Damage to one spares the others.
pub fn fetch_run(
    origin: &dyn Origin,
    size: u64,
    chunks: Range<u64>,
    time_limit: Duration,
) -> Vec<Result<Vec<u8>, String>> {
    let range = chunks.start * CHUNK..size.min(chunks.end * CHUNK);
    let deadline = Instant::now() + time_limit;
    let mut results: Vec<_> = chunks.clone().map(|_| Err(String::new())).collect();
    let mut refusals = 0;
    for pause in aenv_common::backoff(FIRST_PAUSE, LONGEST_PAUSE) {
        let fetched = origin.fetch(range.clone()).and_then(|bytes| match bytes.len() as u64 {
            len if len == range.end - range.start => Ok(bytes),
            len => Err(io::Error::other(format!("{len} bytes came for the range {range:?}"))),
        });
        let mut is_refused = false;
        for (at, result) in results.iter_mut().enumerate().filter(|(_, result)| result.is_err()) {
            let mut explain = |error: &io::Error| {
                use ErrorKind::{InvalidData, NotFound, PermissionDenied};
                is_refused |= matches!(error.kind(), InvalidData | NotFound | PermissionDenied);
                error.to_string()
            };
            *result = fetched.as_ref().map_err(&mut explain).and_then(|bytes| {
                let bytes = &bytes[at * CHUNK as usize..bytes.len().min((at + 1) * CHUNK as usize)];
                origin.verify(chunks.start + at as u64, bytes).map_err(|error| explain(&error))?;
                Ok(bytes.to_vec())
            });
        }
        refusals += u32::from(is_refused);
        if results.iter().all(Result::is_ok)
            || refusals == STUBBORN_ATTEMPTS
            || Instant::now() + pause > deadline
        {
            break;
        }
        thread::sleep(pause);
    }
    results
}

/// Fetches a whole layer of `size` bytes, past the cache, into `out`.
pub fn download(origin: &dyn Origin, size: u64, time_limit: Duration, out: &File) -> io::Result<()> {
    let chunks = size.div_ceil(CHUNK);
    let fetch = |first: u64| {
        for (chunk, bytes) in
            (first..).zip(fetch_run(origin, size, first..chunks.min(first + RUN), time_limit))
        {
            out.write_all_at(&bytes.map_err(io::Error::other)?, chunk * CHUNK)?;
        }
        Ok(())
    };
    in_parallel((0..chunks).step_by(RUN as usize), 8, fetch).map(drop)
}
