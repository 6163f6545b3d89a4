//! One node: it opens what an earlier server left, finds sandboxes, and pauses them all when it stops.

mod starts;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use aenv_cluster::Member;
use aenv_machine::{Baseline, IoLimits};
use aenv_store::Store;
use tokio::task::JoinSet;

pub use self::starts::NewSandbox;
use crate::archive::{Archive, PAUSED};
use crate::catalog::{Catalog, Entry, SnapshotRecord};
use crate::cluster::Doubts;
use crate::disk_reserve::DiskReserve;
use crate::driver::Operation;
use crate::error::{Error, Result};
use crate::hooks::Hooks;
use crate::journal::Journal;
use crate::launcher::Launcher;
use crate::lifecycle::{Event, Kept, State};
use crate::lineage::{Descent, Lineage};
use crate::machine::Host;
use crate::name::Name;
use crate::record::{Record, Size};
use crate::registry::Registry;
use crate::sandbox::Sandbox;
use crate::secret::{ID_LEN, new_id};
use crate::statistics::Latencies;
use crate::templates;
use crate::timings::Timings;
use crate::turns::Turns;
use crate::volume::{VolumeIndex, Volumes};
use crate::{adoption, blocking};

/// How a node is set up.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where its records are.
    pub data_dir: PathBuf,
    /// The guests' kernel.
    pub kernel: PathBuf,
    /// The guests' initramfs, which holds their daemon.
    pub initramfs: Option<PathBuf>,
    /// The layer with the kernel's modules.
    pub modules: Option<PathBuf>,
    /// The layer that the template `base` boots.
    pub base_disk: PathBuf,
    /// The size of `base`.
    pub default_size: Size,
    /// The largest size that a client may choose.
    pub max_size: Size,
    /// How many sandboxes may run at once.
    pub max_running: Option<usize>,
    /// The bytes of the host's memory that a start must leave available; a tenth if absent.
    pub memory_reserve: Option<u64>,
    /// The bytes of the disk that are kept for pausing sandboxes; a twentieth, up to 8 GiB, if absent.
    pub disk_reserve: Option<u64>,
    /// How long a guest may take to answer.
    pub guest_timeout: Duration,
    /// Bounds on each guest's I/O.
    pub io_limits: IoLimits,
    /// How many VMMs are kept ready, of the default size and of each that was used lately.
    pub warm_pool: usize,
    /// Guests' way out. Without it they reach nothing, which meets every policy.
    pub network: Option<Arc<aenv_network::Network>>,
    /// The operator's extension.
    pub hooks: Option<Hooks>,
    /// The most that guests are offered of the host's processor.
    pub cpu_baseline: Option<Baseline>,
    /// The node's place in a cluster, if it is in one. See [`Node::join`].
    pub member: Option<Arc<Member>>,
}

/// How a node's starts have gone since it was opened.
#[derive(Clone, Copy, Debug)]
pub struct Counts {
    /// Sandboxes that run or are paused.
    pub sandboxes: usize,
    /// Guests that run or are starting.
    pub guests: usize,
    /// Sandboxes created or forked.
    pub created: u64,
    /// Those that failed to start.
    pub failed: u64,
}

/// What the node and every sandbox's driver share.
pub(crate) struct Services {
    pub launcher: Launcher,
    pub catalog: Catalog,
    pub paused: Archive,
    pub volumes: VolumeIndex,
    pub registry: Registry,
    /// By origin and size, so that a burst of creates causes one boot.
    pub resizing: Turns<(String, Size)>,
    /// By a new template's first name, for as long as it is being given its names.
    pub naming: Turns<Option<String>>,
    pub max_size: Size,
    pub latencies: Latencies,
    /// Whoever takes a sandbox up holds its turn, so that it gets one driver.
    pub claims: Turns<String>,
    pub doubts: Doubts,
    created: AtomicU64,
    failed: AtomicU64,
}

impl Services {
    /// An ID for a sandbox or a snapshot. In a cluster it tells gateways which node made it.
    pub fn new_id(&self) -> String {
        let tag = self.paused.member().map(|member| member.tag.to_string()).unwrap_or_default();
        format!("{}{tag}", &new_id()[..ID_LEN - tag.len()])
    }

    pub fn hooks(&self) -> Result<&Hooks> {
        let missing =
            || Error::Invalid("customExtensionParams need an extension, and this node has none".into());
        self.launcher.hooks.as_ref().ok_or_else(missing)
    }
}

/// A handle to the node.
#[derive(Clone)]
pub struct Node(pub(crate) Arc<Services>);

