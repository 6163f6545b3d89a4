//! Settings and habits that concern the whole VMM process.

#![allow(unsafe_code)]

use std::sync::mpsc;

use aenv_seccomp::Filter;
use rustix::thread::Pid;

use crate::error::{Context, Error};

/// Makes the process fit to be a VMM. Call it first, while there is one thread.
pub fn claim_process() {
    // Further arenas cost memory in every sandbox, and glibc reads /proc and /sys to manage them.
    // SAFETY: `mallopt` takes no pointers.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    // A page that cannot be fetched must end the process by SIGBUS. The standard library's handler makes a
    // call that seccomp forbids, which would pass for an attack.
    for signal in [libc::SIGBUS, libc::SIGSEGV] {
        // SAFETY: the default action installs no code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    // A guest must not run on with one of its threads gone.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("aenv-vmm: {panic}");
        exit_now(101)
    }));
}

/// A host that shuts down signals every process, and the server needs its guests in order to pause them.
pub(crate) fn leave_shutdown_to_the_server() {
    // SAFETY: ignoring a signal installs no code.
    unsafe { libc::signal(libc::SIGTERM, libc::SIG_IGN) };
}

/// Maps the program's pages, so that a start takes no page fault for its code. All VMMs share them.
pub(crate) fn map_own_code() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let (start, end) = (&raw const __executable_start, &raw const etext);
    // SAFETY: the linker puts these around the constants and the code, and the advice changes no contents.
    unsafe { libc::madvise(start.cast_mut().cast(), end.addr() - start.addr(), libc::MADV_POPULATE_READ) };
}

/// Has the scheduler run the calling thread as soon as it wakes. Otherwise, woken on the CPU of a vCPU that does not
/// halt, it waits out that vCPU's time slice for each request. Kernels before 6.12 ignore it.
pub(crate) fn take_short_slices() {
    let slice = std::time::Duration::from_micros(100);
    // SAFETY: the structure is integers.
    let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    attributes.size = size_of::<libc::sched_attr>() as u32;
    attributes.sched_nice = rustix::process::getpriority_process(None).unwrap_or(0);
    attributes.sched_runtime = slice.as_nanos() as u64;
    // SAFETY: the kernel reads one structure of the stated size.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}

/// Ends the process with one system call.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` takes no pointers and does not return.
    unsafe { libc::_exit(code) }
}

/// A new thread that is confining itself, while its maker goes on with other work.
pub(crate) struct Confining(mpsc::Receiver<Result<Pid, aenv_seccomp::Error>>);

impl Confining {
    /// Starts a thread that runs `first`, and then `work` under `filter`, for as long as the process lives.
    pub fn spawn(
        name: String,
        first: fn(),
        filter: Filter,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<Self, Error> {
        let (report, outcome) = mpsc::channel();
        let run = move || {
            first();
            let thread = rustix::thread::gettid();
            let confined = filter.apply().map(|()| thread);
            let is_confined = confined.is_ok();
            let _ = report.send(confined);
            if is_confined {
                work();
            }
        };
        std::thread::Builder::new().name(name).spawn(run).context("start a thread")?;
        Ok(Self(outcome))
    }

    /// Waits until the thread is confined, and returns its ID.
    pub fn wait(self) -> Result<Pid, Error> {
        Ok(self.0.recv().map_err(std::io::Error::other).context("start a thread")??)
    }
}
