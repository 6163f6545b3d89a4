//! A started process, known by its pidfd so that no signal can reach a successor to its PID.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, mpsc};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, pidfd_send_signal, prlimit, waitid,
};

use crate::cgroup::Cgroup;
use crate::{Error, Limits, failed};

/// A child, or an adopted process. Its descriptor becomes readable when it ends. Dropping it kills it, and clears up after it.
pub struct Process {
    pid: u32,
    pidfd: Arc<OwnedFd>,
    cgroup: Option<Cgroup>,
    status: Option<ExitStatus>,
    reaper: Reaper,
}

impl Process {
    pub(crate) fn new(pid: u32, pidfd: OwnedFd, cgroup: Option<Cgroup>, reaper: Reaper) -> Self {
        Self { pid, pidfd: Arc::new(pidfd), cgroup, status: None, reaper }
    }

    /// Its PID on the host.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Changes its bounds, if it is jailed.
    pub fn set_limits(&self, limits: &Limits) -> Result<(), Error> {
        self.cgroup.as_ref().map_or(Ok(()), |cgroup| cgroup.set(limits))
    }

    /// Its bound on memory, if it has one.
    pub fn memory_limit(&self) -> Option<u64> {
        self.cgroup.as_ref()?.memory_limit()
    }

    /// Bounds the size of each file that it writes. For a jailed process this needs `CAP_SYS_RESOURCE`.
    pub fn limit_file_size(&self, bytes: u64) -> Result<(), Error> {
        let limit = Rlimit { current: Some(bytes), maximum: Some(bytes) };
        prlimit(Pid::from_raw(self.pid as i32), Resource::Fsize, limit)
            .map(drop)
            .map_err(failed("bound a VMM's files"))
    }

    /// Clears up after a process that has ended, at once, and says how it did if that is known.
    pub fn reap(mut self) -> Option<ExitStatus> {
        let status = self.try_wait().ok().flatten();
        self.cgroup = None;
        status
    }

    /// Sends it `SIGKILL`. In a jail that ends its children too.
    pub fn kill(&self) {
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// How it ended, if it has. For an adopted process this is an error.
    fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        if self.status.is_none()
            && let Some(end) =
                waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG)?
        {
            let raw = end.terminating_signal().unwrap_or_else(|| end.exit_status().unwrap_or(0) << 8);
            self.status = Some(ExitStatus::from_raw(raw));
        }
        Ok(self.status)
    }

    /// Whether the kernel has killed in its cgroup for lack of memory.
    pub fn ran_out_of_memory(&self) -> bool {
        self.cgroup.as_ref().is_some_and(Cgroup::ran_out_of_memory)
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl AsRawFd for Process {
    fn as_raw_fd(&self) -> RawFd {
        self.pidfd.as_raw_fd()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // One that has been waited for needs only its cgroup removed, which dropping that does.
        if self.status.is_none() {
            self.kill();
            let _ = self.reaper.0.send((self.pidfd.clone(), self.cgroup.take()));
        }
    }
}

/// A thread that waits for dropped processes, since tearing a guest down takes a while.
#[derive(Clone)]
pub(crate) struct Reaper(mpsc::Sender<(Arc<OwnedFd>, Option<Cgroup>)>);

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let (sender, dying) = mpsc::channel::<(Arc<OwnedFd>, _)>();
        std::thread::Builder::new().name("reaper".into()).spawn(move || {
            for (pidfd, cgroup) in dying {
                // An adopted process cannot be waited for, only watched.
                let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], None));
                let _ = waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED);
                drop(cgroup);
            }
        })?;
        Ok(Self(sender))
    }
}
