//! The one way to start a guest.
//!
//! Creating, resuming, forking and rewinding differ only in the snapshot and the record that they pass.
//! There is no start without an outbound policy: a sandbox has its record's, and any other guest's caller states one.
//! Dropping a start, or the [`Instance`] that it gave, leaves nothing behind.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aenv_common::{in_parallel, processors};
use aenv_guest_protocol::boot;
use aenv_machine::{Cpu, IoLimits};
use aenv_network::{Network, NetworkLog, Uplink};
use aenv_store::{Layer, Scope, Snapshot};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::admission::{Admission, Permit};
use crate::config::Config;
use crate::disk_reserve::DiskReserve;
use crate::egress::policy;
use crate::error::{Error, Result};
use crate::hooks::Hooks;
use crate::instance::{AdoptionRecord, Instance};
use crate::machine::{Attachments, BootSpec, ForkPoint, Host, Machine, Survivor};
use crate::record::Record;
use crate::starting_volumes::StartingVolumes;
use crate::timings::Timings;
use crate::warm_sizes::WarmSizes;
use aenv_types::{Egress, GuestSetup, Size};

/// A cold boot may take this many times as long as an answer.
const BOOT_TIMEOUT_FACTOR: u32 = 4;
const CACHE_MARGIN_BYTES: u64 = 256 << 20;

/// Refuses a host on which the guest could not go on.
pub(crate) fn check_host(guest: &GuestSetup, host: &Cpu) -> Result<()> {
    let unfit = |needs: &Cpu| Some(Error::Unfit { why: needs.obstacle_on(host)?, needs: needs.clone() });
    guest.cpu.as_ref().and_then(unfit).map_or(Ok(()), Err)
}

/// What a guest starts from.
#[derive(Clone)]
pub(crate) enum Source {
    Boot(Snapshot),
    /// A capture, which may not have finished copying its memory.
    Restore(ForkPoint),
}

impl Source {
    /// All of it, once its memory has been copied.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        match self {
            Source::Boot(snapshot) => Ok(snapshot.clone()),
            Source::Restore(point) => Ok(point.snapshot().await?),
        }
    }
}

impl From<Snapshot> for Source {
    fn from(snapshot: Snapshot) -> Source {
        match snapshot.scope() {
            Scope::DiskOnly => Source::Boot(snapshot),
            Scope::Full => Source::Restore(snapshot.into()),
        }
    }
}

/// What a guest is started as.
#[derive(Clone, Copy)]
enum Role<'a> {
    Sandbox(&'a Record, &'a StartingVolumes, &'a Arc<NetworkLog>),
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
    hooks: Option<Hooks>,
    /// The largest size that a client may choose.
    pub max_size: Size,
    pub network: Option<Arc<Network>>,
    io_limits: IoLimits,
    pub time_limit: Duration,
    pub admission: Admission,
    pub warm_sizes: WarmSizes,
    /// Queues a burst, so that each start has the processor time to meet its timeout.
    starts: Semaphore,
}

impl Launcher {
    pub fn new(host: Host, host_cpu: Cpu, disk: Arc<DiskReserve>, config: &Config) -> Launcher {
        let cores = processors();
        // The package cache and recordings stop well before new work would be refused.
        config.network.iter().for_each(|network| network.keep_free(2 * disk.floor() + CACHE_MARGIN_BYTES));
        let warm_sizes = WarmSizes::new(host.clone(), config.default_size, config.warm_pool);
        Launcher {
            host,
            boot_cpu: config.cpu_baseline.map_or(host_cpu.clone(), |baseline| host_cpu.limited_to(baseline)),
            host_cpu,
            kernel: config.kernel.clone(),
            initramfs: config.initramfs.clone(),
            modules: OnceLock::new(),
            hooks: config.hooks.clone(),
            max_size: config.max_size,
            network: config.network.clone(),
            io_limits: IoLimits { free_bytes: Some(disk.floor()), ..config.io_limits },
            time_limit: config.guest_timeout,
            admission: Admission::new(config.max_running, config.open_files, config.memory_reserve, disk),
            warm_sizes,
            starts: Semaphore::new((4 * cores).max(16)),
        }
    }

    /// Notes the processor and the daemon of a guest that is about to boot, or checks the processor of one that is to go on.
    pub fn fit(&self, guest: &mut GuestSetup, boots: bool) -> Result<()> {
        if boots {
            (guest.cpu, guest.daemon_version) = (Some(self.boot_cpu.clone()), aenv_guest_protocol::VERSION);
        }
        check_host(guest, &self.host_cpu)
    }

    pub fn hooks(&self) -> Result<&Hooks> {
        let missing =
            || Error::Invalid("customExtensionParams need an extension, and this node has none".into());
        self.hooks.as_ref().ok_or_else(missing)
    }

    /// Refuses every start from now on.
    pub fn drain(&self) {
        self.admission.close();
        self.starts.close();
    }

