//! Bare-metal guests, run through the same code and in the same jail as the server's.

use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_machine::{Attachments, BootSpec, Console, ForkPoint, Host, HostConfig, Machine};
use aenv_store::{MemoryBacking, Snapshot, Stack, Store, StoreConfig};
use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::protocol::GREETING;
use crate::{Command, Decoder, KERNEL};

/// Only turns a hang into a failure.
const TIMEOUT: Duration = Duration::from_secs(300);

/// One of aenv's programs: beside this one or its directory, as Cargo lays them out, or on `PATH`.
pub fn built_binary(name: &str) -> Result<PathBuf> {
    let (this, path) = (std::env::current_exe()?, std::env::var_os("PATH").unwrap_or_default());
    let nearby = this.ancestors().skip(1).take(2).map(Path::to_owned);
    let found =
        nearby.chain(std::env::split_paths(&path)).map(|dir| dir.join(name)).find(|file| file.is_file());
    found.with_context(|| format!("{name} is not built: run `make build`"))
}

/// A store and a host in a directory of their own.
pub struct Rig {
    /// Starts the guests.
    pub host: Host,
    /// Holds their layers.
    pub store: Store,
    dir: PathBuf,
    _temporary: Option<TempDir>,
}

impl Rig {
    /// A snapshot as it comes back from a record.
    pub fn through_manifest(&self, snapshot: &Snapshot) -> Result<Snapshot> {
        let pins = aenv_store::Pins::of(snapshot);
        let decoded = pins.decode(&snapshot.encode()?).map_err(std::io::Error::other)?;
        pins.release();
        self.store.prepare(&decoded)?;
        Ok(decoded)
    }

    /// Makes its directory in `parent`. VMMs are jailed if `jailed`, which needs root.
    pub fn new(parent: &Path, memory_backing: MemoryBacking, jailed: bool) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("aenv-rig-").tempdir_in(parent)?;
        std::fs::write(dir.path().join("kernel"), KERNEL)?;
        let storage_binary = built_binary("aenv-storage")?;
        let store =
            Store::open(StoreConfig { dir: dir.path().join("store"), memory_backing, storage_binary })?;
        let jail = dir.path().file_name().filter(|_| jailed).map(|name| name.to_string_lossy().into_owned());
        let host =
            Host::new(HostConfig { vmm_binary: built_binary("aenv-vmm")?, store: store.clone(), jail })?;
        Ok(Self { host, store, dir: dir.path().into(), _temporary: Some(dir) })
    }

    /// A jailed rig in `dir` that can adopt the guests of an earlier one. Its store is not swept.
    pub fn lasting(dir: &Path) -> Result<Self> {
        std::fs::write(dir.join("kernel"), KERNEL)?;
        let (memory_backing, storage_binary) = (MemoryBacking::Files, PathBuf::new());
        let store = Store::open_unswept(
            StoreConfig { dir: dir.join("store"), memory_backing, storage_binary },
            None,
        )?;
        let jail = dir.file_name().map(|name| name.to_string_lossy().into_owned());
        let config = HostConfig { vmm_binary: built_binary("aenv-vmm")?, store: store.clone(), jail };
        Ok(Self { host: Host::lasting(config, &dir.join("vmms"))?, store, dir: dir.into(), _temporary: None })
    }

    /// Its directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// A disk of zeros.
    pub fn empty_disk(&self, blocks: u64) -> Result<Stack> {
        let (raw, layer) = (tempfile::tempfile_in(self.dir())?, self.store.create_layer()?);
        raw.set_len(blocks * 4096)?;
        aenv_overlaybd::import_raw(&raw, &layer.open_writer(false)?)?;
        Ok(layer.seal()?)
    }

    /// A guest with one vCPU and no disk.
    pub fn spec(&self, memory_mib: u64) -> BootSpec {
        let (kernel, extra_cmdline) = (self.dir().join("kernel"), String::new());
        BootSpec {
            kernel,
            initramfs: None,
            extra_cmdline,
            cpu: None,
            vcpus: 1,
            memory_bytes: memory_mib << 20,
            disks: Vec::new(),
            modules: None,
        }
    }

    /// Boots a guest, and waits for its greeting.
    pub async fn boot(&self, spec: BootSpec) -> Result<Guest> {
        self.boot_with(spec, Attachments::default()).await
    }

    /// The same, with a network or limits.
    pub async fn boot_with(&self, spec: BootSpec, attachments: Attachments) -> Result<Guest> {
        let mut guest = Guest::new(self.host.boot(spec, attachments).await?);
        let greeting = guest.answer().await?;
        ensure!(greeting == GREETING, "the guest's greeting was {greeting:#x}");
        Ok(guest)
    }

    /// Starts a guest from a snapshot.
    pub async fn restore(&self, snapshot: &Snapshot) -> Result<Guest> {
        Ok(Guest::new(self.host.restore(snapshot, Attachments::default()).await?))
    }

    /// Starts a guest from a fork point.
    pub async fn fork(&self, point: &ForkPoint) -> Result<Guest> {
        Ok(Guest::new(self.host.fork(point, Attachments::default()).await?))
    }
}

