//! The server's hold on the gateway. It starts the process when a connection first needs it, and again if it has died.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::line::Line;
use crate::protocol::Setup;

/// Between two starts, so that a gateway that cannot run does not keep the node busy.
const START_INTERVAL: Duration = Duration::from_millis(250);
const KEPT_VARIABLES: [&str; 3] = ["PATH", "SSL_CERT_FILE", "SSL_CERT_DIR"];

/// Starts the gateway, and hands it connections. The gateway ends when this is dropped.
pub struct Launcher {
    program: PathBuf,
    setup: Setup,
    keep_free_bytes: AtomicU64,
    running: Mutex<Option<(Line, Instant)>>,
}

impl Launcher {
    /// `program` runs [`crate::main`] when its argument is `egress`.
    pub fn new(program: PathBuf, setup: Setup) -> Launcher {
        Launcher { program, keep_free_bytes: setup.keep_free_bytes.into(), setup, running: Mutex::default() }
    }

    /// Changes [`Setup::keep_free_bytes`] for the next start.
    pub fn keep_free(&self, bytes: u64) {
        self.keep_free_bytes.store(bytes, Ordering::Relaxed);
    }

    /// What [`Self::keep_free`] was last given.
    pub fn kept_free(&self) -> u64 {
        self.keep_free_bytes.load(Ordering::Relaxed)
    }

    /// Gives the gateway a guest's connection and the port that the guest dialled. Returns the connection's line.
    pub async fn hand_over(&self, guest: OwnedFd, port: u16) -> io::Result<Line> {
        let (line, far) = Line::pair()?;
        let descriptors = [guest.as_fd(), far.as_fd()];
        let mut running = self.running.lock().await;
        if let Some((gateway, started)) = &*running {
            match gateway.send(&port, &descriptors).await {
                Err(error) if has_ended(&error) => sleep_until(*started + START_INTERVAL).await,
                sent => return sent.map(|()| line),
            }
        }
        let (gateway, _) = running.insert((self.start().await?, Instant::now()));
        gateway.send(&port, &descriptors).await.map(|()| line)
    }

    async fn start(&self) -> io::Result<Line> {
        let (line, far) = Line::pair()?;
        let keep_free_bytes = self.kept_free();
        line.send(&Setup { keep_free_bytes, ..self.setup.clone() }, &[]).await?;
        let mut command = Command::new(&self.program);
        // The server's variables hold its keys.
        let kept = std::env::vars_os().filter(|(name, _)| KEPT_VARIABLES.iter().any(|kept| name == kept));
        command.arg0("aenv-egress").arg("egress").env_clear().envs(kept);
        let mut child = command.process_group(0).stdin(far).stdout(Stdio::null()).spawn()?;
        tokio::spawn(async move {
            if let Some(status) = child.wait().await.ok().filter(|status| !status.success()) {
                tracing::error!("the egress gateway ended ({status}); the next connection starts another");
            }
        });
        Ok(line)
    }
}

fn has_ended(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}
