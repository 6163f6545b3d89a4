//! The commands, and what several of them share.

mod attach;
mod auth;
mod bench;
mod build;
mod checkpoint;
mod compose;
mod context;
mod diff;
mod docker;
#[cfg(node)]
mod doctor;
mod download;
mod exec;
mod follow;
#[cfg(node)]
mod layer;
mod lifecycle;
mod list;
mod logs;
mod network_log;
#[cfg(node)]
mod node;
mod nodes;
mod recording;
mod repo;
mod snapshot;
mod start;
mod template;
mod transfer;
mod tree;
mod upload;
mod values;
mod volume;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};
use serde_json::json;

pub use self::follow::Interrupted;
use crate::client::{Api, Credentials, Refusal, Sandbox};
use crate::output;

const DEFAULT_LIFETIME_SECONDS: u32 = 300;
/// How long a sandbox that is in use lives on without another word from us.
const LEASE_SECONDS: u32 = 60;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
pub enum Command {
    /// Start a sandbox and open a shell in it
    Start(start::Start),
    /// Run a command in a new sandbox, then delete that
    Run(start::Run),
    /// Run a command in a sandbox
    Exec(exec::Exec),
    /// Open a shell in a sandbox, resuming it if it is paused
    #[command(visible_alias = "cn")]
    Connect(exec::Connect),
    /// List sandboxes
    #[command(visible_alias = "ls")]
    List(list::List),
    /// Pause sandboxes, keeping their memory and disks
    Pause(lifecycle::Pause),
    /// Resume paused sandboxes
    Resume(lifecycle::Resume),
    /// Set how long a sandbox runs on from now
    Timeout(lifecycle::Timeout),
    /// Delete sandboxes, running or paused
    #[command(visible_alias = "rm")]
    Delete(lifecycle::Delete),
    /// Copy a running sandbox, with its processes, and print the children's IDs
    Fork(lifecycle::Fork),
    /// Take, list, export and delete snapshots
    #[command(subcommand, visible_alias = "snap")]
    Snapshot(snapshot::Command),
    /// List, take and promote a sandbox's checkpoints
    #[command(subcommand, visible_alias = "checkpoints")]
    Checkpoint(checkpoint::Command),
    /// Put a sandbox back to a snapshot or a checkpoint, under the same ID
    Rewind(snapshot::Rewind),
    /// Show the files in which a snapshot or a checkpoint differs from another
    Diff(diff::Diff),
    /// Create, list, inspect and delete volumes
    #[command(subcommand, visible_alias = "volumes")]
    Volume(volume::Command),
    /// Make a template of an OCI image
    Pull(template::Pull),
    /// Make a template from a Dockerfile
    Build(build::Build),
    /// List, watch and delete templates
    #[command(subcommand, visible_alias = "templates")]
    Template(template::Command),
    /// Draw what descends from what, and the bytes that each adds
    Tree(tree::Tree),
    /// Print a sandbox's events and console
    Logs(logs::Logs),
    /// List what a sandbox has looked up and connected to, allowed or denied
    Contacts(network_log::Contacts),
    /// List, show and delete recordings of HTTP exchanges
    #[command(subcommand, visible_alias = "recordings")]
    Recording(recording::Command),
    /// Copy a file or a directory into a sandbox
    Upload(upload::Upload),
    /// Copy a file or a directory out of a sandbox or a snapshot
    Download(download::Download),
    /// Serve Docker's Engine API on a private socket, with sandboxes as containers
    Docker(docker::Docker),
    /// Check the repository, and collect its garbage
    #[command(subcommand)]
    Repo(repo::Command),
    /// List a cluster's nodes, and drain them
    #[command(subcommand, name = "node", visible_alias = "nodes")]
    Nodes(nodes::Command),
    /// Time creating, pausing, resuming, snapshotting and forking on the node
    Bench(bench::Bench),
    /// Save the URL and API key of a remote node
    Auth(auth::Auth),
    #[cfg(node)]
    #[command(flatten)]
    Node(node::Command),
    /// Look into OverlayBD layers
    #[cfg(node)]
    #[command(subcommand)]
    Layer(layer::Command),
    /// Print a shell's completion script
    #[command(alias = "completions")]
    Completion {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

impl Command {
    pub async fn run(self, data_dir: Option<&Path>) -> Result<ExitCode> {
        let api = || Api::new(&Credentials::find(data_dir)?);
        match self {
            Self::Start(command) => return command.run(&api()?).await,
            Self::Run(command) => return command.run(&api()?).await,
            Self::Exec(command) => return command.run(&api()?).await,
            Self::Connect(command) => return command.run(&api()?).await,
            Self::List(command) => command.run(&api()?).await?,
            Self::Pause(command) => return Ok(command.run(&api()?).await),
            Self::Resume(command) => return Ok(command.run(&api()?).await),
            Self::Timeout(command) => command.run(&api()?).await?,
            Self::Delete(command) => return Ok(command.run(&api()?).await),
            Self::Fork(command) => return command.run(&api()?).await,
            Self::Snapshot(command) => return command.run(&api()?).await,
            Self::Checkpoint(command) => command.run(&api()?).await?,
            Self::Rewind(command) => command.run(&api()?).await?,
            Self::Diff(command) => command.run(&api()?).await?,
            Self::Volume(command) => return command.run(&api()?).await,
            Self::Pull(command) => command.run(&api()?).await?,
            Self::Build(command) => command.run(&api()?).await?,
            Self::Template(command) => return command.run(&api()?).await,
            Self::Tree(command) => command.run(&api()?).await?,
            Self::Logs(command) => command.run(&api()?).await?,
            Self::Contacts(command) => command.run(&api()?).await?,
            Self::Recording(command) => return command.run(&api()?).await,
            Self::Upload(command) => command.run(&api()?).await?,
            Self::Download(command) => command.run(&api()?).await?,
            Self::Docker(command) => command.run(&api()?).await?,
            Self::Repo(command) => return command.run(&api()?).await,
            Self::Nodes(command) => return command.run(&api()?).await,
            Self::Bench(command) => return command.run(&api()?).await,
            Self::Auth(command) => command.run().await?,
            #[cfg(node)]
            Self::Node(command) => return command.run(data_dir).await,
            #[cfg(node)]
            Self::Layer(command) => return command.run(),
            Self::Completion { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut crate::Arguments::command(), "aenv", &mut script);
                output::line(String::from_utf8_lossy(&script))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The sandbox that `reference` means, resumed if it was paused.
async fn running_sandbox(api: &Api, reference: &str) -> Result<Sandbox> {
    let sandbox = api.sandbox(reference).await?;
    if sandbox.is_paused() { api.connect(&sandbox, DEFAULT_LIFETIME_SECONDS).await } else { Ok(sandbox) }
}

/// A sandbox's log and snapshots outlive it, and are then found only by its whole ID.
async fn id_even_if_gone(api: &Api, reference: String) -> Result<String> {
    match api.sandbox(&reference).await {
        Err(error) if Refusal::is_not_found(&error) => Ok(reference),
        found => Ok(found?.id),
    }
}

/// Keeps `sandbox` alive while `work` is done. Its lifetime is never shortened.
async fn keeping_alive<T>(api: &Api, sandbox: &Sandbox, work: impl Future<Output = T>) -> T {
    let renewing = async {
        loop {
            // If the sandbox is gone or out of reach, `work` finds out and says so.
            let _ = api.act(&sandbox.path("/refreshes"), &json!({ "duration": LEASE_SECONDS })).await;
            tokio::time::sleep(RENEWAL_INTERVAL).await;
        }
    };
    tokio::select! {
        done = work => done,
        never = renewing => never,
    }
}

/// Does `action` for each reference, going on past failures, and prints what it says it did.
async fn for_each(references: &[String], action: impl AsyncFn(&str) -> Result<String>) -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for reference in references {
        match action(reference).await {
            Ok(report) => output::tell(report),
            Err(error) => {
                output::complain(&error);
                code = ExitCode::FAILURE;
            }
        }
    }
    code
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::Arguments;

    #[test]
    fn agentenvs_spellings_are_accepted() {
        Arguments::command().debug_assert();
        for line in [
            "start --secure --timeout 60 -d base",
            "start --cold ubuntu --cpu-count 2 --mem 512 --disk-mb 2048",
            "start --cold ubuntu --cpu 2 --memory-mb 512 --disk-size-mb 2048",
            "exec abc ls -la /",
            "cn abc",
            "ls --output json",
            "rm abc",
            "resume abc --timeout 10",
            "timeout abc 600",
            "upload --user app abc here there",
            "download --user app --force abc there",
            "snap create abc --name good",
            "snap ls --sandbox-id abc --output table",
            "volume create data --size-mb 1024 --mode ro --from-volume other",
            "volume create --name data --image ubuntu",
            "start base --volume /mnt/a=data --volume /mnt/b=other",
            "pull ubuntu --name u --cpu 2 --memory 512 --start-cmd serve --probe 80 -d",
            "build Dockerfile --name app --user-image ubuntu",
            "templates ls --output json",
            "template watch app",
            "template rm app",
            "completion zsh",
        ] {
            let words = ["aenv"].into_iter().chain(line.split(' '));
            assert!(Arguments::try_parse_from(words).is_ok(), "{line}");
        }
    }
}
