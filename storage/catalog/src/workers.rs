//! Threads for work that may wait for the repository or the cluster.
//!
//! Local work runs on the runtime's blocking pool. This does not, so a repository that hangs cannot fill that pool.

use std::io;

use tokio::sync::{Semaphore, oneshot};

use crate::error::{Error, Result};

/// How many clients' requests may wait for the repository at once. Others queue, and hold no thread.
static REQUESTS: Semaphore = Semaphore::const_new(64);

/// Runs a client's work. Once it has begun it runs to its end, even if the future is dropped.
pub async fn remote<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let permit = REQUESTS.acquire().await;
    on_thread(move || (work(), permit).0).await
}

/// Runs work on a thread of its own, for which a runtime that shuts down does not wait.
pub async fn on_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (report, outcome) = oneshot::channel();
    let thread =
        std::thread::Builder::new().name("repository".into()).spawn(move || drop(report.send(work())));
    thread.map_err(Error::file("a thread for the repository"))?;
    outcome.await.map_err(io::Error::other).map_err(Error::file("a thread for the repository"))?
}
