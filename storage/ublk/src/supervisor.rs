//! Keeping the storage process running.
//!
//! The listening socket belongs to the supervisor, so a request made between two processes just waits.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use aenv_common::lock;

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Spawner {
    pub binary: PathBuf,
    pub dir: PathBuf,
    pub listener: UnixListener,
}

/// Our end of a process's socket. Dropping it tells the process to exit, which our own death does not.
struct Socket(UnixStream);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = self.0.write(b"\n");
    }
}

/// The running process's socket; `None` once it has been told to exit.
type Lifeline = Arc<Mutex<Option<Socket>>>;

/// Dropping it ends the process, and waits for that.
pub struct Supervisor {
    lifeline: Lifeline,
    thread: Option<JoinHandle<()>>,
}

impl Supervisor {
    pub fn start(spawner: Spawner) -> io::Result<Self> {
        let (child, socket) = spawner.launch()?;
        let lifeline = Arc::new(Mutex::new(Some(socket)));
        let shared = lifeline.clone();
        let thread = thread::Builder::new()
            .name("storage-watch".into())
            .spawn(move || watch(&spawner, child, &shared))?;
        Ok(Self { lifeline, thread: Some(thread) })
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        *lock(&self.lifeline) = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Spawner {
    /// Starts the process, and waits until it is ready.
    fn launch(&self) -> io::Result<(Child, Socket)> {
        let (mut ours, theirs) = UnixStream::pair()?;
        let mut child = Command::new(&self.binary)
            .arg(&self.dir)
            .stdin(OwnedFd::from(self.listener.try_clone()?))
            .stdout(OwnedFd::from(theirs))
            // Ctrl-C is for the server, which needs the devices to pause its sandboxes.
            .process_group(0)
            .spawn()?;
        if ours.read_exact(&mut [0]).is_err() {
            return Err(io::Error::other(format!("it ended before it was ready ({})", child.wait()?)));
        }
        Ok((child, Socket(ours)))
    }
}

fn watch(spawner: &Spawner, mut child: Child, lifeline: &Lifeline) {
    let lifeline = || lock(lifeline);
    loop {
        let mut cause = child.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
        let mut pauses = aenv_common::backoff(SHORTEST_PAUSE, LONGEST_PAUSE);
        child = loop {
            if lifeline().is_none() {
                return;
            }
            tracing::warn!("the storage process is down ({cause}); guests stall until it is back");
            thread::sleep(pauses.next().unwrap_or(LONGEST_PAUSE));
            match spawner.launch() {
                Ok((child, socket)) => {
                    // If we were told to stop meanwhile, dropping the socket passes that on.
                    if let Some(current) = lifeline().as_mut() {
                        *current = socket;
                    }
                    break child;
                }
                Err(error) => cause = error.to_string(),
            }
        };
    }
}
