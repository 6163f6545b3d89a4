//! `aenv exec` and `aenv connect`.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;

use super::attach::{self, Interruptions};
use super::{keeping_alive, running_sandbox, values};
use crate::client::{Api, Invocation, Sandbox};

/// Images such as Alpine have no bash.
const LOGIN_SHELL: &str = "if [ -x /bin/bash ]; then exec /bin/bash -l; else exec /bin/sh -l; fi";

/// As whom and where a command runs.
#[derive(Args)]
pub struct Session {
    /// The account, by name or number [default: the template's]
    #[arg(short, long)]
    user: Option<String>,
    /// The working directory [default: the template's, or the account's home]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
}

#[derive(Args)]
pub struct CommandLine {
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// The program and its arguments; no shell interprets them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl CommandLine {
    pub fn shell() -> Self {
        Self {
            tty: attach::is_interactive(),
            command: ["/bin/sh", "-c", LOGIN_SHELL].map(String::from).into(),
        }
    }
}

impl Session {
    pub async fn run(
        self,
        api: &Api,
        sandbox: &Sandbox,
        CommandLine { tty, command }: CommandLine,
        mut variables: BTreeMap<String, String>,
        interruptions: &mut Interruptions,
    ) -> Result<ExitCode> {
        let terminal = tty
            .then(|| attach::terminal_size().context("--tty needs a terminal on standard input"))
            .transpose()?;
        if tty {
            // The guest may know no other terminal and have no other locale.
            for (name, value) in [("TERM", "xterm-256color"), ("LANG", "C.UTF-8")] {
                variables.entry(name.into()).or_insert(value.into());
            }
        }
        let invocation =
            Invocation { command, variables, directory: self.workdir, terminal, has_input: true };
        let guest = api.guest(sandbox, self.user);
        keeping_alive(api, sandbox, attach::run(&guest, invocation, interruptions)).await.map(ExitCode::from)
    }
}

#[derive(Args)]
pub struct Exec {
    /// The sandbox's ID
    sandbox: String,
    #[command(flatten)]
    session: Session,
    /// Set a variable for the command
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::pair)]
    env: Vec<(String, String)>,
    #[command(flatten)]
    command_line: CommandLine,
}

impl Exec {
    pub async fn run(self, api: &Api) -> Result<ExitCode> {
        let sandbox = running_sandbox(api, &self.sandbox).await?;
        let variables = self.env.into_iter().collect();
        self.session.run(api, &sandbox, self.command_line, variables, &mut Interruptions::catch()?).await
    }
}

#[derive(Args)]
pub struct Connect {
    /// The sandbox's ID
    sandbox: String,
    #[command(flatten)]
    session: Session,
}

impl Connect {
    pub async fn run(self, api: &Api) -> Result<ExitCode> {
        let sandbox = running_sandbox(api, &self.sandbox).await?;
        self.session
            .run(api, &sandbox, CommandLine::shell(), BTreeMap::new(), &mut Interruptions::catch()?)
            .await
    }
}
