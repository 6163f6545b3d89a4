//! One node: it creates and forks sandboxes, finds them, and pauses them all when it stops.
//!
//! A new sandbox becomes known in one synchronous move after its guest is ready. Until then it belongs
//! to its caller's future, and goes when that is dropped, or with the server.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use aenv_cluster::Member;
use aenv_machine::{Baseline, IoLimits};
use aenv_store::{Stack, Store};
use tokio::task::JoinSet;

use crate::archive::{Archive, PAUSED};
use crate::catalog::{Catalog, Entry, SnapshotRecord};
use crate::cluster::{Claims, Doubts};
use crate::drive::Drive;
use crate::driver::{self, Operation};
use crate::egress::Egress;
use crate::error::{Error, Result, describe};
use crate::hooks::{ExtensionParams, Hooks};
use crate::journal::Journal;
use crate::launcher::{Instance, Launcher, Source};
use crate::lifecycle::{Event, Kept, Lifecycle, OnTimeout, Seconds, State};
use crate::limits;
use crate::lineage::{Descent, Lineage};
use crate::machine::Host;
use crate::name::Name;
use crate::record::{Ingress, Record, Size, SizeRequest, disks_only, now};
use crate::registry::Registry;
use crate::sandbox::Sandbox;
use crate::secret::{ID_LEN, new_id};
use crate::statistics::Latencies;
use crate::templates::{self, Resizer};
use crate::timings::Timings;
use crate::volume::{Hold, VolumeIndex, Volumes};
use crate::{adoption, blocking, to_the_end};

/// How a node is set up.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where its records are.
    pub data_dir: PathBuf,
    /// The guests' kernel.
    pub kernel: PathBuf,
    /// The guests' initramfs, which holds their daemon.
    pub initramfs: Option<PathBuf>,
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

/// What a client asks of a new sandbox.
#[derive(Clone, Debug)]
pub struct NewSandbox {
    /// The ID or name of a template or a snapshot.
    pub template: String,
    /// Its size, where that differs from the template's.
    pub size: SizeRequest,
    /// Its lifetime, from when its guest is ready.
    pub ttl: Seconds,
    /// What the end of that brings.
    pub on_timeout: OnTimeout,
    /// Whether traffic resumes it.
    pub auto_resume: bool,
    /// How long it may be idle before it is paused until traffic comes.
    pub idle_timeout: Option<Seconds>,
    /// How long it may stay paused.
    pub retention: Option<Seconds>,
    /// The client's labels.
    pub metadata: BTreeMap<String, String>,
    /// Variables on top of the template's.
    pub env: BTreeMap<String, String>,
    /// Who may reach it.
    pub ingress: Ingress,
    /// What it may reach.
    pub egress: Egress,
    /// What the extension is told, in place of the template's parameters.
    pub extension_params: Option<ExtensionParams>,
    /// Disks of its own, after the template's.
    pub drives: Vec<(Drive, Stack)>,
    /// The path at which to mount each volume, and the volume's name or ID.
    pub volumes: Vec<(String, String)>,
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
    pub resizer: Resizer,
    pub max_size: Size,
    pub latencies: Latencies,
    pub claims: Claims,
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
        let (catalog, volumes, (paused, records)) = blocking(move || {
            Ok::<_, Error>((
                Catalog::open(&data_dir, layers.clone(), member.clone())?,
                VolumeIndex::open(&data_dir, layers.clone(), member.clone())?,
                Archive::open(&data_dir, PAUSED, layers, member)?,
            ))
        })
        .await?;
        let services = Arc::new(Services {
            launcher: Launcher::new(host.clone(), host.cpu().await?, &config),
            catalog,
            paused,
            volumes,
            registry: Registry::default(),
            resizer: Resizer::default(),
            max_size: config.max_size,
            latencies: Latencies::default(),
            claims: Claims::default(),
            doubts: Doubts::new(config.member.is_some()),
            created: AtomicU64::new(0),
            failed: AtomicU64::new(0),
        });
        adoption::take_up(&services, records).await?;
        store.sweep();
        templates::ensure_base(&services, store, &config).await?;
        services.catalog.snapshot_to_start(&*services.catalog.resolve(templates::BASE)?).await?;
        services.launcher.warm_sizes.adjust(config.default_size).await?;
        templates::sweep_sizes(&services).await?;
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

