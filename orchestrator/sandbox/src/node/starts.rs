//! Creating and forking sandboxes.
//!
//! A new sandbox becomes known in one synchronous move after its guest is ready. Until then it belongs
//! to its caller's future, and goes when that is dropped, or with the server.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering;

use aenv_common::describe;
use aenv_store::Stack;
use tokio::task::JoinSet;

use super::Node;
use crate::drive::Drive;
use crate::driver::{self, Operation};
use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::hooks::ExtensionParams;
use crate::launcher::{Instance, Source};
use crate::lifecycle::{Kept, Lifecycle, OnTimeout, Seconds};
use crate::limits;
use crate::record::{Ingress, Record, SizeRequest, disks_only, now};
use crate::sandbox::Sandbox;
use crate::secret::Secret;
use crate::templates;
use crate::timings::Timings;
use crate::to_the_end;
use crate::volume::{Attachment, Hold};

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
        let (id, mut guest) = (services.new_id(), services.catalog.setup_with(source, new.env));
        let (egress, mut ingress) = (new.egress.or(&source.egress), new.ingress);
        if !new.is_public.unwrap_or(!source.is_private) {
            ingress.traffic_token.get_or_insert_with(Secret::generate);
        }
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
                    templates::resized(services, template.clone(), size, &egress, seat.clone()).await?
                }
                _ => template.clone(),
            };
            if source.kept == Kept::Everything {
                (guest.cpu, guest.daemon_version) =
                    (entry.record.guest.cpu.clone(), entry.record.guest.daemon_version);
            }
            let snapshot = services.catalog.snapshot_to_start(&entry).await?;
            let mut snapshot = if source.kept == Kept::Disks { disks_only(snapshot, size) } else { snapshot };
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
                lineage: entry.record.lineage.child_of(&entry.record.id),
            };
            let volumes = Attachment::begin(&holds, &record.guest, &snapshot.disks, BTreeMap::new()).await?;
            let instance = services.launcher.start(snapshot.into(), &record, &volumes, seat, timings).await?;
            Ok((record, instance, volumes, holds))
        };
        self.admit(start.await, new.ttl).inspect(|_| services.latencies.observe("create", timings))
    }

    /// Starts the lifetime of a guest that is ready, and makes it known.
    fn admit(
        &self,
        started: Result<(Record, Instance, Attachment, Vec<Hold>)>,
        ttl: Seconds,
    ) -> Result<Sandbox> {
        let admitted = started.and_then(|(mut record, mut instance, volumes, holds)| {
            record.started_at = now();
            record.lifecycle = record.lifecycle.restarted(record.started_at, ttl);
            instance.entrust(&record)?;
            aenv_failpoint::reach("start.entrusted");
            driver::spawn(&self.0, record, Some(instance), holds).inspect(|_| volumes.keep())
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
                let (none, mut timings) = (Attachment::default(), Timings::start());
                let instance = services.launcher.start(source, &record, &none, seat?, &mut timings).await?;
                Ok((record, instance, none, holds))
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
}
