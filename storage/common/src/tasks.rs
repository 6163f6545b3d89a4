//! Running work beside an asynchronous caller. A panic in the work becomes the caller's.

use tokio::runtime::{Handle, RuntimeFlavor};

/// Runs file I/O off the runtime's threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work).await).await
}

/// Runs file I/O that is quick as a rule, and saves the two wake-ups of [`blocking`]. If it is slow after all, other
/// tasks move to another thread, but the caller's own task waits as a whole.
pub fn briefly<T>(work: impl FnOnce() -> T) -> T {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::MultiThread => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// Runs `work` to its end, even if the returned future is dropped.
pub async fn to_the_end<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    joined(tokio::spawn(work).await).await
}

async fn joined<T>(result: Result<T, tokio::task::JoinError>) -> T {
    match result.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // Only a runtime that is shutting down cancels the task, and it drops this one next.
        Err(Err(_)) => std::future::pending().await,
    }
}