    /// Creates a sandbox, and returns when its guest is ready.
    pub async fn create(&self, new: NewSandbox, timings: &mut Timings) -> Result<Sandbox> {
        let services = &self.0;
        new.egress.policy()?;
        limits::check_metadata(&new.metadata)?;
        if new.volumes.len() > limits::MAX_MOUNTS {
            return Err(Error::Invalid(format!("a sandbox has at most {} volumes", limits::MAX_MOUNTS)));
        }
        if let Some(params) = new.extension_params.as_ref().filter(|params| !params.is_empty()) {
            limits::check_params(params)?;
            services.hooks()?;
        }
        let template = services.catalog.find(&new.template).await?;
        let source = &template.record;
        let size = new.size.resolve(source.size, services.max_size)?;
        let (id, mut guest) = (services.new_id(), source.guest.with_env(new.env));
        limits::check_variables(&guest.env).map_err(|why| Error::Invalid(format!("envVars: {why}")))?;
        services.launcher.fit(&mut guest, source.kept == Kept::Disks || size != source.size)?;
        let mut holds = services.volumes.inherit(&id, &mut guest.drives, &[]);
        let mut added = new.drives;
        for (path, volume) in &new.volumes {
            let (drive, disk, hold) = self.volumes().mount(volume, path, &id).await?;
            added.push((drive, disk));
            holds.extend(hold);
        }
        let disks = guest.add_drives(added)?;
        let seat = services.launcher.admission.take_seat()?;
        let start = async {
            let entry = match source.kept {
                Kept::Everything if size != source.size => {
                    templates::resized(services, template.clone(), size, seat.clone()).await?
                }
                _ => template.clone(),
            };
            if source.kept == Kept::Everything {
                guest.cpu = entry.record.guest.cpu.clone();
            }
            let snapshot = services.catalog.snapshot_to_start(&entry).await?;
            let mut snapshot = if source.kept == Kept::Disks { disks_only(snapshot, size) } else { snapshot };
            snapshot.disks.extend(disks);
            timings.lap("template");
            let record = Record {
                id,
                template_id: source.template_id().into(),
                alias: source.name.as_ref().map(|name| name.stem.clone()),
                started_at: now(),
                size,
                disk_bytes: source.disk_bytes,
                metadata: new.metadata,
                guest,
                ingress: new.ingress,
                egress: new.egress,
                extension_params: new.extension_params.unwrap_or_else(|| source.extension_params.clone()),
                lifecycle: Lifecycle::new(
                    now(),
                    new.ttl,
                    new.on_timeout,
                    new.auto_resume,
                    new.retention,
                    new.idle_timeout,
                ),
                lineage: entry.record.lineage.child_of(&entry.record.id),
            };
            let instance = services.launcher.start(snapshot.into(), Some(&record), seat, timings).await?;
            Ok((record, instance, holds))
        };
        self.admit(start.await, new.ttl).inspect(|_| services.latencies.observe("create", timings))
    }

    /// Starts the lifetime of a guest that is ready, and makes it known.
    fn admit(&self, started: Result<(Record, Instance, Vec<Hold>)>, ttl: Seconds) -> Result<Sandbox> {
        let admitted = started.and_then(|(mut record, mut instance, holds)| {
            record.started_at = now();
            record.lifecycle = record.lifecycle.restarted(record.started_at, ttl);
            instance.entrust(&record)?;
            aenv_failpoint::reach("start.entrusted");
            driver::spawn(&self.0, record, Some(instance), holds)
        });
        if let Err(error) = &admitted {
            tracing::warn!("a sandbox did not start: {}", describe(error).escape_debug());
        }
        (if admitted.is_ok() { &self.0.created } else { &self.0.failed }).fetch_add(1, Ordering::Relaxed);
        admitted
    }

