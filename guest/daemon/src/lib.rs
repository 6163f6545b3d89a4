//! `aenv-guest`: a sandbox's first process, and the daemon that speaks E2B's envd protocol.
//!
//! It comes in the initramfs and needs nothing from the root disk. One thread serves every connection,
//! and file system calls, which may block, go to a pool. Nothing polls: an idle guest has no timer set.
//!
//! `aenv-guest --hosted` serves the same protocols as an ordinary process, on loopback ports that it
//! prints, and changes nothing about the machine.

mod accounts;
mod control;
mod error;
mod files;
mod http;
mod identity;
mod image;
mod metrics;
mod process;
mod router;
mod system;
mod trust;
mod tunnel;

use std::cell::RefCell;
use std::net::{Ipv4Addr, TcpListener};
use std::rc::Rc;

use aenv_guest_protocol::boot::Mode;
use aenv_guest_protocol::{BOOTED_PORT, CONTROL_PORT, ENVD_PORT, TUNNEL_PORT};
use anyhow::{Context, Result, bail};
use tokio::net::UnixStream;
use tokio::task::{LocalSet, spawn_local};

use crate::identity::Identity;
use crate::system::page_cache::PageCache;
use crate::system::socket::{self, Listener};
use crate::system::{Balloon, Cgroup, Drives, MUCH_BYTES, Machine};

/// All that requests share.
struct Daemon {
    /// Absent when hosted.
    machine: Option<Machine>,
    /// Absent until the first `Init`.
    identity: RefCell<Option<Rc<Identity>>>,
    processes: process::Table,
    watchers: files::Watchers,
    cpu_meter: metrics::CpuMeter,
    page_cache: PageCache,
    balloon: Balloon,
    drives: Drives,
}

impl Daemon {
    /// Called before each request that may use memory, or free it.
    fn note_activity(&self) {
        self.page_cache.note_activity();
        self.balloon.start_if_much_is_used();
    }
}

/// The program. It returns only if it fails.
pub fn main() -> Result<()> {
    if std::env::args_os().next().is_some_and(|program| std::path::Path::new(&program).ends_with("runc")) {
        return Err(trust::container::run_runc().into());
    }
    let machine = if std::env::args().nth(1).as_deref() == Some("--hosted") {
        None
    } else if rustix::process::getpid().is_init() {
        Some(system::boot()?)
    } else {
        bail!("aenv-guest is a sandbox's first process; to try its protocols here, pass --hosted");
    };
    let cgroup = machine.as_ref().and_then(|_| {
        Cgroup::create().inspect_err(|error| eprintln!("aenv-guest: commands run unbounded: {error}")).ok()
    });
    if let Some(Machine { mode: Mode::Init(init), .. }) = &machine {
        system::init::hand_over(init)?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, serve(machine, cgroup))
}

async fn serve(machine: Option<Machine>, cgroup: Option<Cgroup>) -> Result<()> {
    let mode = machine.as_ref().map(|machine| machine.mode.clone()).unwrap_or_default();
    // A command may take much memory and free it between two requests.
    let alarm = cgroup.as_ref().and_then(|cgroup| cgroup.when_memory_reaches(MUCH_BYTES).ok());
    let daemon = Rc::new(Daemon {
        balloon: alarm.as_ref().map_or_else(Balloon::default, |_| Balloon::hold_back()),
        machine,
        identity: RefCell::default(),
        processes: process::Table::new(cgroup, mode),
        watchers: files::Watchers::default(),
        cpu_meter: metrics::CpuMeter::default(),
        page_cache: PageCache::default(),
        drives: Drives::default(),
    });
    let children = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::child())?;
    if daemon.machine.is_some() {
        listen_in_guest(&daemon).context("listening")?;
        let keeper = daemon.clone();
        spawn_local(async move { keeper.page_cache.reclaim_when_cold(&keeper.balloon).await });
        if let Some(alarm) = alarm {
            let daemon = daemon.clone();
            spawn_local(async move {
                alarm.await;
                daemon.balloon.start();
            });
        }
        socket::knock_on_host(BOOTED_PORT).context("telling the host")?;
    } else {
        listen_hosted(&daemon).context("listening")?;
    }
    daemon.processes.reap(children).await;
    bail!("SIGCHLD is no longer delivered")
}

fn listen_in_guest(daemon: &Rc<Daemon>) -> Result<()> {
    accept(daemon, Listener::vsock(ENVD_PORT)?, router::serve);
    accept(daemon, Listener::vsock(CONTROL_PORT)?, control::serve);
    accept(daemon, Listener::vsock(TUNNEL_PORT)?, tunnel::serve);
    accept(
        daemon,
        Listener::tcp(TcpListener::bind((Ipv4Addr::LOCALHOST, ENVD_PORT as u16))?)?,
        router::serve,
    );
    Ok(())
}

fn listen_hosted(daemon: &Rc<Daemon>) -> Result<()> {
    let bind = || -> Result<_> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        Ok((listener.local_addr()?.port(), Listener::tcp(listener)?))
    };
    let (envd, control, tunnel) = (bind()?, bind()?, bind()?);
    println!("{}", serde_json::json!({ "envd": envd.0, "control": control.0, "tunnel": tunnel.0 }));
    accept(daemon, envd.1, router::serve);
    accept(daemon, control.1, control::serve);
    accept(daemon, tunnel.1, tunnel::serve);
    Ok(())
}

fn accept<F: Future + 'static>(
    daemon: &Rc<Daemon>,
    listener: Listener,
    serve: fn(Rc<Daemon>, UnixStream) -> F,
) {
    let daemon = daemon.clone();
    spawn_local(async move {
        loop {
            spawn_local(serve(daemon.clone(), listener.accept().await));
        }
    });
}
