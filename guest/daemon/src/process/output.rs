//! A process's events on their way to its subscribers, in bounded memory.
//!
//! While someone listens, a full buffer holds the process back and nothing is lost. While nobody does,
//! the process runs freely, and the newest undelivered output waits for the next subscriber. One who
//! has stopped reading is dropped once it keeps another waiting.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use tokio::sync::Notify;

use crate::error::{Code, Result};
use crate::http::connect::{self, Source};

const CAPACITY_BYTES: usize = 1 << 20;
/// What a frame costs besides its bytes, so that many tiny ones are bounded too.
const FRAME_OVERHEAD_BYTES: usize = 64;
const STALL_LIMIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Output {
    log: RefCell<Log>,
    changed: Notify,
}

/// Frames are numbered from zero, in the order they came.
#[derive(Default)]
struct Log {
    frames: VecDeque<Bytes>,
    first: usize,
    bytes: usize,
    /// The first frame that no subscriber has had.
    undelivered: usize,
    /// The frame that each subscriber gets next.
    cursors: BTreeMap<u64, usize>,
    subscriptions: u64,
    /// The last event, which every subscriber gets, however late.
    end: Option<Bytes>,
}

impl Log {
    fn next(&self) -> usize {
        self.first + self.frames.len()
    }

    fn trim(&mut self) {
        let needed = self.cursors.values().copied().min().unwrap_or(self.undelivered);
        while self.first < needed || (self.cursors.is_empty() && self.bytes > CAPACITY_BYTES) {
            let Some(frame) = self.frames.pop_front() else { break };
            self.bytes -= frame.len() + FRAME_OVERHEAD_BYTES;
            self.first += 1;
        }
        self.undelivered = self.undelivered.max(self.first);
    }

    fn is_full(&self) -> bool {
        self.bytes > CAPACITY_BYTES
    }

    fn someone_is_waiting(&self) -> bool {
        self.cursors.values().any(|cursor| *cursor == self.next())
    }

    fn drop_slowest(&mut self) {
        let first = self.first;
        self.cursors.retain(|_, cursor| *cursor > first);
    }
}

impl Output {
    fn update<T>(&self, change: impl FnOnce(&mut Log) -> T) -> T {
        let mut log = self.log.borrow_mut();
        let result = change(&mut log);
        log.trim();
        self.changed.notify_waiters();
        result
    }

    pub fn push(&self, stream: &str, data: &[u8]) {
        let encoded = BASE64_STANDARD.encode(data);
        let frame =
            connect::frame_of_text(&[r#"{"event":{"data":{""#, stream, r#"":""#, &encoded, r#""}}}"#]);
        self.update(|log| {
            log.bytes += frame.len() + FRAME_OVERHEAD_BYTES;
            log.frames.push_back(frame);
        });
    }

    pub fn finish(&self, end: Bytes) {
        self.update(|log| log.end = Some(end));
    }

    /// Waits until more may be pushed.
    pub async fn room(&self) {
        while self.log.borrow().is_full() {
            if !self.log.borrow().someone_is_waiting() {
                self.changed.notified().await;
            } else if tokio::time::timeout(STALL_LIMIT, self.changed.notified()).await.is_err() {
                self.update(Log::drop_slowest);
            }
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.log.borrow().bytes
    }

    pub fn subscribe(self: &Rc<Self>) -> Subscriber {
        let id = self.update(|log| {
            log.subscriptions += 1;
            log.cursors.insert(log.subscriptions, log.undelivered);
            log.subscriptions
        });
        Subscriber { output: self.clone(), id, has_ended: false }
    }
}

pub struct Subscriber {
    output: Rc<Output>,
    id: u64,
    has_ended: bool,
}

impl Subscriber {
    fn take(&mut self) -> Result<Option<Bytes>> {
        let log = self.output.log.borrow();
        let dropped =
            || Code::DataLoss.because("this stream stopped reading and held up another; connect again");
        let cursor = *log.cursors.get(&self.id).ok_or_else(dropped)?;
        let Some(frame) = log.frames.get(cursor - log.first).cloned() else {
            self.has_ended = log.end.is_some();
            return Ok(log.end.clone());
        };
        drop(log);
        self.output.update(|log| {
            log.cursors.insert(self.id, cursor + 1);
            log.undelivered = log.undelivered.max(cursor + 1);
        });
        Ok(Some(frame))
    }
}

impl Source for Subscriber {
    const KEEPALIVE: &'static str = r#"{"event":{"keepalive":{}}}"#;

    async fn next(&mut self) -> Result<Option<Bytes>> {
        while !self.has_ended {
            match self.take()? {
                Some(frame) => return Ok(Some(frame)),
                None => self.output.changed.notified().await,
            }
        }
        Ok(None)
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.output.update(|log| log.cursors.remove(&self.id));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn drain(subscriber: &mut Subscriber) -> Vec<Bytes> {
        std::iter::from_fn(|| subscriber.next().now_or_never()?.unwrap()).collect()
    }

    #[test]
    fn unheard_output_is_bounded_and_the_newest_is_kept() {
        let output = Rc::new(Output::default());
        (0..100_000).for_each(|_| output.push("stdout", b"old"));
        output.push("stderr", b"new");
        assert!(output.room().now_or_never().is_some() && output.held_bytes() <= CAPACITY_BYTES);
        assert!(drain(&mut output.subscribe()).last().unwrap().ends_with(br#"{"stderr":"bmV3"}}}"#));
        assert_eq!(output.held_bytes(), 0);
    }

    #[test]
    fn a_listener_holds_the_process_back_and_loses_nothing() {
        let output = Rc::new(Output::default());
        let mut listener = output.subscribe();
        (0..32).for_each(|_| output.push("stdout", &[0; 65_536]));
        assert!(output.room().now_or_never().is_none());
        assert_eq!(drain(&mut listener).len(), 32);
        assert!(output.room().now_or_never().is_some());
    }

    #[test]
    fn a_late_subscriber_gets_what_nobody_had_and_the_end() {
        let output = Rc::new(Output::default());
        output.push("stdout", b"heard");
        drain(&mut output.subscribe());
        output.push("stdout", b"unheard");
        output.finish("end".into());
        assert_eq!(drain(&mut output.subscribe()).len(), 2);
        assert_eq!(drain(&mut output.subscribe()), ["end"]);
    }
}
