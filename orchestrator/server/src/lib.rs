//! `aenv-server`: a node, or a cluster's gateway.

mod cluster;
mod config_file;
mod egress;
mod front;
mod gateway;
mod guest_images;
mod mount_point;
mod node;
mod repository;
mod settings;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use aenv_common::describe;
pub use aenv_sandbox::{HostLimit, host_limits};
use anyhow::{Context, Result};
use clap::CommandFactory;

/// The command lines of a node and of a gateway, for their manual pages.
pub fn command() -> clap::Command {
    let gateway = gateway::GatewaySettings::command().name("gateway");
    settings::Settings::command().mut_subcommand("gateway", |_| gateway)
}

/// The program.
pub fn main() -> ExitCode {
    // A node runs this very program as its egress gateway, which must give up root before it has threads.
    if std::env::args_os().nth(1).is_some_and(|word| word == "egress") {
        aenv_egress::main()
    } else {
        serve()
    }
}

#[tokio::main]
async fn serve() -> ExitCode {
    aenv_common::allocator::give_back_freed_memory();
    let Err(error) = run(std::env::args_os().collect()).await else { return ExitCode::SUCCESS };
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        usage.exit();
    }
    complain(&error);
    ExitCode::FAILURE
}

async fn run(mut arguments: Vec<OsString>) -> Result<()> {
    if arguments.get(1).is_some_and(|word| word == "gateway") {
        arguments.splice(..2, ["aenv-server gateway".into()]);
        let Some(settings) = config_file::read(gateway::FILE, arguments)? else { return Ok(()) };
        return gateway::run(settings).await;
    }
    let Some(settings) = config_file::read(settings::FILE, arguments)? else { return Ok(()) };
    node::run(settings).await
}

fn sibling(program: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe().context("cannot find the server's own binary")?.with_file_name(program))
}

fn complain(error: &anyhow::Error) {
    eprintln!("aenv-server: {}", describe(&**error));
}
