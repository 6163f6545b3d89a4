//! Locks and threads.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;

/// Locks data that no holder leaves half-changed, so that one panic does not spread.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How many processors this process may use.
pub fn processors() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    *COUNT
}

/// Does `work` for each item on up to `threads` threads, and gives the results in order. After a
/// failure no more items are begun.
pub fn in_parallel<T: Send, R: Send, E: Send>(
    items: impl IntoIterator<Item = T>,
    threads: usize,
    work: impl Fn(T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let items: Vec<T> = items.into_iter().collect();
    let threads = threads.min(items.len());
    let (queue, results) = (Mutex::new(items.into_iter().enumerate()), Mutex::new(Vec::new()));
    let next = || lock(&queue).next();
    let drain = || {
        while let Some((place, item)) = next() {
            let result = work(item);
            if result.is_err() {
                lock(&queue).by_ref().for_each(drop);
            }
            lock(&results).push((place, result));
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // Without another thread, the others do its share.
            let _ = thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
    let mut results = std::mem::take(&mut *lock(&results));
    results.sort_by_key(|(place, _)| *place);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Does `work` on a thread that ends with it, so that no other work inherits its namespaces or capabilities.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
