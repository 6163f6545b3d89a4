//! Runs commands on a node's host, which is this machine or the emulated one.

use std::ffi::OsString;
use std::future::pending;
use std::path::Path;
use std::process::Stdio;

use rustix::process::Signal;
use tokio::io::{empty, sink, stderr, stdin, stdout};

use crate::emulated::{boot, shell};
use crate::error::{Context, Error, Result};
use crate::job::{Job, exit_code, pid_of};
use crate::{DataDir, Mode};

pub(crate) enum Host {
    Native,
    Emulated(DataDir),
}

impl Host {
    fn of(directory: &DataDir) -> Result<Self> {
        Ok(match directory.running()?.mode {
            Mode::Native => Self::Native,
            Mode::Emulated => Self::Emulated(directory.clone()),
        })
    }

    /// Runs `job` with its output on our standard error. It gets SIGTERM when `terminate` completes.
    pub async fn run_logged(&self, job: &Job, terminate: impl Future<Output = ()>) -> Result<u8> {
        if let Self::Emulated(directory) = self {
            return shell::run(directory, job, empty(), stderr(), stderr(), terminate).await;
        }
        let spawned = job.to_command().stdin(Stdio::null()).stdout(std::io::stderr()).spawn();
        let mut child = spawned.context(format_args!("start {}", job.program().display()))?;
        tokio::select! {
            _ = child.wait() => {}
            () = terminate => if let Some(pid) = pid_of(&child) {
                rustix::process::kill_process(pid, Signal::TERM).context("signal the server")?;
            }
        }
        child.wait().await.map(exit_code).context("wait for the server")
    }

    pub async fn read_to_string(&self, path: &Path) -> Result<String> {
        let Self::Emulated(directory) = self else {
            return std::fs::read_to_string(path).context(format_args!("read {}", path.display()));
        };
        let (mut text, mut complaint) = (Vec::new(), Vec::new());
        let job = Job::new(vec!["cat".into(), path.into()]);
        match shell::run(directory, &job, empty(), &mut text, &mut complaint, pending()).await? {
            0 => Ok(String::from_utf8_lossy(&text).into_owned()),
            _ => {
                Err(Error::Tool { program: "cat".into(), output: String::from_utf8_lossy(&complaint).into() })
            }
        }
    }

    async fn run_attached(&self, job: &Job) -> Result<u8> {
        match self {
            Self::Emulated(directory) => {
                shell::run(directory, job, stdin(), stdout(), stderr(), pending()).await
            }
            Self::Native => {
                let status = job.to_command().status().await;
                status.map(exit_code).context(format_args!("run {}", job.program().display()))
            }
        }
    }
}

/// Runs a command on the node's host with this process's standard streams, and returns its exit code.
pub async fn run_command(directory: &DataDir, command: Vec<OsString>) -> Result<u8> {
    Host::of(directory)?.run_attached(&Job::new(command)).await
}

/// Like [`run_command`] for a program of this machine, which is copied to an emulated host first.
pub async fn run_local_program(directory: &DataDir, command: Vec<OsString>) -> Result<u8> {
    let host = Host::of(directory)?;
    let mut job = Job::with_our_settings(command);
    if let Host::Native = host {
        return host.run_attached(&job).await;
    }
    let program = boot::relinked(job.program())?;
    let copy = OsString::from(format!("/tmp/program-{}", std::process::id()));
    let with_copy = |script: &str| vec!["sh".into(), "-c".into(), script.into(), copy.clone()];
    let upload = Job::new(with_copy(r#"cat >"$0" && chmod +x "$0""#));
    match shell::run(directory, &upload, program.as_slice(), sink(), stderr(), pending()).await? {
        0 => {}
        code => return Ok(code),
    }
    job.command.splice(..1, with_copy(r#""$0" "$@"; code=$?; rm "$0"; exit $code"#));
    host.run_attached(&job).await
}
