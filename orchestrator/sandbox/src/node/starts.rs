//! Creating and forking sandboxes.
//!
//! A new sandbox becomes known in one synchronous move after its guest is ready. Until then it belongs
//! to its caller's future, and goes when that is dropped, or with the server.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering;

use std::sync::Arc;

use aenv_catalog::Attachment;
use aenv_common::{describe, to_the_end};
use aenv_store::{Scope, Stack};
use aenv_types::{Drive, Egress, ExtensionParams, MAX_MOUNTS, Secret, SizeRequest, now};
use tokio::task::JoinSet;

use super::Node;
use crate::checkpoints::CheckpointPolicy;
use crate::egress::policy;
use crate::error::{Error, Result};
use crate::instance::Instance;
use crate::launcher::Source;
use crate::lifecycle::{Lifecycle, OnTimeout, Seconds};
use crate::operation::Operation;
use crate::record::{Ingress, Record, disk_only};
use crate::sandbox::Sandbox;
use crate::starting_volumes::StartingVolumes;
use crate::timings::Timings;

/// The first version of the guest daemon that knows a drive may be hostile.
const UNTRUSTED_DRIVES_SINCE: u32 = 3;

/// What a client asks of a new sandbox.
#[derive(Clone, Debug)]
pub struct NewSandbox {
    /// The ID or name of a template or a snapshot.
    pub template: String,
    /// The image that the template is a boot of, as the client named it. It is reported in the template's place.
    pub image: Option<String>,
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
    /// When it takes checkpoints.
    pub checkpoints: CheckpointPolicy,
    /// The client's labels.
    pub metadata: BTreeMap<String, String>,
    /// Variables on top of the template's.
    pub env: BTreeMap<String, String>,
    /// Who may reach it.
    pub ingress: Ingress,
    /// Whether its ports need no token. Unstated, they are as its snapshot's were.
    pub is_public: Option<bool>,
    /// What it may reach. If this states nothing, it has its snapshot's policy.
    pub egress: Egress,
    /// What the extension is told, in place of the template's parameters.
    pub extension_params: Option<ExtensionParams>,
    /// Disks of its own, after the template's.
    pub drives: Vec<(Drive, Stack)>,
    /// The path at which to mount each volume, and the volume's name or ID.
    pub volumes: Vec<(String, String)>,
}

impl Node {
    /// Refuses a policy that a client has just stated and that cannot work. Makes the recording that it adds to.
    pub async fn prepare_egress(&self, egress: &Egress) -> Result<()> {
        let policy = policy(egress)?;
        let Some(network) = &self.launcher().network else {
            let needs_one = policy.ends_tls() || egress.proxy.is_some();
            let why = "rules, proxies and recordings need a network, and this node gives sandboxes none";
            return if needs_one { Err(Error::Invalid(why.into())) } else { Ok(()) };
        };
        network.check_proxy(&policy).await.map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(network.prepare_recording(&policy).await?)
    }

    /// The certificate with which the egress gateway signs, as PEM.
    pub async fn authority(&self) -> Result<String> {
        let none = || Error::Conflict("this node gives sandboxes no network".into());
        Ok(self.launcher().network.as_ref().ok_or_else(none)?.authority().await?)
    }

    /// Creates a sandbox, and returns when its guest is ready.
    pub async fn create(&self, new: NewSandbox, timings: &mut Timings) -> Result<Sandbox> {
        let (drivers, launcher, catalog) = (&self.0.drivers, self.launcher(), self.catalog());
        self.prepare_egress(&new.egress).await?;
        aenv_types::check_metadata(&new.metadata)?;
        if new.volumes.len() > MAX_MOUNTS {
            return Err(Error::Invalid(format!("a sandbox has at most {MAX_MOUNTS} volumes")));
        }
        if let Some(params) = new.extension_params.as_ref().filter(|params| !params.is_empty()) {
            aenv_types::check_params(params)?;
            launcher.hooks()?;
        }
        let template = catalog.snapshots.find(&new.template).await?;
        let source = &template.record;
        let size = new.size.resolve(source.size, launcher.max_size)?;
        let (id, mut guest) = (drivers.ids.next(), catalog.snapshots.setup_with(source, new.env));
        let (egress, mut ingress) = (new.egress.or(&source.egress), new.ingress);
        if !new.is_public.unwrap_or(!source.is_private) {
            ingress.traffic_token.get_or_insert_with(Secret::generate);
        }
        aenv_types::check_variables(&guest.env).map_err(|why| Error::Invalid(format!("envVars: {why}")))?;
        drivers.launcher.fit(&mut guest, source.scope == Scope::DiskOnly || size != source.size)?;
        let mut attachments = drivers.catalog.volumes.inherit(&id, &mut guest.drives, &[]);
        let mut added = new.drives;
        for (path, volume) in &new.volumes {
            let (drive, disk, attachment) = self.volumes().mount(volume, path, &id).await?;
            added.push((drive, disk));
            attachments.extend(attachment);
        }
        let disks = guest.add_drives(added)?;
        let permit = drivers.launcher.admission.acquire()?;
        let start = async {
            let entry = match source.scope {
                Scope::Full if size != source.size => {
                    self.0.templates.resized(template.clone(), size, &egress, permit.clone()).await?
                }
                _ => template.clone(),
            };
            if source.scope == Scope::Full {
                (guest.cpu, guest.daemon_version) =
                    (entry.record.guest.cpu.clone(), entry.record.guest.daemon_version);
            }
            if guest.daemon_version < UNTRUSTED_DRIVES_SINCE
                && guest.drives.iter().any(|drive| drive.untrusted.is_some())
            {
                return Err(Error::Conflict(format!(
                    "{} runs the daemon of an older release, which cannot mount a snapshot safely; build it again",
                    new.template
                )));
            }
            let snapshot = catalog.snapshots.snapshot_to_start(&entry).await?;
            let mut snapshot =
                if source.scope == Scope::DiskOnly { disk_only(snapshot, size) } else { snapshot };
            snapshot.disks.extend(disks);
            timings.lap("template");
            let record = Record {
                id,
                template_id: new.image.unwrap_or_else(|| source.template_id().into()),
                alias: source.name.as_ref().map(|name| name.stem.clone()),
                started_at: now(),
                size,
                disk_bytes: source.disk_bytes,
                metadata: new.metadata,
                guest,
                ingress,
                egress,
                extension_params: new.extension_params.unwrap_or_else(|| source.extension_params.clone()),
                lifecycle: Lifecycle::new(
                    now(),
                    new.ttl,
                    new.on_timeout,
                    new.auto_resume,
                    new.retention,
                    new.idle_timeout,
                ),
                checkpoints: new.checkpoints,
                last_step: 0,
                wrote_back: false,
                lineage: entry.record.child_lineage(),
            };
            let volumes =
                StartingVolumes::begin(&attachments, &record.guest, &snapshot.disks, BTreeMap::new()).await?;
            let mut instance = drivers
                .launcher
                .start(snapshot.into(), &record, &volumes, &Arc::default(), permit, timings)
                .await?;
            if let Err(error) = instance.require_authority(&record.egress).await {
                instance.machine.kill().await;
                return Err(error);
            }
            Ok((record, instance, volumes, attachments))
        };
        self.admit(start.await, new.ttl).inspect(|_| drivers.latencies.observe("create", timings))
    }

