//! Gives the host back the memory that a long-lived process has freed.
//!
//! Left alone, glibc keeps its peak: megabytes at the end of each thread's arena once a large buffer has been
//! freed, and every free page that lies below a live allocation.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::mm::{MlockAllFlags, mlockall};

static IS_LOCKED: AtomicBool = AtomicBool::new(false);

/// Keeps every page that the process touches in RAM, until it has been freed.
pub fn lock_memory() {
    let is_locked = mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT).is_ok();
    IS_LOCKED.store(is_locked, Ordering::Relaxed);
}

/// From now on, for as long as the process runs. Other C libraries need no help.
pub fn give_back_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::STARTED.call_once(glibc::start);
}

/// Makes all threads allocate from one arena, the only one whose end a sweep can give back. It is for a process
/// whose many threads seldom allocate, and must come before they start.
pub fn use_one_arena() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::use_one_arena();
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
                sweep();
            }
        });
    }

    pub fn use_one_arena() {
        // SAFETY: it takes no pointers.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }

    fn sweep() {
        // The kernel refuses to drop locked pages.
        let was_locked = super::IS_LOCKED.load(super::Ordering::Relaxed) && rustix::mm::munlockall().is_ok();
        // SAFETY: it locks each arena, and touches only what is free.
        unsafe { libc::malloc_trim(0) };
        if was_locked {
            super::lock_memory();
        }
    }

    #[test]
    fn a_process_with_locked_memory_gives_back_what_it_has_freed() {
        let mebibytes = |name: &str| {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
        };
        super::lock_memory();
        let mut blocks = Vec::from_iter((0..4096).map(|_| std::hint::black_box(vec![1u8; 32 << 10])));
        // Those that stay keep the heap from shrinking at its end.
        let mut count = 0;
        blocks.retain(|_| (count % 64 == 63, count += 1).0);
        let before = mebibytes("RssAnon:");
        sweep();
        assert!(before - mebibytes("RssAnon:") > 100 && mebibytes("VmLck:") > 0, "it needs CAP_IPC_LOCK");
    }
}
