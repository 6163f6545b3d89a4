//! A started process, known by its pidfd so that no signal can reach a successor to its PID.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, mpsc};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{
    Gid, Pid, Resource, Rlimit, Signal, Uid, WaitId, WaitIdOptions, getgid, getuid, pidfd_send_signal,
    prlimit, waitid,
};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use crate::cgroup::Cgroup;
use crate::{Error, FIRST_UID, Limits, failed};

/// A child, or an adopted process. Its descriptor becomes readable when it ends. Dropping it kills it, and clears up after it.
pub struct Process {
    pid: u32,
    pidfd: Arc<OwnedFd>,
    cgroup: Option<Cgroup>,
    status: Option<ExitStatus>,
    reaper: Reaper,
}

impl Process {
    pub(crate) fn new(pid: u32, pidfd: Arc<OwnedFd>, cgroup: Option<Cgroup>, reaper: Reaper) -> Self {
        Self { pid, pidfd, cgroup, status: None, reaper }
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

    /// Bounds the size of each file that it writes.
    pub fn limit_file_size(&self, bytes: u64) -> Result<(), Error> {
        let limit = Rlimit { current: Some(bytes), maximum: Some(bytes) };
        let lower = || prlimit(Pid::from_raw(self.pid as i32), Resource::Fsize, limit).map(drop);
        match lower() {
            // Without `CAP_SYS_RESOURCE`, as in most containers, only a process's own user may.
            Err(Errno::PERM) if self.cgroup.is_some() => with_real_id(FIRST_UID + self.pid, lower),
            outcome => outcome,
        }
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

    /// Stops all its threads, or lets them go on.
    pub fn set_stopped(&self, is_stopped: bool) {
        let _ = pidfd_send_signal(&self.pidfd, if is_stopped { Signal::STOP } else { Signal::CONT });
    }

    /// The descriptor that becomes readable when it ends.
    pub fn pidfd(&self) -> Arc<OwnedFd> {
        self.pidfd.clone()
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

/// Does `work` with another real uid and gid, on this thread alone. Its effective ones, and so all its
/// rights, stay.
fn with_real_id(id: u32, work: impl FnOnce() -> Result<(), Errno>) -> Result<(), Errno> {
    let take = |uid, gid| set_thread_res_gid(gid, None, None).and(set_thread_res_uid(uid, None, None));
    let own = (getuid(), getgid());
    let outcome = take(Uid::from_raw(id), Gid::from_raw(id)).and_then(|()| work());
    take(own.0, own.1).and(outcome)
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
