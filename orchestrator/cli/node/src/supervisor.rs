//! The process that `aenv up` leaves behind. It owns the emulator, if there is one, and the server.
//!
//! A server that fails before it has answered fails the start; one that dies later is started
//! again, and adopts the sandboxes. On SIGTERM a server gets all the time it needs to pause them.

use std::ffi::OsString;
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::emulated::{self, Emulator};
use crate::error::{Context, Error, Result};
use crate::host::Host;
use crate::images::GuestImages;
use crate::job::Job;
use crate::{DataDir, Mode, RunningNode, programs};
use std::net::TcpListener;

/// The last line of progress that the supervisor prints.
pub(crate) const READY: &str = "ready";
/// What the log says when a server has ended, before the exit code.
pub(crate) const SERVER_ENDED: &str = "aenv-server ended with exit code";
/// The least time from one start of the server to the next.
const RESTART_INTERVAL: Duration = Duration::from_secs(1);
/// How many servers may die over pausing the sandboxes.
const STOP_ATTEMPTS: u32 = 3;

/// What `aenv up` has decided, sent on the supervisor's standard input.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub directory: DataDir,
    pub address: Ipv4Addr,
    pub port: u16,
    pub guest: GuestImages,
    pub emulator: Option<emulated::Settings>,
    pub server: bool,
}

/// Runs the node that standard input describes until SIGTERM.
pub async fn supervise() -> Result<()> {
    let plan: Plan = serde_json::from_reader(std::io::stdin()).context("read the plan")?;
    rustix::process::setsid().context("leave the terminal's session")?;
    raise_descriptor_limit();
    let stop = Stop::on_sigterm()?;
    let _claim = plan.directory.claim()?;
    let (port, listeners) = bind_pair(plan.address, plan.port)?;
    let outcome = match &plan.emulator {
        None => {
            drop(listeners);
            let program = programs::this_program()?.with_file_name("aenv-server");
            let (data_dir, guest) = (plan.directory.path().to_owned(), plan.guest.clone());
            Node { plan: &plan, host: Host::Native, port, program, data_dir, guest, stop }.run().await
        }
        Some(settings) => {
            report("Booting the emulated node");
            let mut emulator = Emulator::start(&plan.directory, settings, &plan.guest, (plan.address, port))?;
            let guest = settings.guest_images_inside();
            let (program, data_dir) = (emulated::SERVER.into(), emulated::DATA_DIR.into());
            let host = Host::Emulated(plan.directory.clone());
            let node = Node { plan: &plan, host, port, program, data_dir, guest, stop: stop.clone() };
            let outcome = match stop.unless_requested(emulator.connect(listeners)).await {
                Some(Ok(())) => emulator.while_alive(node.run()).await,
                Some(Err(error)) => Err(error),
                None => Ok(()),
            };
            plan.directory.withdraw();
            outcome.and(emulator.power_off().await)
        }
    };
    plan.directory.withdraw();
    outcome
}

/// Each client connection costs a descriptor, here and in the server.
fn raise_descriptor_limit() {
    if let Err(error) = aenv_common::raise_open_files_limit() {
        eprintln!("cannot raise the limit on open files: {error}");
    }
}

fn report(progress: &str) {
    // `aenv up` may have been interrupted; the node starts all the same.
    let _ = writeln!(std::io::stdout(), "{progress}");
}

#[derive(Clone)]
struct Stop(watch::Receiver<bool>);

impl Stop {
    fn on_sigterm() -> Result<Self> {
        let mut sigterm = signal(SignalKind::terminate()).context("handle SIGTERM")?;
        let (sender, receiver) = watch::channel(false);
        tokio::spawn(async move {
            sigterm.recv().await;
            sender.send_replace(true);
        });
        Ok(Self(receiver))
    }

    fn is_requested(&self) -> bool {
        *self.0.borrow()
    }

    async fn requested(&self) {
        // The sender goes only after it has sent.
        let _ = self.0.clone().wait_for(|stop| *stop).await;
    }

    async fn unless_requested<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            done = work => Some(done),
            () = self.requested() => None,
        }
    }
}

/// A host that is up, with paths as that host sees them.
struct Node<'a> {
    plan: &'a Plan,
    host: Host,
    port: u16,
    program: PathBuf,
    data_dir: PathBuf,
    guest: GuestImages,
    stop: Stop,
}