    /// Waits until another guest may be started.
    pub async fn turn(&self) -> Result<SemaphorePermit<'_>> {
        self.starts.acquire().await.map_err(|_| Error::Draining)
    }

    /// Restores or boots a guest, and waits until it is ready to serve as `sandbox`.
    pub async fn start(
        &self,
        source: Source,
        sandbox: &Record,
        volumes: &StartingVolumes,
        log: &Arc<NetworkLog>,
        permit: Permit,
        timings: &mut Timings,
    ) -> Result<Instance> {
        self.launch(source, Role::Sandbox(sandbox, volumes, log), permit, timings).await
    }

    /// Boots a guest that is no sandbox.
    pub async fn boot_internal(
        &self,
        disks: Snapshot,
        mode: boot::Mode,
        egress: &Egress,
        permit: Permit,
    ) -> Result<Instance> {
        self.launch(Source::Boot(disks), Role::Internal(&mode, egress), permit, &mut Timings::start()).await
    }

    /// Restores a guest that is no sandbox.
    pub async fn restore_internal(
        &self,
        snapshot: Snapshot,
        egress: &Egress,
        permit: Permit,
    ) -> Result<Instance> {
        let role = Role::Internal(&boot::Mode::Sandbox, egress);
        self.launch(snapshot.into(), role, permit, &mut Timings::start()).await
    }

    async fn launch(
        &self,
        source: Source,
        role: Role<'_>,
        permit: Permit,
        timings: &mut Timings,
    ) -> Result<Instance> {
        let none = StartingVolumes::default();
        let (sandbox, volumes, mode, egress, log) = match role {
            Role::Sandbox(record, volumes, log) => {
                (Some(record), volumes, record.guest.boot_mode(), &record.egress, log.clone())
            }
            Role::Internal(mode, egress) => (None, &none, mode.clone(), egress, Arc::default()),
        };
        let _turn = self.turn().await?;
        timings.lap("queue");
        let boots = matches!(source, Source::Boot(_));
        let (mut uplink, mut tap) = (None, None);
        if let Some(network) = &self.network {
            (uplink, tap) = Some(network.connect(&policy(egress)?, log).await?).unzip();
            timings.lap("network");
        }
        let mut announced = None;
        if let (Some(hooks), Some(sandbox)) = (&self.hooks, sandbox) {
            announced = Some(hooks.start(sandbox, uplink.as_ref(), boots).await?);
            timings.lap("hook");
        }
        let stored_fd = uplink.as_ref().map(Uplink::namespace).transpose()?;
        let attachments =
            Attachments { tap, limits: self.io_limits, stored_fd, chains: volumes.chains_at_start() };
        let machine = match &source {
            Source::Boot(snapshot) => {
                let extra = announced.as_ref().map_or("", |hook| &hook.extra_boot_args);
                self.boot(snapshot, format!("{} {extra}", mode.kernel_argument()), attachments).await?
            }
            Source::Restore(point) => self.host.fork(point, attachments).await?,
        };
        timings.lap(if boots { "boot" } else { "restore" });

        aenv_common::failpoint::reach("start.running");

        let mut instance = Instance::new(machine, permit, uplink, announced, self.time_limit);
        if let Err(error) = instance.make_ready(sandbox, volumes).await {
            instance.machine.kill().await;
            return Err(error);
        }
        instance.offer_authority(egress).await;
        timings.lap("ready");
        instance.permit.settle_soon();
        if let Some(sandbox) = sandbox {
            self.warm_sizes.used(sandbox.size);
        }
        Ok(instance)
    }

    /// Takes over the networks of guests that an earlier server started, many at once. Blocks.
    pub fn adopt_networks(
        &self,
        survivors: &mut [Survivor<AdoptionRecord<Record>>],
    ) -> Vec<Result<Option<Uplink>>> {
        let runtime = tokio::runtime::Handle::current();
        let adopt = |survivor: &mut Survivor<AdoptionRecord<Record>>| {
            let (_entered, Some(address)) = (runtime.enter(), survivor.owner.address) else {
                return Ok(None);
            };
            match (&self.network, survivor.stored_fd.take()) {
                (Some(network), Some(namespace)) => {
                    let mut uplink =
                        network.adopt(namespace, address, &policy(&survivor.owner.record.egress)?)?;
                    uplink.close_namespace();
                    uplink.set_trusted(survivor.owner.is_trusted);
                    Ok(Some(uplink))
                }
                (None, _) => Err(Error::Invalid("the node has no network any more".into())),
                (_, None) => Err(Error::Guest("its VMM has lost its network".into())),
            }
        };
        // Each mostly waits for the kernel.
        let Ok(uplinks) = in_parallel(survivors, 8 * processors(), |one| Ok::<_, Infallible>(adopt(one)));
        uplinks
    }

    /// Takes over a guest that an earlier server started.
    pub fn adopt(
        &self,
        survivor: Survivor<AdoptionRecord<Record>>,
        uplink: Option<Uplink>,
    ) -> (Record, Instance) {
        let AdoptionRecord { record, run, instance_id, .. } = survivor.owner;
        let announced =
            self.hooks.as_ref().zip(instance_id).map(|(hooks, id)| hooks.announced(&record.id, id));
        let permit = self.admission.force_acquire();
        let mut instance = Instance::new(survivor.machine, permit, uplink, announced, self.time_limit);
        instance.run = run;
        instance.permit.settle_soon();
        (record, instance)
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
        let time_limit = self.time_limit * BOOT_TIMEOUT_FACTOR;
        match timeout(time_limit, machine.wait_for_guest()).await {
            Ok(booted) => Ok(booted.map(|()| machine)?),
            Err(_) => Err(Error::Guest(format!(
                "it did not boot within {} s; its console ends:\n{}",
                time_limit.as_secs(),
                machine.console_tail()
            ))),
        }
    }
}
