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

#[cfg(test)]
#[cfg(node)]
mod tests {
    use aenv_test_support::reference;
    use clap::{Command, CommandFactory};

    fn section(command: &Command) -> String {
        if command.has_subcommands() {
            let shown =
                command.get_subcommands().filter(|one| !one.is_hide_set() && one.get_name() != "help");
            return shown.map(section).collect();
        }
        let name = command.get_bin_name().unwrap();
        let about = command.get_long_about().or(command.get_about()).unwrap().to_string();
        let aliases = command.get_visible_aliases().map(|alias| format!(" Also called `{alias}`."));
        let arguments = reference::arguments(command, |arg| !arg.is_global_set());
        format!(
            "\n## `{name}`\n\n{}.{}\n{arguments}",
            about.trim_end_matches('.'),
            String::from_iter(aliases)
        )
    }

    #[test]
    fn the_reference_is_up_to_date() {
        let mut aenv = super::Arguments::command();
        aenv.build();
        let globals = reference::arguments(&aenv, |_| true);
        let body = format!(
            "\n[The command line](cli.md) says what they have in common.\n{globals}{}",
            section(&aenv)
        );
        reference::assert_page("commands.md", "Commands", &body);
    }
}
