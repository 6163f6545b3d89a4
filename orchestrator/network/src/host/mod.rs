//! What a node adds to the host's own network namespace.

mod firewall;
mod links;
mod openings;
pub mod settings;

use std::io::{self, Write};
use std::process::{Command, Stdio};

pub use firewall::Firewall;
pub use links::Links;

/// The names of all nodes' links begin so.
const LINK_PREFIX: &str = "aenv";

/// Runs `nft` in the calling thread's namespace, and gives its output.
pub fn nft(arguments: &[&str], input: &str) -> io::Result<String> {
    run("nft", arguments, input)
}

fn run(program: &str, arguments: &[&str], input: &str) -> io::Result<String> {
    // Services and `sudo` often leave the `sbin` directories off the path.
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_else(|_| "/usr/bin".into()));
    let mut child = Command::new(program)
        .args(arguments)
        .env("PATH", path)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| {
            io::Error::new(error.kind(), format!("cannot run {program}; is it installed? {error}"))
        })?;
    // If it fails to read, its own message says why.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    if !output.status.success() {
        return Err(io::Error::other(format!(
            "{program}: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
