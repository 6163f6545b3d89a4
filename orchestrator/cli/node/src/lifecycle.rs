//! `aenv up`, `aenv restart` and `aenv down`: the short-lived processes around the supervisor's life.

use std::cmp::Ordering;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;

use crate::error::{Context, Error, Result, log_tail};
use crate::images::{GuestImages, NodeImages};
use crate::programs::settings_file;
use crate::supervisor::bind_pair;
use crate::supervisor::{Plan, READY, SERVER_ENDED, answers};
use crate::{DataDir, Mode, RunningNode, doctor, emulated, kvm, programs};

const DEFAULT_PORT: u16 = 8000;

/// How to start a node.
#[derive(Debug)]
pub struct UpOptions {
    /// The API's port; 8000 if absent, any free one if 0.
    pub port: Option<u16>,
    /// Whichever the host allows, if absent.
    pub mode: Option<Mode>,
    /// Sandboxes' kernel, instead of Debian's.
    pub kernel: Option<PathBuf>,
    /// The emulated node's memory in GiB.
    pub node_memory_mib: u32,
    /// Lets nothing leave the emulated node.
    pub offline: bool,
    /// Listens on every address of this machine, and not only on its loopback.
    pub is_exposed: bool,
    /// Whether to run `aenv-server`, or only the host that it would run on.
    pub server: bool,
}

/// Starts a node in the background, unless one is running, and returns once it is ready for clients.
pub fn up(directory: &DataDir, options: &UpOptions) -> Result<RunningNode> {
    directory.create()?;
    let turn = File::open(directory.path()).context("open the data directory")?;
    turn.lock().context("wait for another `aenv up`")?;
    if let Some(node) = already_running(directory)? {
        let same_port = options.port.is_none_or(|port| port == 0 || port == node.port);
        let same_mode = options.mode.is_none_or(|mode| mode == node.mode);
        if !same_port || !same_mode || options.server != node.api_key.is_some() {
            return Err(Error::RunningDifferently(directory.path().to_owned()));
        }
        return Ok(node);
    }
    directory.withdraw();
    launch(&plan(directory, options)?)?;
    directory.running()
}

/// Waits for a node that is on its way up or down.
fn already_running(directory: &DataDir) -> Result<Option<RunningNode>> {
    while directory.supervisor()?.is_some() {
        match directory.running() {
            Err(Error::NotRunning(_)) => std::thread::sleep(Duration::from_millis(100)),
            found => return found.map(Some),
        }
    }
    Ok(None)
}

fn plan(directory: &DataDir, options: &UpOptions) -> Result<Plan> {
    let mode = choose_mode(directory, options)?;
    let port = options.port.unwrap_or(DEFAULT_PORT);
    let address = if options.is_exposed { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST };
    if port != 0 {
        // Fail before the slow steps.
        bind_pair(address, port)?;
    }
    let own_kernel = options
        .kernel
        .as_ref()
        .map(|kernel| fs::canonicalize(kernel).context(format_args!("find the kernel {}", kernel.display())));
    let own_kernel = own_kernel.transpose()?;
    if options.server {
        programs::sibling("aenv-server")?;
    }
    if mode == Mode::Emulated {
        programs::require(programs::EMULATOR_TOOLS)?;
    }
    let mut guest = GuestImages::prepare()?;
    let emulator = match mode {
        Mode::Native => None,
        Mode::Emulated => Some(emulated::Settings {
            images: NodeImages::prepare()?,
            own_kernel: own_kernel.is_some(),
            memory_mib: options.node_memory_mib,
            offline: options.offline,
        }),
    };
    if let Some(kernel) = own_kernel {
        (guest.kernel, guest.modules) = (kernel, None);
    }
    Ok(Plan { directory: directory.clone(), address, port, guest, emulator, server: options.server })
}

