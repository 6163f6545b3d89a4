//! `aenv`: the command line. Its client commands build anywhere; those that manage a node need Linux.

#[cfg(target_os = "linux")]
mod layer;
#[cfg(target_os = "linux")]
mod node;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Linux microVM sandboxes that start, pause, snapshot and fork in milliseconds.
#[derive(Parser)]
#[command(name = "aenv", version)]
struct Arguments {
    /// The local node's directory [default: ~/.local/share/aenv]
    #[arg(long, global = true, env = "AENV_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    Node(node::Command),
    /// Look into OverlayBD layers
    #[cfg(target_os = "linux")]
    #[command(subcommand)]
    Layer(layer::Command),
}

async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    match arguments.command {
        #[cfg(target_os = "linux")]
        Command::Node(command) => command.run(arguments.data_dir.as_deref()).await,
        #[cfg(target_os = "linux")]
        Command::Layer(command) => command.run(),
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build().map(|runtime| {
        let outcome = runtime.block_on(run(arguments));
        // A read of standard input cannot be cancelled, and must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| Err(error.into())).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
