//! A stream that fails, and does not just end, once it has given too much, has taken too long, or is no
//! longer wanted.

use std::io::{self, Read};
use std::sync::Weak;
use std::time::{Duration, Instant};

use crate::error::invalid;

pub struct Bounded<R> {
    stream: R,
    max_bytes: u64,
    max_time: Duration,
    bytes: u64,
    began: Instant,
    owner: Option<Weak<()>>,
}

impl<R> Bounded<R> {
    /// The time counts from now. It is looked at between reads, so each read must end by itself.
    pub fn new(stream: R, max_bytes: u64, max_time: Duration) -> Self {
        Self { stream, max_bytes, max_time, bytes: 0, began: Instant::now(), owner: None }
    }

    /// With an owner, it also fails once that is gone.
    pub fn owned_by(self, owner: Option<Weak<()>>) -> Self {
        Self { owner, ..self }
    }
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.began.elapsed() > self.max_time {
            return Err(invalid(format!("it took over {} s", self.max_time.as_secs())).into());
        }
        if self.owner.as_ref().is_some_and(|owner| owner.strong_count() == 0) {
            return Err(invalid("it is no longer wanted").into());
        }
        let len = self.stream.read(buffer)?;
        self.bytes += len as u64;
        if self.bytes > self.max_bytes {
            return Err(invalid(format!("it is too large: over {} MiB", self.max_bytes >> 20)).into());
        }
        Ok(len)
    }
}