/// A directory keeps its mode: the other one would not see its sandboxes.
fn choose_mode(directory: &DataDir, options: &UpOptions) -> Result<Mode> {
    let was_emulated = directory.data_disk().exists();
    let was_native = directory.path().join("api-key").exists();
    let other_mode = |how| Err(Error::OtherMode { how, directory: directory.path().to_owned() });
    match options.mode {
        Some(Mode::Native) if was_emulated => return other_mode("emulated"),
        Some(Mode::Emulated) if was_native && !was_emulated => return other_mode("natively"),
        Some(Mode::Emulated) => return Ok(Mode::Emulated),
        None if was_emulated => {
            if doctor::examine(options.kernel.is_some()).mode == Mode::Native {
                eprintln!(
                    "The node will be emulated, because {} holds an emulated one. Another --data-dir gets a native one.",
                    directory.path().display()
                );
            }
            return Ok(Mode::Emulated);
        }
        Some(Mode::Native) | None => {}
    }
    let must_be_native = was_native || options.mode.is_some();
    let obstacle = doctor::native_obstacle(&kvm::Support::probe(), options.kernel.is_some());
    match obstacle.or_else(|| doctor::privilege_obstacle().filter(|_| !must_be_native)) {
        None => Ok(Mode::Native),
        Some(obstacle) if must_be_native => Err(Error::NotNative(obstacle)),
        Some(obstacle) => {
            eprintln!("The node will be emulated, because {obstacle}.");
            Ok(Mode::Emulated)
        }
    }
}

/// Starts the supervisor, and shows its progress until it is ready or has given up.
fn launch(plan: &Plan) -> Result<()> {
    let log = plan.directory.log();
    // There is none before the first start.
    let _ = fs::rename(&log, log.with_extension("log.old"));
    let mut supervisor = Command::new(programs::this_program()?)
        .args(["internal", "supervise"])
        .current_dir("/")
        .envs(settings_file().map(|file| ("AENV_CONFIG", file)))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(File::options().create(true).append(true).open(&log).context("create the node's log")?)
        .spawn()
        .context("start the supervisor")?;
    if let (Some(input), Some(progress)) = (supervisor.stdin.take(), supervisor.stdout.take()) {
        serde_json::to_writer(input, plan).context("instruct the supervisor")?;
        for line in BufReader::new(progress).lines() {
            match line.context("hear from the supervisor")?.as_str() {
                READY => return Ok(()),
                step => eprintln!("{step} ..."),
            }
        }
    }
    supervisor.wait().context("wait for the supervisor")?;
    Err(Error::Start { tail: log_tail(&log), log })
}

/// Replaces the server with a new run of its program, which adopts the sandboxes, and waits for that.
pub async fn restart(directory: &DataDir) -> Result<()> {
    let (node, log) = (directory.running()?, directory.log());
    let failure = || Error::Start { tail: log_tail(&log), log: log.clone() };
    let endings =
        || String::from_utf8_lossy(&fs::read(&log).unwrap_or_default()).matches(SERVER_ENDED).count();
    // Waits for the server that follows this many endings.
    let answering = async |expected: usize| loop {
        match endings().cmp(&expected) {
            Ordering::Equal if answers(node.port).await.unwrap_or(false) => return Ok(()),
            Ordering::Equal | Ordering::Less => directory.running().map(drop)?,
            Ordering::Greater => return Err(failure()),
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    };
    // The file names a living server only while that answers. One that has just died may not be counted yet.
    if answering(endings()).await.is_err() {
        answering(endings()).await?;
    }
    let before = endings();
    let data_dir = if node.mode == Mode::Emulated { emulated::DATA_DIR.as_ref() } else { directory.path() };
    let kill =
        ["sh".into(), "-c".into(), r#"kill -KILL "$(cat "$0")""#.into(), data_dir.join("server.pid").into()];
    if crate::run_command(directory, kill.into()).await? != 0 {
        return Err(failure());
    }
    answering(before + 1).await
}

/// Stops the node, which pauses its sandboxes, and waits until it is gone. False if none was running.
pub fn down(directory: &DataDir) -> Result<bool> {
    let Some(supervisor) = directory.supervisor()? else { return Ok(false) };
    rustix::process::kill_process(supervisor, Signal::TERM).context("signal the node")?;
    while directory.supervisor()? == Some(supervisor) {
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(true)
}
