//! One node: it opens what an earlier server left, finds sandboxes, and pauses them all when it stops.

mod adoption;
mod builds;
mod lookup;
mod memory_pressure;
mod snapshot_files;
mod snapshots;
mod starts;
mod statistics;
mod volume_content;
mod volumes;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aenv_catalog::{BASE, Catalog, Snapshots};
use aenv_cluster::{Membership, Ownership};
use aenv_common::{KeyedMutex, blocking};
use aenv_store::Store;
use aenv_types::Time;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

pub use self::builds::NewTemplate;
pub use self::starts::NewSandbox;
pub use self::statistics::Statistics;
pub use self::volume_content::Serving;
pub use self::volumes::Volumes;
use crate::config::Config;
use crate::disk_reserve::DiskReserve;
use crate::driver::Drivers;
use crate::error::{Error, Result};
use crate::helper_vm::HelperVms;
use crate::launcher::Launcher;
use crate::lifecycle::{Event, State};
use crate::machine::Host;
use crate::operation::Operation;
use crate::record::{Ids, Record};
use crate::sandbox::Sandbox;
use crate::sandbox_log::SandboxLog;
use crate::templates::Templates;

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

struct Parts {
    drivers: Arc<Drivers>,
    templates: Arc<Templates>,
    helpers: HelperVms,
    readers: Arc<Semaphore>,
    /// By a new template's first name, for as long as it is being given its names.
    naming: KeyedMutex<Option<String>>,
    /// By the ID of a sandbox that is being looked for, so that it gets one driver.
    lookups: KeyedMutex<String>,
    /// By the checkpoint's ID.
    promotions: KeyedMutex<String>,
    created: AtomicU64,
    failed: AtomicU64,
}

/// A handle to the node.
#[derive(Clone)]
pub struct Node(Arc<Parts>);

impl Node {
    /// Takes over what an earlier server left, sweeps the store, and sees that `base` exists. Dropping this
    /// may kill that server's guests.
    pub async fn open(config: Config, store: Store, host: Host) -> Result<Node> {
        let (data_dir, reserve, layers) = (config.data_dir.clone(), config.disk_reserve, store.clone());
        let coordinator = config.member.clone().map(aenv_cluster::coordinator);
        let open = move || {
            Ok::<_, Error>((
                Catalog::open(&data_dir, layers, coordinator)?,
                DiskReserve::open(&data_dir, reserve)?,
            ))
        };
        let ((catalog, paused), disk) = blocking(open).await?;
        let cpu = host.cpu(config.default_size.shape()).await?;
        let launcher = Arc::new(Launcher::new(host, cpu, disk, &config));
        let ownership = config.member.clone().map(|member| Ownership::new(member, catalog.clone()));
        let ids = Ids(ownership.as_ref().map(|ownership| ownership.tag().to_string()).unwrap_or_default());
        let (naming, lookups, promotions, created, failed) = Default::default();
        let node = Node(Arc::new(Parts {
            templates: Templates::new(launcher.clone(), catalog.snapshots.clone(), ids.clone()),
            helpers: HelperVms::new(launcher.clone(), catalog.snapshots.clone()),
            readers: snapshot_files::reader_turns(),
            drivers: Drivers::new(launcher, catalog, ownership, ids),
            naming,
            lookups,
            promotions,
            created,
            failed,
        }));
        memory_pressure::watch(Arc::downgrade(&node.0.drivers)).map_err(Error::file(&config.data_dir))?;
        node.adopt_all(paused).await?;
        store.sweep();
        node.catalog().volumes.recover().await;
        node.0.templates.ensure_base(store, &config).await?;
        node.snapshots().snapshot_to_start(&*node.snapshots().resolve(BASE)?).await?;
        node.launcher().warm_sizes.adjust(config.default_size).await?;
        node.snapshots().begin_pruning().await?;
        node.snapshots().remove_orphans().await?;
        node.0.templates.remove_stale_boots().await?;
        Ok(node)
    }

    /// All that the node has stored.
    pub fn catalog(&self) -> &Catalog {
        &self.0.drivers.catalog
    }

