//! The one way to start a guest, and the guest that comes of it.
//!
//! Creating, resuming, forking and rewinding differ only in the snapshot and the record that they pass.
//! There is no start without an outbound policy: a sandbox has its record's, and any other guest's caller states one.
//! Dropping a start, or the [`Instance`] that it gave, leaves nothing behind.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aenv_common::processors;
use aenv_guest_protocol::{Request, boot};
use aenv_machine::{Cpu, IoLimits};
use aenv_network::{Network, Uplink};
use aenv_store::{Layer, Snapshot};
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::admission::{Admission, Seat};
use crate::control;
use crate::disk_reserve::DiskReserve;
use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::hooks::{Announced, Hooks};
use crate::lifecycle::Kept;
use crate::link::{Ending, Link};
use crate::machine::{AfterCapture, Attachments, BootSpec, ForkPoint, Host, Machine, Survivor};
use crate::node::Config;
use crate::record::{GuestSetup, Record};
use crate::timings::Timings;
use crate::volume::Attachment;
use crate::warm_sizes::WarmSizes;

/// A cold boot may take this many times as long as an answer.
const BOOT_PATIENCE: u32 = 4;
/// How long a failed exchange waits to hear that the guest has died, which explains it better.
const EXIT_GRACE: Duration = Duration::from_secs(1);

/// What a guest starts from.
#[derive(Clone)]
pub(crate) enum Source {
    Disks(Snapshot),
    /// A capture, which may not have finished copying its memory.
    Memory(ForkPoint),
}

impl Source {
    /// All of it, once its memory has been copied.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        match self {
            Source::Disks(snapshot) => Ok(snapshot.clone()),
            Source::Memory(point) => Ok(point.snapshot().await?),
        }
    }
}

impl From<Snapshot> for Source {
    fn from(snapshot: Snapshot) -> Source {
        if snapshot.machine_state.is_empty() {
            Source::Disks(snapshot)
        } else {
            Source::Memory(snapshot.into())
        }
    }
}

/// What a guest is started as.
#[derive(Clone, Copy)]
enum Role<'a> {
    Sandbox(&'a Record, &'a Attachment),
    /// No client sees it.
    Internal(&'a boot::Mode, &'a Egress),
}

pub(crate) struct Launcher {
    pub host: Host,
    /// What the host has, and what a guest that boots is offered.
    pub host_cpu: Cpu,
    pub boot_cpu: Cpu,
    kernel: PathBuf,
    initramfs: Option<PathBuf>,
    /// Those of `kernel`. It is the layer that `base` has, so that it is stored once.
    pub modules: OnceLock<Layer>,
    pub hooks: Option<Hooks>,
    network: Option<Arc<Network>>,
    io_limits: IoLimits,
    patience: Duration,
    pub admission: Admission,
    pub warm_sizes: WarmSizes,
    /// Queues a burst, so that each start has the processor time to meet its timeout.
    turns: Semaphore,
}

/// A guest that has taken on its identity.
pub(crate) struct Instance {
    pub machine: Machine,
    pub link: Link,
    pub seat: Seat,
    pub uplink: Option<Uplink>,
    /// How many guests a rewind has replaced since the sandbox was last paused.
    pub run: u64,
    /// Whether an earlier server started it.
    pub is_adopted: bool,
    ending: watch::Sender<Option<Ending>>,
    announced: Option<Announced>,
}

/// What the next server finds of a running sandbox. Fields are never removed or renamed, and a new one
/// has a default.
#[derive(Serialize, Deserialize)]
pub(crate) struct Legacy<R> {
    pub record: R,
    pub run: u64,
    /// Its uplink's.
    address: Option<Ipv4Addr>,
    /// What the extension knows this run by.
    instance_id: Option<String>,
}

impl Launcher {
    pub fn new(host: Host, host_cpu: Cpu, disk: Arc<DiskReserve>, config: &Config) -> Launcher {
        let cores = processors();
        let warm_sizes = WarmSizes::new(host.clone(), config.default_size, config.warm_pool);
        Launcher {
            host,
            boot_cpu: config.cpu_baseline.map_or(host_cpu.clone(), |baseline| host_cpu.limited_to(baseline)),
            host_cpu,
            kernel: config.kernel.clone(),
            initramfs: config.initramfs.clone(),
            modules: OnceLock::new(),
            hooks: config.hooks.clone(),
            network: config.network.clone(),
            io_limits: IoLimits { free_bytes: Some(disk.floor()), ..config.io_limits },
            patience: config.guest_timeout,
            admission: Admission::new(config.max_running, config.memory_reserve, disk),
            warm_sizes,
            turns: Semaphore::new((4 * cores).max(16)),
        }
    }

