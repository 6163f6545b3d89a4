//! The replication queue: one task for each record of which the repository is out of date.
//!
//! A record that belongs in the repository is *stored* exactly when it has no task. A task is tried until it
//! succeeds, and goes again if its record changed meanwhile. Its delay counts from the first change that is
//! unsent, so a record that never rests is sent too. The queue does no I/O.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use aenv_common::lock;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::error::{Error, Result};
use crate::record_file::RecordKind;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub type Key = (RecordKind, String);

/// Removals are quick, and have workers of their own so as not to wait behind uploads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Upload,
    Removal,
}

/// How far a task has come, for those who wait for it.
#[derive(Clone)]
struct Progress {
    /// When the oldest change that the repository lacks was made.
    lags_since: Instant,
    /// Since when its attempts have failed, and why the last did.
    failure: Option<(Instant, String)>,
}

struct Task {
    lane: Lane,
    due: Instant,
    is_running: bool,
    /// When the record first changed after the last attempt began.
    stale_since: Option<Instant>,
    /// Its receivers learn of the task's end when it is dropped.
    progress: watch::Sender<Progress>,
}

#[derive(Default)]
struct State {
    tasks: HashMap<Key, Task>,
    /// By lane, the tasks that are not running.
    waiting: [BTreeSet<(Instant, Key)>; 2],
    by_age: BTreeSet<(Instant, Key)>,
}

impl State {
    /// Takes a task out of every index.
    fn take(&mut self, key: &Key) -> Option<Task> {
        let task = self.tasks.remove(key)?;
        self.waiting[task.lane as usize].remove(&(task.due, key.clone()));
        self.by_age.remove(&(task.progress.borrow().lags_since, key.clone()));
        Some(task)
    }

    fn put(&mut self, key: Key, task: Task) {
        if !task.is_running {
            self.waiting[task.lane as usize].insert((task.due, key.clone()));
        }
        self.by_age.insert((task.progress.borrow().lags_since, key.clone()));
        self.tasks.insert(key, task);
    }
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Notify,
}

impl Queue {
    fn change(&self, key: &Key, change: impl FnOnce(Option<Task>) -> Option<Task>) {
        let mut state = lock(&self.state);
        if let Some(task) = change(state.take(key)) {
            state.put(key.clone(), task);
        }
        self.changed.notify_waiters();
    }

    /// Notes a change that is to be sent after `delay`.
    pub fn schedule(&self, key: &Key, lane: Lane, delay: Duration) {
        let (now, due) = (Instant::now(), Instant::now() + delay);
        self.change(key, |task| {
            let mut task = task.unwrap_or_else(|| {
                let progress = watch::Sender::new(Progress { lags_since: now, failure: None });
                Task { lane, due, is_running: false, stale_since: None, progress }
            });
            let is_delayed = task.stale_since.is_some() && task.lane == Lane::Upload;
            (task.due, task.lane) = (if is_delayed { due.min(task.due) } else { due }, lane);
            task.stale_since.get_or_insert(now);
            Some(task)
        });
    }

    /// Cuts a task's delay short, but not its pause after a failure.
    fn hurry(&self, key: &Key) {
        self.change(key, |task| {
            task.map(|task| match task.stale_since {
                Some(_) => Task { due: task.due.min(Instant::now()), ..task },
                None => task,
            })
        });
    }

    /// Waits for a task that is due, and begins an attempt at it. The caller must end that.
    pub async fn next(&self, lane: Lane) -> Key {
        loop {
            let changed = self.changed.notified();
            let due = {
                let mut state = lock(&self.state);
                match state.waiting[lane as usize].first().cloned() {
                    Some((due, key)) if due <= Instant::now() => {
                        if let Some(task) = state.take(&key) {
                            state.put(key.clone(), Task { is_running: true, stale_since: None, ..task });
                        }
                        return key;
                    }
                    first => first.map(|(due, _)| due),
                }
            };
            match due {
                Some(due) => drop(tokio::time::timeout_at(due, changed).await),
                None => changed.await,
            }
        }
    }

    /// Ends an attempt, with the cause if it failed.
    pub fn conclude(&self, key: &Key, failure: Option<String>) {
        self.change(key, |task| {
            let mut task = Task { is_running: false, ..task? };
            let Progress { lags_since, failure: earlier } = task.progress.borrow().clone();
            let progress = match failure {
                None => Progress { lags_since: task.stale_since?, failure: None },
                Some(cause) => {
                    if earlier.is_none() {
                        tracing::warn!(
                            "the repository lags behind for {}, until this passes: {cause}",
                            key.1
                        );
                    }
                    let since = earlier.map_or_else(Instant::now, |(since, _)| since);
                    task.due = Instant::now() + since.elapsed().clamp(FIRST_PAUSE, LONGEST_PAUSE);
                    Progress { lags_since, failure: Some((since, cause)) }
                }
            };
            task.progress.send_replace(progress);
            Some(task)
        });
    }

    /// Ends an attempt that must wait for the task `first`, and so fails for as long as that does.
    pub fn postpone(&self, key: &Key, first: &Key) {
        self.hurry(first);
        let failure =
            lock(&self.state).tasks.get(first).and_then(|task| task.progress.borrow().failure.clone());
        self.change(key, |task| {
            let task = Task { is_running: false, due: Instant::now() + FIRST_PAUSE, ..task? };
            task.progress.send_modify(|progress| progress.failure = failure);
            Some(task)
        });
    }

    pub fn contains(&self, key: &Key) -> bool {
        lock(&self.state).tasks.contains_key(key)
    }

    /// How many records the repository lags behind for.
    pub fn len(&self) -> usize {
        lock(&self.state).tasks.len()
    }

    /// The age of the oldest change that the repository lacks.
    pub fn lag(&self) -> Duration {
        lock(&self.state).by_age.first().map_or(Duration::ZERO, |(since, _)| since.elapsed())
    }

    /// Has a record's changes up to `began` sent now, and waits for that. It gives up once the attempts have
    /// failed for `time_limit`; the task does not.
    pub async fn catch_up(&self, key: &Key, began: Instant, time_limit: Duration) -> Result<()> {
        let Some(mut progress) = lock(&self.state).tasks.get(key).map(|task| task.progress.subscribe())
        else {
            return Ok(());
        };
        loop {
            let Progress { lags_since, failure } = progress.borrow_and_update().clone();
            match failure {
                _ if lags_since > began => return Ok(()),
                Some((since, cause)) if began.max(since).elapsed() > time_limit => {
                    return Err(Error::NotStored(cause));
                }
                _ => self.hurry(key),
            }
            if progress.changed().await.is_err() {
                return Ok(());
            }
        }
    }

    /// The same for every change so far.
    pub async fn catch_up_all(&self, time_limit: Duration) -> Result<()> {
        let keys = Vec::from_iter(lock(&self.state).tasks.keys().cloned());
        keys.iter().for_each(|key| self.hurry(key));
        let (began, mut outcome) = (Instant::now(), Ok(()));
        for key in keys {
            // One that cannot be stored must not cost the others their wait.
            outcome = outcome.and(self.catch_up(&key, began, time_limit).await);
        }
        outcome
    }
}
