//! The background work of an archive: a task for each record of which the repository is out of date.
//!
//! A task tries until it succeeds, and goes again if the record changed meanwhile. A record that should be
//! in the repository is `stored` exactly when it has no task. The delay counts from the first change that is
//! unsent, so a record that never rests is sent too.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_common::describe;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore, oneshot, watch};
use tokio::time::{Instant, timeout_at};

use super::{Archive, Durability, Filing, Head, Inner, VOLUMES};
use crate::error::{Error, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Shared by all archives. Withdrawals are quick, and have their own so as not to wait behind uploads.
static UPLOADS: Semaphore = Semaphore::const_new(4);
static WITHDRAWALS: Semaphore = Semaphore::const_new(4);

struct Task {
    due: Instant,
    wake: Arc<Notify>,
    /// When the oldest change that the repository lacks was made.
    lags_since: Instant,
    /// When the record first changed after the task last looked.
    stale_since: Option<Instant>,
    /// Whether its last change was its removal.
    is_removal: bool,
    /// Whether its removal might not survive a power cut.
    has_unsynced_removal: bool,
    failure: Option<Failure>,
}

struct Failure {
    since: Instant,
    cause: String,
}

pub(super) struct Uploads {
    archive: Weak<Inner>,
    pub runtime: Handle,
    tasks: watch::Sender<HashMap<String, Task>>,
}

impl Uploads {
    pub fn new(archive: Weak<Inner>) -> Self {
        Self { archive, runtime: Handle::current(), tasks: watch::Sender::default() }
    }

    /// Changes a task without waking those who wait for one to end.
    fn with<T>(&self, id: &str, change: impl FnOnce(&mut Task) -> T) -> Option<T> {
        let mut result = None;
        self.tasks.send_if_modified(|tasks| {
            result = tasks.get_mut(id).map(change);
            false
        });
        result
    }

    fn schedule(&self, id: &str, delay: Duration, is_removal: bool) {
        let (now, due) = (Instant::now(), Instant::now() + delay);
        self.tasks.send_modify(|tasks| {
            let task = tasks.entry(id.to_owned()).or_insert_with(|| {
                let wake = Arc::new(Notify::new());
                self.runtime.spawn(work(self.archive.clone(), id.to_owned(), wake.clone()));
                Task {
                    due,
                    wake,
                    lags_since: now,
                    stale_since: None,
                    is_removal,
                    has_unsynced_removal: false,
                    failure: None,
                }
            });
            let is_waiting = task.stale_since.is_some() && !task.is_removal;
            (task.due, task.is_removal) = (if is_waiting { due.min(task.due) } else { due }, is_removal);
            task.stale_since.get_or_insert(now);
            task.has_unsynced_removal |= is_removal;
            task.wake.notify_one();
        });
    }

    /// Cuts a task's delay short, but not its pause after a failure.
    fn hurry(&self, id: &str) {
        self.with(id, |task| {
            if task.stale_since.is_some() {
                task.due = Instant::now();
                task.wake.notify_one();
            }
        });
    }

    /// Books an attempt's outcome, and says whether the task is over.
    fn conclude(&self, id: &str, outcome: Result<()>) -> bool {
        let mut is_over = true;
        self.tasks.send_modify(|tasks| {
            let Some(task) = tasks.get_mut(id) else { return };
            let earlier = task.failure.take();
            is_over = outcome.is_ok() && task.stale_since.is_none();
            task.lags_since = task.stale_since.filter(|_| outcome.is_ok()).unwrap_or(task.lags_since);
            if let Err(error) = outcome {
                let (since, cause) =
                    (earlier.as_ref().map_or_else(Instant::now, |old| old.since), describe(&error));
                if earlier.is_none() {
                    tracing::warn!("the repository lags behind for {id}, until this passes: {cause}");
                }
                task.due = Instant::now() + since.elapsed().clamp(FIRST_PAUSE, LONGEST_PAUSE);
                task.failure = Some(Failure { since, cause });
            }
            if is_over {
                tasks.remove(id);
            }
        });
        is_over
    }
}

/// Holds the archive only during an attempt, so that a node can close.
async fn work(archive: Weak<Inner>, id: String, wake: Arc<Notify>) -> Option<()> {
    loop {
        let due = archive.upgrade()?.uploads.with(&id, |task| task.due)?;
        if timeout_at(due, wake.notified()).await.is_ok() {
            continue;
        }
        let heir = archive.upgrade()?.awaited_heir(&id);
        if let Some(heir) = heir
            && let Err(error) = heir.catch_up(&id, Instant::now()).await
        {
            archive.upgrade()?.uploads.conclude(&id, Err(error));
            continue;
        }
        let is_upload = archive.upgrade()?.head(&id).is_some();
        let _permit = if is_upload { &UPLOADS } else { &WITHDRAWALS }.acquire().await;
        let (inner, subject) = (archive.upgrade()?, id.clone());
        // A record that has come back since its removal has a delay to wait out.
        let begin = |task: &mut Task| (task.due <= Instant::now()).then(|| task.stale_since = None);
        if inner.uploads.with(&id, begin)?.is_none() {
            continue;
        }
        let (report, outcome) = oneshot::channel();
        // A thread of its own, since a runtime that shuts down would wait for one of its pool.
        let thread = std::thread::Builder::new().name("upload".into()).spawn(move || {
            let _ = report.send(inner.mirror(&subject));
        });
        let failed = |_| Err(Error::NotStored(format!("the thread that uploads it failed: {thread:?}")));
        let outcome = outcome.await.unwrap_or_else(failed);
        if archive.upgrade()?.uploads.conclude(&id, outcome) {
            return Some(());
        }
    }
}

impl Inner {
    pub(super) fn is_for_repository(&self, id: &str) -> bool {
        self.store.remote_config().is_some()
            && self.head(id).is_some_and(|head| head.filing != Filing::LocalOnly)
    }

    pub(super) fn changed(&self, id: &str) {
        self.head(id).inspect(|head| self.will_change(id, head));
    }

    /// Comes before the change, or it would pass for stored until then. The caller has the ID's turn.
    pub(super) fn will_change(&self, id: &str, head: &Head) {
        if let Some(config) = self.store.remote_config().filter(|_| head.filing != Filing::LocalOnly) {
            self.uploads.schedule(id, config.upload_delay, false);
        }
    }

    pub(super) fn removed(&self, id: &str) {
        if self.store.remote_config().is_some() {
            self.uploads.schedule(id, Duration::ZERO, true);
        }
    }

    /// Makes an earlier removal durable, or a power cut could pass the old record off as the new one.
    /// As a rule the background has done it. The caller has the ID's turn.
    pub(super) fn settle_removal(&self, id: &str) -> Result<()> {
        if self.uploads.with(id, |task| task.has_unsynced_removal) == Some(true) {
            self.records.sync(id)?;
            self.uploads.with(id, |task| task.has_unsynced_removal = false);
        }
        Ok(())
    }
}

impl Archive {
    /// How many records the repository lags behind for.
    pub fn backlog(&self) -> usize {
        self.0.uploads.tasks.borrow().len()
    }

    /// The age of the oldest change that the repository lacks.
    pub fn lag(&self) -> Duration {
        self.0.uploads.tasks.borrow().values().map(|task| task.lags_since.elapsed()).max().unwrap_or_default()
    }

    pub fn durability(&self, id: &str) -> Durability {
        let is_stored = self.0.is_for_repository(id) && !self.0.uploads.tasks.borrow().contains_key(id);
        if is_stored { Durability::Stored } else { Durability::Local }
    }

    /// Has a record sent now, and waits for that. It gives up once the repository has been failing for as
    /// long as a read would wait; the upload does not.
    pub async fn wait_stored(&self, id: &str) -> Result<()> {
        self.catch_up(id, Instant::now()).await?;
        // Any other record may have been withdrawn, and then added again.
        while self.0.kind != VOLUMES && self.0.uploads.tasks.borrow().contains_key(id) {
            self.catch_up(id, Instant::now()).await?;
        }
        match self.0.head(id) {
            Some(_) if self.0.is_for_repository(id) => Ok(()),
            Some(_) => Err(Error::NotStored("it is kept on this node alone".into())),
            None => Err(Error::NotStored("it was resumed or deleted meanwhile".into())),
        }
    }

    /// The same for every change so far, removals too.
    pub async fn wait_all_stored(&self) -> Result<()> {
        let ids: Vec<String> = self.0.uploads.tasks.borrow().keys().cloned().collect();
        ids.iter().for_each(|id| self.0.uploads.hurry(id));
        let (began, mut outcome) = (Instant::now(), Ok(()));
        for id in ids {
            // One that cannot be stored must not cost the others their wait.
            outcome = outcome.and(self.catch_up(&id, began).await);
        }
        outcome
    }

    /// The same for the changes of one record up to `began`, even its removal.
    pub async fn catch_up(&self, id: &str, began: Instant) -> Result<()> {
        let Some(config) = self.0.store.remote_config() else { return Ok(()) };
        let mut tasks = self.0.uploads.tasks.subscribe();
        loop {
            self.0.uploads.hurry(id);
            match tasks.borrow().get(id) {
                None => return Ok(()),
                Some(task) if task.lags_since > began => return Ok(()),
                Some(Task { failure: Some(Failure { since, cause }), .. })
                    if began.max(*since).elapsed() > config.cache.deadline =>
                {
                    return Err(Error::NotStored(cause.clone()));
                }
                Some(_) => {}
            }
            let _ = tasks.changed().await;
        }
    }
}