    /// Notes the processor and the daemon of a guest that is about to boot, or checks the processor of one that is to go on.
    pub fn fit(&self, guest: &mut GuestSetup, boots: bool) -> Result<()> {
        if boots {
            (guest.cpu, guest.daemon_version) = (Some(self.boot_cpu.clone()), aenv_guest_protocol::VERSION);
        }
        guest.check_host(&self.host_cpu)
    }

    /// Refuses every start from now on.
    pub fn drain(&self) {
        self.admission.close();
        self.turns.close();
    }

    /// Restores or boots a guest, and waits until it is ready to serve as `sandbox`.
    pub async fn start(
        &self,
        source: Source,
        sandbox: &Record,
        volumes: &Attachment,
        seat: Seat,
        timings: &mut Timings,
    ) -> Result<Instance> {
        self.launch(source, Role::Sandbox(sandbox, volumes), seat, timings).await
    }

    /// Boots a guest that is no sandbox.
    pub async fn boot_internal(
        &self,
        disks: Snapshot,
        mode: boot::Mode,
        egress: &Egress,
        seat: Seat,
    ) -> Result<Instance> {
        self.launch(Source::Disks(disks), Role::Internal(&mode, egress), seat, &mut Timings::start()).await
    }

    /// Restores a guest that is no sandbox.
    pub async fn restore_internal(
        &self,
        snapshot: Snapshot,
        egress: &Egress,
        seat: Seat,
    ) -> Result<Instance> {
        let role = Role::Internal(&boot::Mode::Sandbox, egress);
        self.launch(snapshot.into(), role, seat, &mut Timings::start()).await
    }

    async fn launch(
        &self,
        source: Source,
        role: Role<'_>,
        seat: Seat,
        timings: &mut Timings,
    ) -> Result<Instance> {
        let none = Attachment::default();
        let (sandbox, volumes, mode, egress) = match role {
            Role::Sandbox(record, volumes) => {
                (Some(record), volumes, record.guest.boot_mode(), &record.egress)
            }
            Role::Internal(mode, egress) => (None, &none, mode.clone(), egress),
        };
        let _turn = self.turns.acquire().await.map_err(|_| Error::Draining)?;
        timings.lap("queue");
        let boots = matches!(source, Source::Disks(_));
        let (mut uplink, mut tap) = (None, None);
        if let Some(network) = &self.network {
            (uplink, tap) = Some(network.connect(&egress.policy()?).await?).unzip();
            timings.lap("network");
        }
        let mut announced = None;
        if let (Some(hooks), Some(sandbox)) = (&self.hooks, sandbox) {
            announced = Some(hooks.start(sandbox, uplink.as_ref(), boots).await?);
            timings.lap("hook");
        }
        let keepsake = uplink.as_ref().map(Uplink::namespace).transpose()?;
        let attachments =
            Attachments { tap, limits: self.io_limits, keepsake, chains: volumes.chains_at_start() };
        let machine = match &source {
            Source::Disks(snapshot) => {
                let extra = announced.as_ref().map_or("", |hook| &hook.extra_boot_args);
                self.boot(snapshot, format!("{} {extra}", mode.kernel_argument()), attachments).await?
            }
            Source::Memory(point) => self.host.fork(point, attachments).await?,
        };
        timings.lap(if boots { "boot" } else { "restore" });

        aenv_failpoint::reach("start.running");

        let mut instance = self.instance(machine, seat, uplink, announced);
        let ready = async {
            instance.replace_disks(volumes).await?;
            instance.ask(&control::init(sandbox)).await
        };
        if let Err(error) = ready.await {
            instance.machine.kill().await;
            return Err(error);
        }
        timings.lap("ready");
        instance.seat.settle_soon();
        if let Some(sandbox) = sandbox {
            self.warm_sizes.used(sandbox.size);
        }
        Ok(instance)
    }

    fn instance(
        &self,
        machine: Machine,
        seat: Seat,
        uplink: Option<Uplink>,
        announced: Option<Announced>,
    ) -> Instance {
        let (ending, ended) = watch::channel(None);
        let link = Link {
            dialer: machine.dialer(),
            pid: machine.pid(),
            ending: ended,
            patience: self.patience,
            _visit: None,
        };
        Instance { machine, link, seat, uplink, run: 0, is_adopted: false, ending, announced }
    }

