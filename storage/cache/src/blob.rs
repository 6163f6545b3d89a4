//! One remote layer's bytes, and the requests for those that are missing.
//!
//! A missing chunk has one *flight*, which all its readers await, from when it is first wanted until it is
//! in its file. Workers take neighbouring chunks off the queue together. A flight carries its bytes, so a
//! full disk or a small cache only costs time.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use aenv_common::lock;
use aenv_overlaybd::{Error, Source};

use crate::fetch::{RUN, fetch_run};
use crate::files::Files;
use crate::{CHUNK, Origin, Remote};

/// The most requests at once for one layer.
const WORKERS: usize = 32;
/// In a prefetch, this many chunks between two wanted ones cost less than another request.
const BRIDGED_GAP: u64 = 4;

#[derive(Default)]
struct Flight {
    outcome: Mutex<Option<Result<Vec<u8>, String>>>,
    landed: Condvar,
}

#[derive(Default)]
struct Traffic {
    flights: HashMap<u64, Arc<Flight>>,
    /// The chunks that no worker has taken yet.
    queued: BTreeSet<u64>,
    /// Those of them that a reader waits for.
    urgent: BTreeSet<u64>,
    workers: usize,
}

impl Traffic {
    /// The most pressing chunk, with those after it and then those before it: a reader that overtakes a
    /// prefetch must not split its request in two.
    fn take_run(&mut self) -> Option<Range<u64>> {
        let first = *self.urgent.first().or(self.queued.first())?;
        let end = first + (first..first + RUN).take_while(|chunk| self.queued.remove(chunk)).count() as u64;
        let before = (end.saturating_sub(RUN)..first).rev().take_while(|chunk| self.queued.remove(chunk));
        let start = before.last().unwrap_or(first);
        self.urgent.retain(|&chunk| chunk >= end);
        Some(start..end)
    }
}

pub struct Blob {
    this: Weak<Blob>,
    hex: String,
    identity: String,
    size: u64,
    origin: Arc<dyn Origin>,
    files: Arc<Files>,
    time_limit: Duration,
    traffic: Mutex<Traffic>,
}

impl Blob {
    pub fn new(
        remote: &Remote,
        origin: Arc<dyn Origin>,
        files: Arc<Files>,
        time_limit: Duration,
    ) -> io::Result<Arc<Self>> {
        let (hex, size, traffic) = (remote.hex()?.to_owned(), remote.bytes, Mutex::default());
        let identity = remote.identity()?;
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            hex,
            identity,
            size,
            origin,
            files,
            time_limit,
            traffic,
        }))
    }

    fn file_name(&self, chunk: u64) -> String {
        format!("{}.{chunk}", self.identity)
    }

    fn chunks(&self, range: &Range<u64>) -> Range<u64> {
        range.start / CHUNK..range.end.min(self.size).div_ceil(CHUNK)
    }

    /// Sees that each of the ascending `chunks` is cached or on its way, and gives the flights of the latter.
    fn want(&self, chunks: impl Iterator<Item = u64>, is_urgent: bool) -> Vec<Option<Arc<Flight>>> {
        let traffic = &mut *lock(&self.traffic);
        let (mut flights, mut new) = (Vec::new(), Vec::new());
        for chunk in chunks {
            if !traffic.flights.contains_key(&chunk) && !self.files.has(&self.file_name(chunk)) {
                traffic.flights.insert(chunk, Arc::default());
                traffic.queued.insert(chunk);
                new.push(chunk);
            }
            if is_urgent && traffic.queued.contains(&chunk) {
                traffic.urgent.insert(chunk);
            }
            flights.push(traffic.flights.get(&chunk).cloned());
        }
        let runs: usize = new.chunk_by(|a, b| a + 1 == *b).map(|run| run.len().div_ceil(RUN as usize)).sum();
        for _ in 0..runs.min(WORKERS - traffic.workers) {
            let blob = self.this.upgrade();
            let work = move || blob.iter().for_each(|blob| blob.work());
            traffic.workers +=
                usize::from(std::thread::Builder::new().name("fetch".into()).spawn(work).is_ok());
        }
        flights
    }

    fn work(&self) {
        loop {
            let mut traffic = lock(&self.traffic);
            let Some(run) = traffic.take_run() else { return traffic.workers -= 1 };
            drop(traffic);
            for (chunk, outcome) in run.clone().zip(fetch_run(&*self.origin, self.size, run, self.time_limit))
            {
                if let Ok(bytes) = &outcome {
                    self.files.keep(&self.file_name(chunk), bytes);
                }
                if let Some(flight) = lock(&self.traffic).flights.remove(&chunk) {
                    *lock(&flight.outcome) = Some(outcome);
                    flight.landed.notify_all();
                }
            }
        }
    }

    fn await_flight(&self, flight: &Flight, buf: &mut [u8], skip: u64, deadline: Instant) -> io::Result<()> {
        let left = deadline.saturating_duration_since(Instant::now());
        let waited =
            flight.landed.wait_timeout_while(lock(&flight.outcome), left, |outcome| outcome.is_none());
        let cause = match &*waited.unwrap_or_else(PoisonError::into_inner).0 {
            Some(Ok(bytes)) => {
                buf.copy_from_slice(&bytes[skip as usize..][..buf.len()]);
                return Ok(());
            }
            Some(Err(cause)) => cause.clone(),
            None => format!("nothing came within {:?}", self.time_limit),
        };
        Err(io::Error::other(format!("cannot fetch sha256:{}: {cause}", self.hex)))
    }
}