    /// The catalog's templates and snapshots.
    pub fn snapshots(&self) -> &Arc<Snapshots> {
        &self.catalog().snapshots
    }

    /// The operations on its volumes.
    pub fn volumes(&self) -> Volumes {
        Volumes(self.clone())
    }

    /// Its place in its cluster, if it is in one.
    pub fn ownership(&self) -> Option<&Ownership> {
        self.0.drivers.ownership.as_ref()
    }

    /// Joins its cluster as soon as etcd answers. Gateways must be able to reach the node by now.
    pub fn join(&self) -> Option<Membership> {
        Some(self.ownership()?.join(self.clone()))
    }

    fn launcher(&self) -> &Launcher {
        &self.0.drivers.launcher
    }

    /// The running or paused sandbox with this ID.
    pub fn sandbox(&self, id: &str) -> Result<Sandbox> {
        self.0.drivers.registry.get(id)
    }

    /// Every running or paused sandbox, in no order.
    pub fn sandboxes(&self) -> Vec<Sandbox> {
        self.0.drivers.registry.all()
    }

    /// The first `count` sandboxes that are wanted, by when they started and their IDs, beyond `after`.
    pub fn sandboxes_in_order(
        &self,
        after: Option<(Time, &str)>,
        is_ascending: bool,
        count: usize,
        is_wanted: impl Fn(&Record) -> bool,
    ) -> Vec<Arc<Record>> {
        self.0.drivers.registry.in_order(after, is_ascending, count, is_wanted)
    }

    /// A sandbox's log, with its console up to date. It outlives the sandbox for a while.
    pub async fn log(&self, id: &str) -> Result<Arc<SandboxLog>> {
        match self.sandbox(id) {
            Ok(sandbox) => {
                // This fails only if the sandbox has just ended, and then the log is complete.
                let _ = sandbox.run(Operation::Plain(Event::ReadConsole)).await;
                Ok(sandbox.shared.log.clone())
            }
            Err(error) => self.0.drivers.registry.log_of_ended(id).ok_or(error),
        }
    }

    /// How starts have gone.
    pub fn counts(&self) -> Counts {
        Counts {
            sandboxes: self.0.drivers.registry.count(),
            guests: self.launcher().admission.admitted(),
            created: self.0.created.load(Ordering::Relaxed),
            failed: self.0.failed.load(Ordering::Relaxed),
        }
    }

    /// Whether the node is cordoned, or [`Self::shut_down`] has begun.
    pub fn is_draining(&self) -> bool {
        self.0.drivers.registry.is_closed() || self.launcher().admission.is_cordoned()
    }

    /// Fails if the disk is down to its reserve. Whatever would take room asks first.
    pub fn check_disk(&self) -> Result<()> {
        self.launcher().admission.disk.check()
    }

    /// Has the node refuse new guests, or take them again.
    pub fn cordon(&self, is_cordoned: bool) {
        self.launcher().admission.cordon(is_cordoned);
    }

    /// How many more guests it would admit, and the processor that it has for them.
    pub fn capacity(&self) -> (u64, &aenv_machine::Cpu) {
        (self.launcher().admission.room(), &self.launcher().host_cpu)
    }

    /// Starts nothing more, and pauses every sandbox. Returns the IDs of those that could not be paused.
    pub async fn shut_down(&self) -> Vec<String> {
        self.launcher().drain();
        self.0.drivers.registry.close();
        let (mut pauses, mut records) = (JoinSet::new(), Vec::new());
        for sandbox in self.sandboxes() {
            // On a full node, all at once would run out of files, and leave guests unsaved.
            if pauses.len() >= self.launcher().admission.pauses_at_once() {
                records
                    .extend(pauses.join_next().await.map(|paused| paused.expect("a pause does not panic")));
            }
            pauses.spawn(async move {
                // The driver logs a failure; the state tells whether it matters.
                let _ = sandbox.run(Operation::Plain(Event::Shutdown)).await;
                sandbox.record()
            });
        }
        records.extend(pauses.join_all().await);
        records
            .into_iter()
            .filter(|record| matches!(record.lifecycle.state, State::Running { .. }))
            .map(|record| record.id.clone())
            .collect()
    }
}
