//! A command for a node's host, and how it ended.

use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use tokio::process::Command;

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
