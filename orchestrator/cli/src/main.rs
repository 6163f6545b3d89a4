//! `aenv`: the command line. Its client commands build anywhere; those that manage a node need x86-64 Linux.
//!
//! Standard output carries only what a script would want: IDs, data and a command's own output.

mod client;
mod commands;
mod output;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// What a shell reports for a program that SIGPIPE ended.
const BROKEN_PIPE: u8 = 141;

/// Linux microVM sandboxes that start, pause, snapshot and fork in milliseconds.
///
/// Wherever a command takes an ID, any prefix that is unique will do.
#[derive(Parser)]
#[command(name = "aenv", version)]
struct Arguments {
    /// The local node's directory [default: ~/.local/share/aenv]
    #[arg(long, global = true, env = "AENV_DATA_DIR", value_name = "DIR", display_order = 100)]
    data_dir: Option<PathBuf>,
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let Arguments { data_dir, command } = Arguments::parse();
    let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build().map(|runtime| {
        let outcome = runtime.block_on(command.run(data_dir.as_deref()));
        // A read of standard input cannot be cancelled, and must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    match outcome.unwrap_or_else(|error| Err(error.into())) {
        Ok(code) => code,
        Err(ref error) if let Some(commands::Interrupted(code)) = error.downcast_ref() => (*code).into(),
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => {
            BROKEN_PIPE.into()
        }
        Err(error) => {
            output::complain(&error);
            ExitCode::FAILURE
        }
    }
}
