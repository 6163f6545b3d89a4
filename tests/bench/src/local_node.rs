//! A node with Linux guests, started and driven by the `aenv` command.

use std::path::Path;
use std::process::{Command, Stdio};

use aenv_baremetal::built_binary;
use anyhow::{Context, Result, ensure};

use crate::{Options, network};

pub struct Node(tempfile::TempDir);

impl Node {
    pub fn up(settings: &[(&str, &str)]) -> Result<Self> {
        let node = Self(tempfile::tempdir()?);
        aenv(node.0.path(), &["up", "--port", "0"], settings).map(|_| node)
    }

    pub fn run(&self, args: &[&str]) -> Result<String> {
        aenv(self.0.path(), args, &[])
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.run(&["down"]);
    }
}

fn aenv(data_dir: &Path, args: &[&str], settings: &[(&str, &str)]) -> Result<String> {
    let mut command = Command::new(built_binary("aenv")?);
    command.arg("--data-dir").arg(data_dir).args(args).envs(settings.iter().copied());
    let output = command.env_remove("E2B_API_URL").env_remove("E2B_API_KEY").stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "aenv {}: {}", args.join(" "), String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Takes measurements in a network namespace of their own, and gives the options to report them with. `work` is told
/// whether nodes are emulated here.
pub fn isolated<T: Send>(
    options: &Options,
    work: impl FnOnce(bool) -> Result<T> + Send,
) -> Result<(T, Options)> {
    let emulated = aenv_node::doctor::examine(false).mode != aenv_node::Mode::Native;
    // Making the images needs the network that the measurements go without.
    aenv(&options.dir, &["debug", "images", "--node"], &[])?;
    let work = || network::isolate().context("cannot make a network namespace").and_then(|()| work(emulated));
    let measured = std::thread::scope(|scope| scope.spawn(work).join()).ok().context("a sample panicked")?;
    Ok((measured?, Options { emulated, ..options.clone() }))
}
