//! Runs commands on a node's host, which is this machine or the emulated one.

use std::ffi::OsString;
use std::future::pending;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};

use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};
use tokio::io::{empty, sink, stderr, stdin, stdout};
use tokio::process::Command;

use crate::emulated::{boot, shell};
use crate::error::{Context, Error, Result};
use crate::{DataDir, Mode};

/// A command, and the variables that it gets on top of its host's.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Job {
    pub command: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
}

impl Job {
    pub fn new(command: Vec<OsString>) -> Self {
        Self { command, variables: Vec::new() }
    }

    /// With this process's `AENV_*`, `AWS_*` and `RUST_*` variables.
    pub fn with_our_settings(command: Vec<OsString>) -> Self {
        let is_setting =
            |name: &[u8]| [&b"AENV_"[..], b"AWS_", b"RUST_"].iter().any(|prefix| name.starts_with(prefix));
        let variables = std::env::vars_os().filter(|(name, _)| is_setting(name.as_encoded_bytes())).collect();
        Self { command, variables }
    }

    pub fn program(&self) -> &Path {
        self.command.first().map_or(Path::new(""), Path::new)
    }

    pub fn to_command(&self) -> Command {
        let mut command = Command::new(self.program());
        command.args(self.command.iter().skip(1)).envs(self.variables.iter().cloned());
        command
    }
}

/// A status as a shell reports it.
pub(crate) fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).map_or(u8::MAX, |code| code as u8)
}

pub(crate) fn pid_of(child: &tokio::process::Child) -> Option<Pid> {
    Pid::from_raw(child.id()?.try_into().ok()?)
}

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
