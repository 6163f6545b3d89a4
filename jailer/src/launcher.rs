//! Starting one program many times, jailed or not.

use std::cell::Cell;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

use crate::cgroup::Parents;
use crate::child::{self, Plan};
use crate::process::Reaper;
use crate::slots::Slots;
use crate::{Error, Limits, Process, failed};

/// Starts a program. It may be used from many threads at once.
pub struct Jailer {
    binary: PathBuf,
    dir: File,
    program: CString,
    jail: Option<Jail>,
    reaper: Reaper,
    slots: Slots,
}

struct Jail {
    empty_namespace: File,
    cgroups: Arc<Parents>,
}

impl Jailer {
    /// Starts `binary` in jails, which needs root.
    ///
    /// `node` names the cgroup that holds them, and is this node's alone. Whatever a crashed predecessor
    /// left in it is killed, but for the `spared` processes, which are to be [adopted](Self::adopt).
    pub fn jailed(binary: &Path, node: &str, spared: &[u32]) -> Result<Self, Error> {
        let launcher = Self::unconfined(binary)?;
        let empty_namespace =
            crate::root::empty_namespace().map_err(failed("make the jail's empty root, which needs root"))?;
        Ok(Self {
            jail: Some(Jail { empty_namespace, cgroups: Arc::new(Parents::create(node, spared)) }),
            ..launcher
        })
    }

    /// Starts `binary` as an ordinary child, without limits.
    pub fn unconfined(binary: &Path) -> Result<Self, Error> {
        let find = || -> io::Result<Self> {
            let binary = binary.canonicalize()?;
            let (dir, name) = binary.parent().zip(binary.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
            let (dir, program) = (File::open(dir)?, CString::new(name.as_bytes())?);
            Ok(Self {
                slots: Slots::reserve(dir.as_fd())?,
                binary,
                dir,
                program,
                jail: None,
                reaper: Reaper::start()?,
            })
        };
        find().map_err(failed(format_args!("find {}", binary.display())))
    }

    /// Takes charge of a process that a predecessor started. How it ends will not be known.
    pub fn adopt(&self, pid: u32, pidfd: impl Into<Arc<OwnedFd>>) -> Process {
        let cgroup = self.jail.as_ref().and_then(|jail| jail.cgroups.spared(pid));
        Process::new(pid, pidfd.into(), cgroup, self.reaper.clone())
    }

    /// Starts the program with these as its standard input, output and error, and no other descriptor.
    pub fn spawn(&self, stdio: [BorrowedFd<'_>; 3], limits: &Limits) -> Result<Process, Error> {
        let cgroup = self.jail.as_ref().map(|jail| jail.cgroups.child(limits)).transpose()?;
        let entrance = cgroup.as_ref().map(|cgroup| cgroup.entrance()).transpose()?.unwrap_or_default();
        let stdio = stdio.map(|fd| self.slots.lower(fd));
        let tasks = Vec::from_iter(entrance.v1.iter().map(|file| self.slots.lower(file.as_fd())));
        let (stdio, tasks) =
            (stdio.each_ref().map(AsFd::as_fd), Vec::from_iter(tasks.iter().map(AsFd::as_fd)));
        let jail = (self.jail.as_ref())
            .map(|jail| child::Jail { empty_namespace: jail.empty_namespace.as_fd(), cgroups: &tasks });
        let (pid, failure) = (Cell::new(0), Cell::new(None));
        let plan = Plan { dir: self.dir.as_fd(), program: &self.program, stdio, jail, pid, failure };
        let binary = self.binary.display();
        let pidfd = crate::clone::start(&plan, entrance.v2.as_ref().map(File::as_fd))
            .map_err(failed(format_args!("start {binary}")))?;
        let process = Process::new(plan.pid.get() as u32, pidfd.into(), cgroup, self.reaper.clone());
        match plan.failure.get() {
            Some((step, errno)) => Err(failed::<Errno>(format_args!("start {binary}: cannot {step}"))(errno)),
            None => Ok(process),
        }
    }
}
