//! Gives the host back the memory that a long-lived process has freed.
//!
//! Left alone, glibc keeps its peak: megabytes at the end of each thread's arena once a large buffer has been
//! freed, and every free page that lies below a live allocation. The storage process does without this:
//! its memory is locked, and the kernel refuses to drop locked pages.

/// From now on, for as long as the process runs. Other C libraries need no help.
pub fn give_back_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::STARTED.call_once(glibc::start);
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
mod glibc {
    use std::sync::Once;
    use std::thread;
    use std::time::Duration;

    /// Larger allocations are mappings of their own. The buffers of a stream stay below this.
    const MAPPED_FROM: libc::c_int = 1 << 20;
    /// What an arena may keep at its end.
    const KEPT_AT_END: libc::c_int = 512 << 10;
    const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

    pub static STARTED: Once = Once::new();

    pub fn start() {
        // SAFETY: these take no pointers. glibc itself raises both thresholds while other threads allocate,
        // until they have been set.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, MAPPED_FROM);
            libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_AT_END);
        }
        // A process that cannot have this thread only keeps more.
        let _ = thread::Builder::new().name("sweeper".into()).spawn(|| {
            loop {
                thread::sleep(SWEEP_INTERVAL);
                // SAFETY: it locks each arena, and touches only what is free.
                unsafe { libc::malloc_trim(0) };
            }
        });
    }
}