    /// Captures `parent` once and starts `count` children on that, all at once. Each succeeds or fails alone.
    /// Up to `spill` of those that find no room are left in transit, for other nodes.
    pub async fn fork(
        &self,
        parent: &Sandbox,
        count: usize,
        spill: usize,
        ttl: Seconds,
    ) -> Result<(Vec<Result<Sandbox>>, Timings)> {
        let mut seats = VecDeque::from_iter((0..count).map(|_| self.0.launcher.admission.take_seat()));
        // A full node refuses before the parent is disturbed.
        if let Some(Err(error)) = seats.pop_front_if(|seat| seat.is_err() && spill == 0) {
            return Err(error);
        }
        let mut outcome = parent.run(Operation::Capture { children: count }).await?;
        let source = outcome.source.ok_or_else(|| parent.shared.not_found())?;
        aenv_failpoint::reach("fork.captured");
        let boots = matches!(source, Source::Disks(_));
        let (mut starts, mut parked) = (JoinSet::new(), Vec::new());
        for seat in seats {
            let (services, source) = (self.0.clone(), source.clone());
            let mut record = outcome.record.forked(services.new_id());
            let holds = services.volumes.inherit(&record.id, &mut record.guest.drives, &[]);
            let seat = services.launcher.fit(&mut record.guest, boots).and(seat);
            if seat.is_err() && !boots && parked.len() < spill {
                parked.push((record, holds));
                continue;
            }
            starts.spawn(async move {
                let instance =
                    services.launcher.start(source, Some(&record), seat?, &mut Timings::start()).await?;
                Ok((record, instance, holds))
            });
        }
        let mut children = Vec::new();
        for (record, holds) in parked {
            children.push(to_the_end(self.clone().park(record, holds, source.clone(), ttl)).await);
        }
        children.splice(..0, starts.join_all().await.into_iter().map(|started| self.admit(started, ttl)));
        outcome.timings.lap("children");
        self.0.latencies.observe("fork", &outcome.timings);
        Ok((children, outcome.timings))
    }

    async fn park(
        self,
        mut record: Record,
        holds: Vec<Hold>,
        source: Source,
        ttl: Seconds,
    ) -> Result<Sandbox> {
        let snapshot = source.snapshot().await?;
        record.started_at = now();
        record.lifecycle = record.lifecycle.parked(record.started_at, ttl);
        record.lineage.captured(&snapshot);
        self.0.paused.add(&record.id, record.clone(), snapshot).await?;
        driver::spawn(&self.0, record, None, holds)
    }

    /// Takes a snapshot of a sandbox. In a cluster, one with a name is stored first, so that all nodes know it.
    pub async fn snapshot(
        &self,
        sandbox: &Sandbox,
        name: Option<Name>,
        kept: Kept,
    ) -> Result<(Arc<Entry>, Timings)> {
        let (entry, timings) = sandbox.snapshot(name, kept).await?;
        if entry.record.name.is_some() {
            self.0.catalog.spread(std::slice::from_ref(&entry)).await;
        }
        Ok((entry, timings))
    }

    /// Deletes the snapshot with this ID, or all that were given this name. Their descendants stay whole.
    pub async fn delete_snapshot(&self, reference: &str) -> Result<()> {
        let pattern = Name::parse(reference).map_err(|_| Error::NoSnapshot(reference.to_owned()))?;
        let entries = self.0.catalog.find_matching(&pattern).await?;
        if entries.is_empty() {
            return Err(Error::NoSnapshot(reference.to_owned()));
        }
        self.remove_entries(entries).await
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