    /// Starts the lifetime of a guest that is ready, and makes it known.
    fn admit(
        &self,
        started: Result<(Record, Instance, StartingVolumes, Vec<Attachment>)>,
        ttl: Seconds,
    ) -> Result<Sandbox> {
        let admitted = started.and_then(|(mut record, mut instance, volumes, attachments)| {
            record.started_at = now();
            record.lifecycle = record.lifecycle.restarted(record.started_at, ttl);
            instance.make_adoptable(&record)?;
            aenv_common::failpoint::reach("start.adoptable");
            self.0.drivers.spawn(record, Some(instance), attachments, None).inspect(|_| volumes.keep())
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
        self.check_disk()?;
        let mut permits = VecDeque::from_iter((0..count).map(|_| self.launcher().admission.acquire()));
        // A full node refuses before the parent is disturbed.
        if let Some(Err(error)) = permits.pop_front_if(|permit| permit.is_err() && spill == 0) {
            return Err(error);
        }
        let mut outcome = parent.run(Operation::Fork { children: count }).await?;
        let source = outcome.source.ok_or_else(|| parent.shared.not_found())?;
        aenv_common::failpoint::reach("fork.captured");
        let boots = matches!(source, Source::Boot(_));
        let (mut starts, mut parked) = (JoinSet::new(), Vec::new());
        for permit in permits {
            let (drivers, source) = (self.0.drivers.clone(), source.clone());
            let mut record = outcome.record.forked(drivers.ids.next());
            let attachments = drivers.catalog.volumes.inherit(&record.id, &mut record.guest.drives, &[]);
            let permit = drivers.launcher.fit(&mut record.guest, boots).and(permit);
            if permit.is_err() && !boots && parked.len() < spill {
                parked.push((record, attachments));
                continue;
            }
            starts.spawn(async move {
                let (none, mut timings) = (StartingVolumes::default(), Timings::start());
                let instance = drivers
                    .launcher
                    .start(source, &record, &none, &Arc::default(), permit?, &mut timings)
                    .await?;
                Ok((record, instance, none, attachments))
            });
        }
        let mut children = Vec::new();
        for (record, attachments) in parked {
            children.push(to_the_end(self.clone().park(record, attachments, source.clone(), ttl)).await);
        }
        children.splice(..0, starts.join_all().await.into_iter().map(|started| self.admit(started, ttl)));
        let ids = Vec::from_iter(children.iter().flatten().map(|child| child.record().id.clone()));
        if !ids.is_empty() {
            parent.shared.log.add(crate::Level::Info, &format!("forked into {}", ids.join(", ")));
        }
        outcome.timings.lap("children");
        self.0.drivers.latencies.observe("fork", &outcome.timings);
        Ok((children, outcome.timings))
    }

    async fn park(
        self,
        mut record: Record,
        attachments: Vec<Attachment>,
        source: Source,
        ttl: Seconds,
    ) -> Result<Sandbox> {
        let snapshot = source.snapshot().await?;
        record.started_at = now();
        record.lifecycle = record.lifecycle.migrating(record.started_at, ttl);
        record.lineage.captured(&snapshot);
        self.catalog().paused.put(&record.id, &record, snapshot).await?;
        self.0.drivers.spawn_paused(record, attachments)
    }
}