impl Node {
    /// Takes up what an earlier server left, sweeps the store, and sees that `base` exists. Dropping this
    /// may kill that server's guests.
    pub async fn open(config: Config, store: Store, host: Host) -> Result<Node> {
        let (data_dir, layers, member) = (config.data_dir.clone(), store.clone(), config.member.clone());
        let reserve = config.disk_reserve;
        let (disk, catalog, volumes, (paused, records)) = blocking(move || {
            Ok::<_, Error>((
                DiskReserve::open(&data_dir, reserve)?,
                Catalog::open(&data_dir, layers.clone(), member.clone())?,
                VolumeIndex::open(&data_dir, layers.clone(), member.clone())?,
                Archive::open(&data_dir, PAUSED, layers, member)?,
            ))
        })
        .await?;
        paused.leave_to(catalog.archive().clone());
        let services = Arc::new(Services {
            launcher: Launcher::new(
                host.clone(),
                host.cpu(config.default_size.shape()).await?,
                disk,
                &config,
            ),
            catalog,
            paused,
            volumes,
            registry: Registry::default(),
            resizing: Turns::new(),
            naming: Turns::new(),
            max_size: config.max_size,
            latencies: Latencies::default(),
            claims: Turns::new(),
            doubts: Doubts::new(config.member.is_some()),
            created: AtomicU64::new(0),
            failed: AtomicU64::new(0),
        });
        adoption::take_up(&services, records).await?;
        store.sweep();
        Volumes(services.clone()).recover().await;
        templates::ensure_base(&services, store, &config).await?;
        services.catalog.snapshot_to_start(&*services.catalog.resolve(templates::BASE)?).await?;
        services.launcher.warm_sizes.adjust(config.default_size).await?;
        templates::sweep_sizes(&services).await?;
        crate::images::sweep_boots(&services).await?;
        Ok(Node(services))
    }

    /// The templates and snapshots.
    pub fn catalog(&self) -> &Catalog {
        &self.0.catalog
    }

    /// The volumes.
    pub fn volumes(&self) -> Volumes {
        Volumes(self.0.clone())
    }

    /// The running or paused sandbox with this ID.
    pub fn sandbox(&self, id: &str) -> Result<Sandbox> {
        self.0.registry.get(id)
    }

    /// Every running or paused sandbox, in no order.
    pub fn sandboxes(&self) -> Vec<Sandbox> {
        self.0.registry.all()
    }

    /// A sandbox's log, with its console up to date. It outlives the sandbox for a while.
    pub async fn journal(&self, id: &str) -> Result<Arc<Journal>> {
        match self.sandbox(id) {
            Ok(sandbox) => {
                // This fails only if the sandbox has just ended, and then the log is complete.
                let _ = sandbox.run(Operation::ReadConsole).await;
                Ok(sandbox.shared.journal.clone())
            }
            Err(error) => self.0.registry.journal_of_dead(id).ok_or(error),
        }
    }

    /// Takes a snapshot of a sandbox. In a cluster, one with a name is stored first, so that all nodes know it.
    pub async fn snapshot(
        &self,
        sandbox: &Sandbox,
        name: Option<Name>,
        kept: Kept,
    ) -> Result<(Arc<Entry>, Timings)> {
        self.check_disk()?;
        let (entry, timings) = sandbox.snapshot(name, kept).await?;
        if entry.record.name.is_some() {
            self.0.catalog.spread(std::slice::from_ref(&entry)).await;
        }
        Ok((entry, timings))
    }

    /// A sandbox's place in the tree.
    pub fn descent_of_sandbox(&self, record: &Record) -> Descent {
        self.descent(&record.lineage)
    }

    /// A snapshot's place in the tree.
    pub fn descent_of_snapshot(&self, record: &SnapshotRecord) -> Descent {
        self.descent(&record.lineage)
    }

    fn descent(&self, lineage: &Lineage) -> Descent {
        if let Some(parent) = lineage.forked_from.as_ref().and_then(|id| self.sandbox(id).ok()) {
            let parent = parent.record();
            return lineage.descent(Some((&parent.id, &parent.lineage)));
        }
        let parent = lineage.ancestors.iter().find_map(|id| self.0.catalog.get(id));
        lineage.descent(parent.as_ref().map(|entry| (entry.record.id.as_str(), &entry.record.lineage)))
    }

    /// How starts have gone.
    pub fn counts(&self) -> Counts {
        Counts {
            sandboxes: self.0.registry.count(),
            guests: self.0.launcher.admission.seated(),
            created: self.0.created.load(Ordering::Relaxed),
            failed: self.0.failed.load(Ordering::Relaxed),
        }
    }

    /// Whether the node is cordoned, or [`Self::shut_down`] has begun.
    pub fn is_draining(&self) -> bool {
        self.0.registry.is_closed() || self.0.launcher.admission.is_cordoned()
    }

    /// Fails if the disk is down to its reserve. Whatever would take room asks first.
    pub fn check_disk(&self) -> Result<()> {
        self.0.launcher.admission.disk.check()
    }

    /// Has the node refuse new guests, or take them again.
    pub fn cordon(&self, is_cordoned: bool) {
        self.0.launcher.admission.cordon(is_cordoned);
    }

    /// How many more guests it would admit, and the processor that it has for them.
    pub fn capacity(&self) -> (u64, &aenv_machine::Cpu) {
        (self.0.launcher.admission.room(), &self.0.launcher.host_cpu)
    }

    /// Starts nothing more, and pauses every sandbox. Returns the IDs of those that could not be paused.
    pub async fn shut_down(&self) -> Vec<String> {
        self.0.launcher.drain();
        self.0.registry.close();
        let mut pauses = JoinSet::new();
        for sandbox in self.sandboxes() {
            pauses.spawn(async move {
                // The driver logs a failure; the state tells whether it matters.
                let _ = sandbox.run(Operation::Plain(Event::Shutdown)).await;
                sandbox.record()
            });
        }
        let records = pauses.join_all().await.into_iter();
        records
            .filter(|record| matches!(record.lifecycle.state, State::Running { .. }))
            .map(|record| record.id.clone())
            .collect()
    }
}
