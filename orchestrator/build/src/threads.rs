//! A share of the threads that may block.
//!
//! The runtime has 512, and every pause and snapshot needs one. So work that a client or a registry can
//! hold up must not get them all.

use std::sync::Arc;

use tokio::sync::Semaphore;

pub(crate) struct Threads(Arc<Semaphore>);

impl Threads {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(Semaphore::new(count)))
    }

    /// Waits for a thread. Work that has begun keeps it to its end, even if the caller leaves.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let permit = self.0.clone().acquire_owned().await;
        aenv_common::blocking(move || {
            let _permit = permit;
            work()
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn abandoned_work_keeps_its_thread_until_it_ends() {
        let (threads, (release, held)) = (Threads::new(1), std::sync::mpsc::channel::<()>());
        assert!(threads.run(move || held.recv()).now_or_never().is_none());
        assert_eq!(threads.0.available_permits(), 0);
        drop(release);
        assert_eq!(threads.run(|| 7).await, 7);
    }
}
