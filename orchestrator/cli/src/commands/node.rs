//! The commands that manage a node on this machine.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aenv_node::{DataDir, GuestImages, Mode, RunningNode, UpOptions};
use anyhow::{Context, Result};
use clap::{Args, CommandFactory, Subcommand, ValueEnum};

#[derive(Subcommand)]
pub enum Command {
    /// Start a local node in the background
    Up(Up),
    /// Pause the local node's sandboxes and stop it
    Down,
    /// Replace the local node's server, as after an upgrade; its sandboxes run on
    Restart,
    /// Print the `export` lines that point the E2B SDKs at the local node
    Env,
    /// Say what this host can do, and how to repair what it cannot
    Doctor(super::doctor::Doctor),
    /// Look inside the local node
    #[command(subcommand)]
    Debug(Debug),
    #[command(subcommand, hide = true)]
    Internal(Internal),
}

#[derive(Args)]
pub struct Up {
    /// The API's port; sandbox traffic is served on it and the next. 0 picks free ones [default: 8000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(..65535))]
    port: Option<u16>,
    /// Where the server runs [default: natively where KVM works]
    #[arg(long, env = "AENV_NODE_MODE", ignore_case = true)]
    mode: Option<ModeName>,
    /// Sandboxes' kernel [default: Debian's cloud kernel]
    #[arg(long, env = "AENV_KERNEL", value_name = "ELF")]
    kernel: Option<PathBuf>,
    /// An emulated node's memory, in GiB or as in 1536MiB
    #[arg(long, value_name = "SIZE", default_value = "6", value_parser = super::values::node_memory)]
    node_memory: u32,
    /// Run an emulated node that nothing can leave
    #[arg(long)]
    offline: bool,
    /// Listen on every address of this machine, and not only on its loopback
    #[arg(long)]
    expose: bool,
    /// Start only the node's host, for `aenv debug`
    #[arg(long)]
    no_server: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum ModeName {
    Native,
    Emulated,
}

#[derive(Subcommand)]
pub enum Debug {
    /// Run a command on the node's host, emulated or not
    Shell {
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Run a program of this machine on the node's host, with your AENV_* and RUST_* variables
    Run {
        #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
        command: Vec<OsString>,
    },
    /// Make sandboxes' kernel, initramfs and base disk, and print their paths as JSON
    Images {
        /// Make the emulated node's images too
        #[arg(long)]
        node: bool,
    },
}

/// The processes that `aenv up` starts, and what packaging needs.
#[derive(Subcommand)]
pub enum Internal {
    Supervise,
    Agent,
    /// Write the manual pages into a directory
    Man {
        directory: PathBuf,
    },
}

impl Command {
    pub async fn run(self, data_dir: Option<&Path>) -> Result<ExitCode> {
        let directory = DataDir::new(data_dir)?;
        match self {
            Self::Up(up) => up.run(&directory, data_dir.is_some())?,
            Self::Down if aenv_node::down(&directory)? => eprintln!("The node has stopped."),
            Self::Down => eprintln!("No node is running in {}.", directory.path().display()),
            Self::Restart => {
                aenv_node::restart(&directory).await?;
                eprintln!("A new server has adopted the sandboxes.");
            }
            Self::Env => print!("{}", exports(&directory.running()?)?),
            Self::Doctor(doctor) => return doctor.run(&directory).await,
            Self::Debug(Debug::Shell { command }) => {
                return Ok(aenv_node::run_command(&directory, command).await?.into());
            }
            Self::Debug(Debug::Run { command }) => {
                return Ok(aenv_node::run_local_program(&directory, command).await?.into());
            }
            Self::Debug(Debug::Images { node }) => {
                if node {
                    aenv_node::prepare_node_images()?;
                }
                println!("{}", serde_json::to_string_pretty(&GuestImages::prepare()?)?)
            }
            Self::Internal(Internal::Supervise) => aenv_node::supervise().await?,
            Self::Internal(Internal::Agent) => aenv_node::serve_agent().await?,
            Self::Internal(Internal::Man { directory }) => {
                clap_mangen::generate_to(crate::Arguments::command(), &directory)?;
                clap_mangen::generate_to(aenv_server::command(), &directory)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Up {
    fn run(self, directory: &DataDir, is_own_directory: bool) -> Result<()> {
        let mode = match (self.mode, self.offline) {
            (Some(ModeName::Native), true) => anyhow::bail!("only an emulated node can be --offline"),
            (Some(ModeName::Native), false) => Some(Mode::Native),
            (Some(ModeName::Emulated), _) | (None, true) => Some(Mode::Emulated),
            (None, false) => None,
        };
        let options = UpOptions {
            port: self.port,
            mode,
            kernel: self.kernel,
            node_memory_mib: self.node_memory,
            offline: self.offline,
            is_exposed: self.expose,
            server: !self.no_server,
        };
        let node = aenv_node::up(directory, &options)?;
        let kind = match node.mode {
            Mode::Native => "A native node",
            Mode::Emulated => "An emulated node (complete, but 10 to 50 times slower than hardware)",
        };
        if node.api_key.is_none() {
            eprintln!("{kind} is running without a server.");
            return Ok(());
        }
        let mut command = shell_word(&std::env::args().next().unwrap_or_default()) + " env";
        if is_own_directory {
            command += &format!(" --data-dir {}", shell_word(&directory.path().to_string_lossy()));
        }
        eprintln!("{kind} is running at http://127.0.0.1:{}.", node.port);
        eprintln!("Point an E2B SDK at it with: eval \"$({command})\"");
        Ok(())
    }
}

fn exports(node: &RunningNode) -> Result<String> {
    let key = node.api_key.as_ref().context("the node was started with --no-server")?;
    let url = |port: u16| format!("http://127.0.0.1:{port}");
    let variables = [
        ("E2B_API_URL", url(node.port)),
        // On a port of their own, running commands cannot use up the SDK's connections to the API.
        ("E2B_SANDBOX_URL", url(node.port + 1)),
        ("E2B_VOLUME_API_URL", url(node.port)),
        // Whatever the SDKs derive from their domain must not lead to E2B's cloud.
        ("E2B_DOMAIN", "localhost".to_owned()),
        ("E2B_API_KEY", key.clone()),
        ("E2B_MAX_CONNECTIONS", "4096".to_owned()),
    ];
    Ok(variables.iter().map(|(name, value)| format!("export {name}={}\n", shell_word(value))).collect())
}

/// `text` as one word that a shell does not interpret.
fn shell_word(text: &str) -> String {
    if !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:".contains(c)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_any_key_back_unchanged() {
        let key = "it's $(a) `key`; \"really\"\n*";
        let node = RunningNode { mode: Mode::Native, port: 8000, api_key: Some(key.into()) };
        let script = exports(&node).unwrap() + r#"printf %s "$E2B_SANDBOX_URL $E2B_API_KEY""#;
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("http://127.0.0.1:8001 {key}"));
    }
}