impl Node<'_> {
    async fn run(&self) -> Result<()> {
        if !self.plan.server {
            self.announce(None)?;
            self.stop.requested().await;
            return Ok(());
        }
        report("Starting the server; at a first start it boots and captures the template `base`");
        let job = self.server_job();
        let start = |is_first: bool| {
            Box::pin(self.host.run_logged(&job, async move {
                self.stop.requested().await;
                // One that has only just been started would die of the signal, and pause nothing.
                if !is_first {
                    until_answering(self.port).await;
                }
            }))
        };
        let mut server = start(true);
        tokio::select! {
            code = &mut server => {
                let code = code?;
                let failure = Error::Ended("aenv-server", format!("exit code {code}"));
                return if self.stop.is_requested() { Ok(()) } else { Err(failure) };
            }
            key = self.key_once_answering() => self.announce(Some(key?))?,
        }
        let (mut next_start, mut stop_attempts) = (Instant::now(), 0);
        loop {
            let code = server.await?;
            eprintln!("{SERVER_ENDED} {code}");
            stop_attempts += u32::from(self.stop.is_requested());
            // A server that was killed has left its sandboxes running, and the next must pause them.
            if self.stop.is_requested() && (code <= 1 || stop_attempts == STOP_ATTEMPTS) {
                return Ok(());
            }
            tokio::time::sleep_until(next_start.into()).await;
            (next_start, server) = (Instant::now() + RESTART_INTERVAL, start(false));
        }
    }

    fn server_job(&self) -> Job {
        let mut command: Vec<OsString> = vec![self.program.clone().into()];
        let mut option = |name: &str, value: OsString| command.extend([name.into(), value]);
        option("--data-dir", self.data_dir.clone().into());
        // An emulated node gets its connections through its own loopback.
        let address = if self.plan.emulator.is_some() { Ipv4Addr::LOCALHOST } else { self.plan.address };
        option("--listen", format!("{address}:{}", self.port).into());
        option("--listen", format!("{address}:{}", self.port + 1).into());
        option("--kernel", self.guest.kernel.clone().into());
        option("--initramfs", self.guest.initramfs.clone().into());
        if let Some(modules) = &self.guest.modules {
            option("--modules", modules.into());
        }
        option("--base-disk", self.guest.base_disk.clone().into());
        // On the emulator's one CPU, two vCPUs would spin against each other.
        if self.plan.emulator.is_some() && std::env::var_os("AENV_DEFAULT_VCPUS").is_none() {
            option("--default-vcpus", "1".into());
        }
        Job::with_our_settings(command)
    }

    async fn key_once_answering(&self) -> Result<String> {
        until_answering(self.port).await;
        let key = match std::env::var("AENV_API_KEY") {
            Ok(key) => key,
            Err(_) => self.host.read_to_string(&self.data_dir.join("api-key")).await?,
        };
        // The server takes a list, with comments; a client needs one.
        let lines = key.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split('#').next());
        let mut keys = lines.flat_map(|line| line.split([',', ' ', '\t', '\r']));
        Ok(keys.find(|key| !key.is_empty()).unwrap_or_default().to_owned())
    }

    fn announce(&self, api_key: Option<String>) -> Result<()> {
        let mode = if self.plan.emulator.is_some() { Mode::Emulated } else { Mode::Native };
        self.plan.directory.announce(&RunningNode { mode, port: self.port, api_key })?;
        report(READY);
        Ok(())
    }
}

async fn until_answering(port: u16) {
    while !answers(port).await.unwrap_or(false) {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

pub(crate) async fn answers(port: u16) -> std::io::Result<bool> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    stream.write_all(b"GET /livez HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").await?;
    let mut status = [0; 12];
    stream.read_exact(&mut status).await?;
    Ok(status.ends_with(b" 204"))
}

/// Listeners on `port` and the next one; for 0, on any two free ports in a row.
pub(crate) fn bind_pair(address: Ipv4Addr, port: u16) -> Result<(u16, [TcpListener; 2])> {
    let bind = |port| TcpListener::bind((address, port)).map_err(|cause| Error::Port { port, cause });
    let mut attempts_left = if port == 0 { 100 } else { 0 };
    loop {
        let first = bind(port)?;
        let first_port = first.local_addr().context("read a listener's address")?.port();
        match bind(first_port.saturating_add(1)) {
            Ok(second) => return Ok((first_port, [first, second])),
            Err(error) if attempts_left == 0 => return Err(error),
            Err(_) => attempts_left -= 1,
        }
    }
}