impl Source for Blob {
    fn size(&self) -> Result<u64, Error> {
        Ok(self.size)
    }

    fn read_into(&self, mut buf: &mut [u8], offset: u64) -> Result<(), Error> {
        let len = buf.len() as u64;
        if offset.saturating_add(len) > self.size {
            return Err(Error::OutOfRange { offset, len, size: self.size });
        }
        let (chunks, deadline) = (self.chunks(&(offset..offset + len)), Instant::now() + self.time_limit);
        for (chunk, mut flight) in chunks.clone().zip(self.want(chunks, true)) {
            let (name, skip) = (self.file_name(chunk), offset.saturating_sub(chunk * CHUNK));
            let (part, rest) = buf.split_at_mut(buf.len().min((CHUNK - skip) as usize));
            buf = rest;
            while flight.is_none() && self.files.read(&name, part, skip).is_err() {
                self.files.forget(&name);
                flight = self.want(chunk..chunk + 1, true).pop().flatten();
            }
            flight.map_or(Ok(()), |flight| self.await_flight(&flight, part, skip, deadline))?;
        }
        Ok(())
    }

    fn prefetch(&self, ranges: &[Range<u64>]) {
        let wanted: BTreeSet<u64> = ranges.iter().flat_map(|range| self.chunks(range)).collect();
        let bridged = wanted.iter().flat_map(|&chunk| {
            chunk..wanted.range(chunk + 1..=chunk + 1 + BRIDGED_GAP).next().map_or(chunk + 1, |&next| next)
        });
        // More would evict its own beginning.
        self.want(bridged.take((self.files.capacity / 2 / CHUNK) as usize), false);
    }

    fn distrust(&self, range: Range<u64>) -> bool {
        self.chunks(&range).for_each(|chunk| self.files.forget(&self.file_name(chunk)));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(queued: impl IntoIterator<Item = u64>, urgent: u64) -> Vec<Range<u64>> {
        let mut traffic =
            Traffic { queued: queued.into_iter().collect(), urgent: [urgent].into(), ..Default::default() };
        std::iter::from_fn(|| traffic.take_run()).collect()
    }

    #[test]
    fn an_urgent_chunk_goes_first_with_its_neighbours_on_both_sides() {
        assert_eq!(runs([0, 95, 96], 96), [95..97, 0..1]);
        assert_eq!(runs(0..20, 18), [4..20, 0..4]);
        assert_eq!(runs(0..20, 2), [2..18, 0..2, 18..20]);
    }
}
