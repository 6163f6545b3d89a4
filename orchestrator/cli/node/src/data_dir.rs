//! A node's directory, and how other processes learn that it is running.
//!
//! The supervisor holds a POSIX lock on `node.lock` for as long as it lives, so the kernel itself says
//! whether a node runs and under which process ID. `node.json` counts only while that lock is held.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use rustix::process::{Flock, FlockType, Pid};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};

/// Where a node's server runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// On this machine's own KVM.
    Native,
    /// Inside a machine that QEMU emulates.
    Emulated,
}

/// A node that is ready for clients.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunningNode {
    /// Where its server runs.
    pub mode: Mode,
    /// The API's port on the loopback; sandbox traffic is advertised on the next one.
    pub port: u16,
    /// Absent when the node was started without a server.
    pub api_key: Option<String>,
}

/// The directory that holds all of one node's state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataDir(PathBuf);

/// aenv's directory under the one that an XDG variable names.
pub(crate) fn user_directory(variable: &'static str, under_home: &str) -> Result<PathBuf> {
    let named = std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    let parent = named.or_else(|| Some(std::env::home_dir()?.join(under_home)));
    Ok(parent.ok_or(Error::NoHome(variable))?.join("aenv"))
}

impl DataDir {
    /// The directory at `path`, or the user's default one. It need not exist.
    pub fn new(path: Option<&Path>) -> Result<Self> {
        match path {
            Some(path) => std::path::absolute(path).map(Self).context("resolve the data directory"),
            None => user_directory("XDG_DATA_HOME", ".local/share").map(Self),
        }
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The file that gathers the output of the server and the emulator.
    pub fn log(&self) -> PathBuf {
        self.0.join("node.log")
    }

    /// The node that is ready here.
    pub fn running(&self) -> Result<RunningNode> {
        let not_running = || Error::NotRunning(self.0.clone());
        self.supervisor()?.ok_or_else(not_running)?;
        match fs::read(self.record()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(not_running()),
            read => serde_json::from_slice(&read.context("read node.json")?).context("parse node.json"),
        }
    }

    pub(crate) fn create(&self) -> Result<()> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        created.context(format_args!("create {}", self.0.display()))
    }

    /// Never call this in the supervisor: closing any descriptor of the file would drop its lock.
    pub(crate) fn supervisor(&self) -> Result<Option<Pid>> {
        let file = match File::open(self.0.join("node.lock")) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.context(format_args!("look into {}", self.0.display()))?,
        };
        let holder = rustix::process::fcntl_getlk(file, &Flock::from(FlockType::WriteLock));
        Ok(holder.context("examine node.lock")?.and_then(|lock| lock.pid))
    }

    /// Makes this process the supervisor until the file is dropped.
    pub(crate) fn claim(&self) -> Result<File> {
        let file = File::create(self.0.join("node.lock")).context("create node.lock")?;
        rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive).context("lock node.lock")?;
        Ok(file)
    }

    pub(crate) fn announce(&self, node: &RunningNode) -> Result<()> {
        // A temporary file is private to its owner, as the API key must be.
        let mut file = tempfile::NamedTempFile::new_in(&self.0).context("create node.json")?;
        file.write_all(&serde_json::to_vec(node).context("encode node.json")?).context("write node.json")?;
        file.persist(self.record()).map(drop).context("publish node.json")
    }

    pub(crate) fn withdraw(&self) {
        // It is absent unless a node was ready.
        let _ = fs::remove_file(self.record());
    }

    /// The emulated node's own disk.
    pub(crate) fn data_disk(&self) -> PathBuf {
        self.0.join("data.ext4")
    }

    /// Calls `with` on a path to the shell's socket that fits `sockaddr_un`, however long ours is.
    pub(crate) fn with_socket_path<T>(&self, with: impl FnOnce(&Path) -> std::io::Result<T>) -> Result<T> {
        let directory = File::open(&self.0).context("open the data directory")?;
        let path = format!("/proc/self/fd/{}/shell.sock", directory.as_raw_fd());
        with(Path::new(&path)).context("open the node's shell socket")
    }

    fn record(&self) -> PathBuf {
        self.0.join("node.json")
    }
}