/// A running bare-metal guest.
pub struct Guest {
    /// Its machine.
    pub machine: Machine,
    console: Console,
}

impl Guest {
    /// Drives a machine whose guest has said nothing yet.
    pub fn new(machine: Machine) -> Self {
        Self { console: machine.console(), machine }
    }

    /// Drives a guest that may be in the middle of an answer. `mark` must be new to it, and large.
    pub async fn adopted(machine: Machine, mark: u64) -> Result<Self> {
        let (mut guest, mut decoder) = (Self::new(machine), Decoder::default());
        guest
            .console
            .write(&[Command::SwapRegister(mark), Command::SwapRegister(0)].map(Command::encode).concat())
            .await?;
        while let Some(bytes) = tokio::time::timeout(TIMEOUT, guest.console.read()).await? {
            if bytes.into_iter().any(|byte| decoder.push(byte) == Some(mark)) {
                return Ok(guest);
            }
        }
        bail!("{}", guest.machine.exited().await)
    }

    /// Makes it `target` in place, and says whether that could be done. If not, it runs on as it was.
    pub async fn rewind(&mut self, target: &Snapshot) -> Result<bool> {
        let Some(plan) = self.machine.plan_rewind(target, Default::default()).await? else {
            return Ok(self.machine.resume().await.map(|()| false)?);
        };
        Ok(self.machine.rewind(plan, &()).await.map(|()| true)?)
    }

    /// Has the guest carry out a command, and returns its answer.
    pub async fn ask(&mut self, command: Command) -> Result<u64> {
        self.console.write(&command.encode()).await?;
        self.answer().await.with_context(|| format!("no answer to {command:?}"))
    }

    /// The same, while `work` is done on its machine.
    pub async fn ask_during<T>(
        &mut self,
        command: Command,
        work: impl AsyncFnOnce(&mut Machine) -> T,
    ) -> (Result<u64>, T) {
        let (bytes, console) = (command.encode(), self.console.clone());
        let (sent, done) = tokio::join!(console.write(&bytes), work(&mut self.machine));
        (async { sent.map(|()| self.answer())?.await }.await, done)
    }

    async fn answer(&mut self) -> Result<u64> {
        let mut decoder = Decoder::default();
        while let Some(bytes) = tokio::time::timeout(TIMEOUT, self.console.read()).await? {
            for (position, &byte) in bytes.iter().enumerate() {
                if let Some(answer) = decoder.push(byte) {
                    ensure!(position + 1 == bytes.len(), "stray output: {}", String::from_utf8_lossy(&bytes));
                    return Ok(answer);
                }
            }
        }
        bail!("{}", self.machine.exited().await)
    }
}
