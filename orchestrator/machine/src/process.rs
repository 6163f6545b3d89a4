//! A VMM's process. It is killed when the last handle goes, and is always reaped.

use std::any::Any;
use std::fs::File;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_common::lock;
use aenv_jailer::Limits;
use tokio::sync::watch;

use crate::reactor::WatchedProcess;

/// How long the console is given to yield a dead VMM's last words.
const LAST_WORDS: Duration = Duration::from_millis(200);

/// What is known of a process that has gone.
#[derive(Clone, Default)]
pub struct Remains {
    pub status: Option<ExitStatus>,
    /// Why the server or the kernel ended it.
    pub why_ended: Option<String>,
}

#[derive(Clone)]
pub struct Process(Arc<Handle>);

struct Handle {
    pid: u32,
    live: Arc<Mutex<Option<Live>>>,
    remains: watch::Receiver<Option<Remains>>,
}

struct Live {
    child: aenv_jailer::Process,
    limits: Limits,
    why_ended: Option<String>,
    in_use: Vec<Box<dyn Any + Send>>,
    /// Whether the server waits for an answer from it.
    is_awaited: bool,
    is_stopped: bool,
}

impl Drop for Handle {
    fn drop(&mut self) {
        lock(&self.live).iter().for_each(|live| live.child.kill());
    }
}

impl Process {
    pub fn supervise(
        child: aenv_jailer::Process,
        pidfd: WatchedProcess,
        limits: Limits,
        console: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let pid = child.pid();
        let (why_ended, in_use, is_awaited, is_stopped) = Default::default();
        let live =
            Arc::new(Mutex::new(Some(Live { child, limits, why_ended, in_use, is_awaited, is_stopped })));
        let (report, remains) = watch::channel(None);
        let process = Self(Arc::new(Handle { pid, live: live.clone(), remains }));
        let console = tokio::spawn(console);
        tokio::spawn(async move {
            let _ = pidfd.readable().await;
            drop(pidfd);
            let _ = tokio::time::timeout(LAST_WORDS, console).await;
            // Removing a cgroup and letting go of devices may block.
            let cleared = tokio::task::spawn_blocking(move || {
                let live = lock(&live).take();
                live.map(Live::clear_up)
            });
            let cleared = cleared.await;
            report.send_replace(Some(cleared.ok().flatten().unwrap_or_default()));
        });
        process
    }

    pub fn pid(&self) -> u32 {
        self.0.pid
    }

    fn if_live(&self, act: impl FnOnce(&mut Live)) {
        if let Some(live) = lock(&self.0.live).as_mut() {
            act(live);
        }
    }

    /// Keeps something that the process uses until the process is gone.
    pub fn hold(&self, resource: impl Any + Send) {
        self.if_live(|live| live.in_use.push(Box::new(resource)));
    }

    /// Raises its memory limit for as long as the result is kept.
    pub fn allow_more(&self, bytes: u64) -> Allowance {
        self.if_live(|live| live.set_memory_limit(live.limits.memory_bytes + bytes));
        Allowance { live: Arc::downgrade(&self.0.live), bytes }
    }

    pub fn limit_file_size(&self, bytes: u64) {
        static WARNING: std::sync::Once = std::sync::Once::new();
        self.if_live(|live| {
            if let Err(error) = live.child.limit_file_size(bytes) {
                WARNING.call_once(|| tracing::warn!("{error}"));
            }
        });
    }

    /// Its `pagemap`, opened without the right to learn physical addresses from it.
    pub fn open_pagemap(&self) -> std::io::Result<File> {
        use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
        let open = || {
            let mut sets = capabilities(None)?;
            sets.effective.remove(CapabilitySet::SYS_ADMIN);
            set_capabilities(None, sets)?;
            File::open(format!("/proc/{}/pagemap", self.pid()))
        };
        aenv_common::on_own_thread(open)?
    }

    pub fn brake(&self) -> Brake {
        Brake(Arc::downgrade(&self.0.live))
    }

    /// A process whose answer is awaited runs, whatever its brake says.
    pub fn set_awaited(&self, is_awaited: bool) {
        self.if_live(|live| {
            live.set_stopped(false);
            live.is_awaited = is_awaited;
        });
    }

    pub fn kill(&self) {
        self.if_live(|live| live.child.kill());
    }

    /// Kills it, and keeps the reason for whoever asks why it ended.
    pub fn end(&self, why: impl ToString) {
        self.if_live(|live| live.why_ended = live.why_ended.take().or(Some(why.to_string())));
        self.kill();
    }

    pub fn is_gone(&self) -> bool {
        self.0.remains.borrow().is_some()
    }

    pub async fn gone(&self) -> Remains {
        let mut remains = self.0.remains.clone();
        remains.wait_for(Option::is_some).await.ok().and_then(|remains| remains.clone()).unwrap_or_default()
    }
}

/// Stops a VMM by a signal, which takes effect at once however busy the host is. Any request releases it.
#[derive(Clone)]
pub struct Brake(Weak<Mutex<Option<Live>>>);

impl Brake {
    /// Whether the VMM has ended, and all have let go of it.
    pub fn is_gone(&self) -> bool {
        self.0.strong_count() == 0
    }

    /// Stops the VMM unless it is at work on a request, or lets it go on.
    pub fn set(&self, is_on: bool) {
        if let Some(live) = self.0.upgrade()
            && let Some(live) = lock(&live).as_mut()
        {
            live.set_stopped(is_on && !live.is_awaited);
        }
    }
}

impl Live {
    fn set_stopped(&mut self, is_stopped: bool) {
        if std::mem::replace(&mut self.is_stopped, is_stopped) != is_stopped {
            self.child.set_stopped(is_stopped);
        }
    }

    fn set_memory_limit(&mut self, bytes: u64) {
        self.limits.memory_bytes = bytes;
        if let Err(error) = self.child.set_limits(&self.limits) {
            tracing::warn!("cannot change a VMM's memory limit: {error}");
        }
    }

    fn clear_up(mut self) -> Remains {
        let out_of_memory = || self.child.ran_out_of_memory().then(|| "it ran out of memory".into());
        let why_ended = self.why_ended.take().or_else(out_of_memory);
        // Its files are named after its PID, which is free once it has been reaped.
        self.in_use.clear();
        Remains { status: self.child.reap(), why_ended }
    }
}

/// Room in a VMM's cgroup for memory that it filled for others.
pub struct Allowance {
    live: Weak<Mutex<Option<Live>>>,
    bytes: u64,
}

impl Drop for Allowance {
    fn drop(&mut self) {
        if let Some(live) = self.live.upgrade()
            && let Some(live) = lock(&live).as_mut()
        {
            live.set_memory_limit(live.limits.memory_bytes - self.bytes);
        }
    }
}