    /// Takes over a guest that an earlier server started, and says whether that worked for its network.
    pub fn adopt(&self, survivor: Survivor<Legacy<Record>>) -> (Record, Instance, Result<()>) {
        let Legacy { record, run, address, instance_id } = survivor.owner;
        let uplink = address.map(|address| match (&self.network, survivor.keepsake) {
            (Some(network), Some(namespace)) => {
                Ok(network.adopt(namespace, address, &record.egress.policy()?)?)
            }
            (None, _) => Err(Error::Invalid("the node has no network any more".into())),
            (_, None) => Err(Error::Guest("its VMM has lost its network".into())),
        });
        let (uplink, network) = match uplink.transpose() {
            Ok(uplink) => (uplink, Ok(())),
            Err(error) => (None, Err(error)),
        };
        let announced =
            self.hooks.as_ref().zip(instance_id).map(|(hooks, id)| hooks.announced(&record.id, id));
        let instance = self.instance(survivor.machine, self.admission.insist(), uplink, announced);
        instance.seat.settle_soon();
        (record, Instance { run, is_adopted: true, ..instance }, network)
    }

    async fn boot(
        &self,
        snapshot: &Snapshot,
        extra_cmdline: String,
        attachments: Attachments,
    ) -> Result<Machine> {
        let spec = BootSpec {
            kernel: self.kernel.clone(),
            initramfs: self.initramfs.clone(),
            // Each character on the console is an exit to the VMM.
            extra_cmdline: format!("quiet {extra_cmdline}"),
            cpu: Some(self.boot_cpu.clone()),
            vcpus: snapshot.vcpus,
            memory_bytes: snapshot.memory_bytes,
            disks: snapshot.disks.clone(),
            modules: self.modules.get().cloned(),
        };
        let mut machine = self.host.boot(spec, attachments).await?;
        let patience = self.patience * BOOT_PATIENCE;
        match timeout(patience, machine.wait_for_guest()).await {
            Ok(booted) => Ok(booted.map(|()| machine)?),
            Err(_) => Err(Error::Guest(format!(
                "it did not boot within {} s; its console ends:\n{}",
                patience.as_secs(),
                machine.console_tail()
            ))),
        }
    }
}

impl Instance {
    /// Has the guest outlive this server as `record`.
    pub fn entrust(&mut self, record: &Record) -> Result<()> {
        let address = self.uplink.as_ref().map(Uplink::address);
        let instance_id = self.announced.as_ref().map(|announced| announced.instance_id.clone());
        Ok(self.machine.entrust(&Legacy { record, run: self.run, address, instance_id })?)
    }

    /// Gives a restored guest the volumes that have changed since it was captured. It forgets what it knew of them.
    async fn replace_disks(&mut self, volumes: &Attachment) -> Result<()> {
        let positions = Vec::from_iter(volumes.replacements().map(|(disk, ..)| disk - 1));
        if !positions.is_empty() {
            self.ask(&Request::ReleaseDrives { positions }).await?;
        }
        for (disk, stack, chain) in volumes.replacements() {
            self.machine.replace_disk(disk, stack.clone(), Some(chain.clone())).await?;
        }
        Ok(())
    }

    /// Has the guest daemon carry out a request. Safe to drop.
    pub async fn ask(&mut self, request: &Request) -> Result<()> {
        let patience = self.link.patience;
        let error = tokio::select! {
            exit = self.machine.exited() => return Err(Error::Guest(exit.to_string())),
            answer = timeout(patience, control::ask(&self.link.dialer, request)) => match answer {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(error)) => error,
                Err(_) => return Err(Error::Unresponsive(patience.as_secs())),
            },
        };
        let exit = timeout(EXIT_GRACE, self.machine.exited()).await;
        Err(Error::Guest(exit.map_or_else(|_| error.to_string(), |exit| exit.to_string())))
    }

    /// Captures the guest. If only its disks are kept, it should have been asked to sync first.
    pub async fn capture(&mut self, kept: Kept, after: AfterCapture) -> Result<Snapshot> {
        Ok(match kept {
            Kept::Everything => self.machine.capture(after).await?,
            Kept::Disks => self.machine.capture_disks(after).await?,
        })
    }

    /// Tells open streams why they are about to break, and returns once the VMM is gone.
    pub async fn stop(self, ending: Ending) {
        self.ending.send_replace(Some(ending));
        self.machine.kill().await;
    }
}
