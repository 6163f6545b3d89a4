//! The two ways to watch a directory: a stream of events, or a watcher that the client polls.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::Bytes;
use serde_json::json;
use tokio::io::unix::AsyncFd;
use tokio::task::{AbortHandle, spawn_local};

use super::inotify::{Event, Options, Watch};
use super::{Arguments, blocking};
use crate::error::{Code, Error, Result};
use crate::http::Response;
use crate::http::connect::{self, Source, Timing};
use crate::system::watch_readiness;

/// A client that has stopped polling must not use up the guest's memory.
const MAX_UNCOLLECTED_EVENTS: usize = 16_384;

struct Changes {
    watch: RefCell<Watch>,
    readiness: AsyncFd<OwnedFd>,
}

impl Changes {
    async fn open(path: PathBuf, arguments: &Arguments) -> Result<Self> {
        let &Arguments { recursive, include_entry, allow_network_mounts, .. } = arguments;
        let watch =
            blocking(move || Watch::new(path, Options { recursive, include_entry, allow_network_mounts }))
                .await?;
        let readiness = watch_readiness(watch.descriptor().try_clone_to_owned()?)?;
        Ok(Self { watch: RefCell::new(watch), readiness })
    }

    /// Waits for at least one event.
    async fn next_events(&self) -> Result<Vec<Event>> {
        loop {
            let mut guard = self.readiness.readable().await?;
            match self.watch.borrow_mut().read()? {
                Some(events) if events.is_empty() => {}
                Some(events) => return Ok(events),
                None => guard.clear_ready(),
            }
        }
    }
}

impl Source for Changes {
    const KEEPALIVE: &'static str = r#"{"keepalive":{}}"#;

    async fn next(&mut self) -> Result<Option<Bytes>> {
        let events = self.next_events().await?;
        Ok(Some(events.iter().flat_map(|event| connect::frame(&json!({ "filesystem": event }))).collect()))
    }
}

pub(super) async fn stream(path: PathBuf, arguments: &Arguments, timing: Timing) -> Result<Response> {
    Ok(connect::stream(
        connect::frame(&json!({ "start": {} })),
        Changes::open(path, arguments).await?,
        timing,
    ))
}

struct Watcher {
    changes: Changes,
    uncollected: RefCell<Vec<Event>>,
    /// Reported once the events before it have been collected.
    failure: RefCell<Option<Error>>,
}

impl Watcher {
    /// Returns whether it can take more.
    fn store(&self, read: Result<Vec<Event>>) -> bool {
        let mut uncollected = self.uncollected.borrow_mut();
        let failure = match read {
            Ok(events) if uncollected.len() < MAX_UNCOLLECTED_EVENTS => {
                uncollected.extend(events);
                return true;
            }
            Ok(_) => {
                Code::DataLoss.because("too many events were left uncollected; create the watcher again")
            }
            Err(error) => error,
        };
        self.failure.replace(Some(failure));
        false
    }

    /// Reads first: a client that has just written a file expects to see it.
    fn collect(&self) -> Result<Vec<Event>> {
        while self.failure.borrow().is_none()
            && let Some(read) = self.changes.watch.borrow_mut().read().transpose()
        {
            self.store(read);
        }
        match (self.uncollected.take(), self.failure.borrow().clone()) {
            (events, Some(failure)) if events.is_empty() => Err(failure),
            (events, _) => Ok(events),
        }
    }
}

#[derive(Default)]
pub struct Watchers {
    by_id: RefCell<HashMap<String, (Rc<Watcher>, AbortHandle)>>,
    created: Cell<u64>,
}

fn unknown(id: &str) -> Error {
    Code::NotFound.because(format_args!("watcher with id {id} not found"))
}

impl Watchers {
    pub(super) async fn create(&self, path: PathBuf, arguments: &Arguments) -> Result<String> {
        let changes = Changes::open(path, arguments).await?;
        let watcher =
            Rc::new(Watcher { changes, uncollected: RefCell::default(), failure: RefCell::default() });
        // Between polls too, new subdirectories must be watched at once.
        let task = spawn_local({
            let watcher = watcher.clone();
            async move {
                while watcher.store(watcher.changes.next_events().await) && watcher.failure.borrow().is_none()
                {
                    tokio::task::yield_now().await;
                }
            }
        });
        self.created.update(|count| count + 1);
        let id = format!("w{}", self.created.get());
        self.by_id.borrow_mut().insert(id.clone(), (watcher, task.abort_handle()));
        Ok(id)
    }

    pub(super) fn events(&self, id: &str) -> Result<Vec<Event>> {
        self.by_id.borrow().get(id).ok_or_else(|| unknown(id))?.0.collect()
    }

    pub(super) fn remove(&self, id: &str) -> Result<()> {
        self.by_id.borrow_mut().remove(id).map(|(_, task)| task.abort()).ok_or_else(|| unknown(id))
    }
}
