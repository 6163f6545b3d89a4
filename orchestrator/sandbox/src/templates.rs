//! The snapshots that the node makes by booting a disk: `base`, built templates, and any entry at another size.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_catalog::{BASE, Entry, Kind, SnapshotRecord, Snapshots};
use aenv_common::{KeyedMutex, blocking, describe, to_the_end};
use aenv_guest_protocol::{Request, connect};
use aenv_store::{Scope, Snapshot, Store, WorkingSet};
use aenv_types::{Egress, GuestSetup, Name, Size, Startup, now};
use http_body_util::Full;
use hyper::header::CONTENT_TYPE;

use crate::admission::Permit;
use crate::command::Output;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::guest_client::{Ending, GuestClient};
use crate::instance::Instance;
use crate::launcher::{Launcher, check_host};
use crate::machine::AfterCapture;
use crate::record::{Ids, disk_only};
use crate::startup;

/// How many other sizes of one entry are cached.
const MAX_SIZES: usize = 16;

/// Boots the disks of templates, and adds the results to the catalog.
pub(crate) struct Templates {
    launcher: Arc<Launcher>,
    snapshots: Arc<Snapshots>,
    ids: Ids,
    /// By origin and size, so that a burst of creates causes one boot.
    resizing: KeyedMutex<(String, Size)>,
}

impl Templates {
    pub fn new(launcher: Arc<Launcher>, snapshots: Arc<Snapshots>, ids: Ids) -> Arc<Templates> {
        Arc::new(Templates { launcher, snapshots, ids, resizing: KeyedMutex::default() })
    }

    /// Removes the boots of images that are older than `base`. That is made anew whenever the kernel, the guest daemon,
    /// the network or the processor has changed, and an image must start as it would if it had never been cached.
    pub async fn remove_stale_boots(&self) -> Result<()> {
        let since = self.snapshots.resolve(BASE)?.record.created_at;
        let disks = self.snapshots.entries().into_iter().filter(|entry| entry.record.kind == Kind::Pulled);
        let boots = disks.flat_map(|disk| self.snapshots.resized(&disk.record.id));
        Ok(self.snapshots.remove(Vec::from_iter(boots.filter(|boot| boot.record.created_at < since))).await?)
    }

    /// Makes `base` anew unless the one in the catalog came from the same files, and still loads.
    pub async fn ensure_base(&self, store: Store, config: &Config) -> Result<()> {
        let mut inputs = config.default_size.to_string();
        // A guest has a network device only if it was booted with one.
        if config.network.is_none() {
            inputs += "; no network";
        }
        if let Some(baseline) = config.cpu_baseline {
            inputs += &format!("; {baseline:?}");
        }
        let optional = config.initramfs.iter().chain(&config.modules);
        for path in [&config.kernel, &config.base_disk].into_iter().chain(optional) {
            let file = tokio::fs::metadata(path).await.map_err(Error::file(path))?;
            inputs += &format!("; {} bytes at {}.{}", file.len(), file.mtime(), file.mtime_nsec());
        }
        let (kind, name, snapshots) = (Kind::Base { inputs }, Name::parse(BASE)?, &self.snapshots);
        let mut stale = snapshots.matching(&name);
        if let Some(newest) = stale.last().filter(|newest| newest.record.kind == kind) {
            let is_fit = check_host(&newest.record.guest, &self.launcher.host_cpu);
            match is_fit.and(snapshots.snapshot(newest).await.map_err(Error::from)) {
                Ok(snapshot) => {
                    let _ = snapshot.modules.map(|layer| self.launcher.modules.set(layer));
                    stale.pop();
                    return Ok(snapshots.remove(stale).await?);
                }
                Err(error) => tracing::warn!("the template {BASE} cannot be used: {}", describe(&error)),
            }
        }

        tracing::info!("booting the template {BASE} ({})", config.default_size);
        let import = |path: &PathBuf| {
            let (store, path) = (store.clone(), path.clone());
            blocking(move || store.import_layer(&path))
        };
        if let Some(path) = &config.modules {
            let _ = self.launcher.modules.set(import(path).await?);
        }
        let (disk, size) = (import(&config.base_disk).await?, config.default_size);
        let unnamed = SnapshotRecord::new(
            self.ids.next(),
            kind,
            Scope::Full,
            size,
            disk.virtual_size(),
            GuestSetup::default(),
        );
        let mut record = SnapshotRecord { name: Some(name), ..unnamed };
        let disks = Snapshot::of_disks(size.vcpus, size.memory_bytes(), vec![vec![disk]]);
        let permit = self.launcher.admission.force_acquire();
        let snapshot = self.boot_and_capture(&mut record, disks, &Egress::closed(), permit, &|_| ()).await?;
        snapshots.add(record, snapshot).await?;
        Ok(snapshots.remove(stale).await?)
    }

    /// Boots disks to be the entry `record`. A template also runs its start command and a first command, and
    /// gets a working set.
    pub async fn boot_and_capture(
        &self,
        record: &mut SnapshotRecord,
        disks: Snapshot,
        egress: &Egress,
        permit: Permit,
        output: Output<'_>,
    ) -> Result<Snapshot> {
        self.launcher.fit(&mut record.guest, true)?;
        let mut instance =
            self.launcher.boot_internal(disks, record.guest.boot_mode(), egress, permit.clone()).await?;
        // A program reads its authorities as it starts, which for these is before any sandbox has rules. And on a
        // node where every sandbox needs the authority, this saves each of them the work.
        let starts_programs = starts_programs(record);
        instance.offer_authority_if(|uplink| starts_programs || uplink.wants_trust(None)).await;
        match &mut record.kind {
            Kind::Template { startup, .. } => {
                startup::run(startup, &instance.client, &record.guest, output).await?
            }
            Kind::Base { .. } => {}
            Kind::Pulled => add_e2b_account(&instance.client).await,
            _ => return capture(instance).await,
        }
        if let Err(error) = warm_up(&instance.client).await {
            tracing::warn!("the template's first command failed: {error}");
        }
        self.with_working_set(capture(instance).await?, permit).await
    }

    /// An entry's snapshot, or one like it, whose disks have all that its guest had written.
    pub async fn with_disks_synced(
        &self,
        entry: &Entry,
        permit: impl FnOnce() -> Result<Permit>,
    ) -> Result<Snapshot> {
        let snapshot = self.snapshots.snapshot(entry).await?;
        if entry.record.kind.sandbox_id().is_none() || entry.record.scope != Scope::Full {
            return Ok(snapshot);
        }
        written_back(&self.launcher, snapshot, &entry.record.guest, permit()?).await
    }

    /// Tries a start, to see which pages it uses. Writes count only up to the guest's being ready: every
    /// sandbox makes those, so fetching them ahead costs no private memory.
    async fn with_working_set(&self, snapshot: Snapshot, permit: Permit) -> Result<Snapshot> {
        let mut trial = self.launcher.restore_internal(snapshot.clone(), &Egress::closed(), permit).await?;
        let written = trial.machine.working_set().await?.written;
        // A template without a shell still has a working set.
        let _ = warm_up(&trial.client).await;
        let read = trial.machine.working_set().await?.read;
        trial.stop(Ending::Paused).await;
        Ok(Snapshot { working_set: Arc::new(WorkingSet { read, written }), ..snapshot })
    }

    /// The disks of `origin` booted at `size`: cached, or made now for this caller and the next.
    ///
    /// That boot has a network only if it starts programs that may need one, and the sandbox that it is for,
    /// whose policy is `egress`, could reach everything anyway.
    pub async fn resized(
        self: &Arc<Self>,
        origin: Arc<Entry>,
        size: Size,
        egress: &Egress,
        permit: Permit,
    ) -> Result<Arc<Entry>> {
        let starts_programs = starts_programs(&origin.record);
        let is_offline = !starts_programs || egress.restricts();
        let fits = |entry: &Arc<Entry>| {
            entry.record.size == size && (!starts_programs || entry.record.booted_offline == is_offline)
        };
        let cached = || self.snapshots.resized(&origin.record.id).into_iter().find(fits);
        if let Some(entry) = cached() {
            return Ok(entry);
        }
        let held = self.resizing.of((origin.record.id.clone(), size)).lock_owned().await;
        if let Some(entry) = cached() {
            return Ok(entry);
        }
        let this = self.clone();
        // A caller that gives up does not waste the boot.
        to_the_end(async move {
            let _held = held;
            this.make_resized(&origin, size, is_offline, permit).await
        })
        .await
    }

    async fn make_resized(
        &self,
        origin: &Entry,
        size: Size,
        is_offline: bool,
        permit: Permit,
    ) -> Result<Arc<Entry>> {
        let (snapshots, source) = (&self.snapshots, &origin.record);
        let disks = disk_only(self.with_disks_synced(origin, || Ok(permit.clone())).await?, size);
        let mut booted = source.clone();
        let egress = if is_offline { Egress::closed() } else { source.egress.clone() };
        let snapshot = self.boot_and_capture(&mut booted, disks, &egress, permit, &|_| ()).await?;
        let record = SnapshotRecord {
            id: self.ids.next(),
            kind: Kind::Resized { origin: source.id.clone() },
            name: None,
            is_superseded: false,
            booted_offline: is_offline,
            step: None,
            created_at: now(),
            size,
            scope: Scope::Full,
            lineage: source.child_lineage(),
            ..booted
        };
        let entry = snapshots.add(record, snapshot).await?;
        let mut surplus = snapshots.resized(&source.id);
        if snapshots.get(&source.id).is_some() {
            surplus.truncate(surplus.len().saturating_sub(MAX_SIZES));
        }
        self.snapshots.remove(surplus).await?;
        Ok(entry)
    }
}

/// Captures a guest that is nobody's with its disks synced, and ends it.
async fn capture(mut instance: Instance) -> Result<Snapshot> {
    instance.ask(&Request::Sync).await?;
    let snapshot = instance.capture(Scope::Full, AfterCapture::StayFrozen).await?;
    instance.stop(Ending::Paused).await;
    Ok(snapshot)
}

/// Has a captured guest write back the files that are only in its memory.
pub(crate) async fn written_back(
    launcher: &Launcher,
    snapshot: Snapshot,
    guest: &GuestSetup,
    permit: Permit,
) -> Result<Snapshot> {
    check_host(guest, &launcher.host_cpu)?;
    capture(launcher.restore_internal(snapshot, &Egress::closed(), permit).await?).await
}

fn starts_programs(record: &SnapshotRecord) -> bool {
    record.guest.init.is_some()
        || matches!(&record.kind, Kind::Template { startup, .. } if *startup != Startup::default())
}

/// Runs a shell and Python once. Their pages are then in the template's memory, which all its sandboxes
/// share, and none has to read them from its disk.
async fn warm_up(client: &GuestClient) -> Result<()> {
    let start = r#"{"process":{"cmd":"/bin/bash","args":["-l","-c","python3 -c pass"]},"stdin":false}"#;
    let request = hyper::Request::post("/process.Process/Start")
        .header(CONTENT_TYPE, connect::STREAM_TYPE)
        .body(Full::from(connect::frame(&[start])))
        .expect("the request is constant");
    client.ask_daemon(request, None).await.map(drop)
}

/// Code that was written for E2B names the account `user`, which few images have.
async fn add_e2b_account(client: &GuestClient) {
    let request = hyper::Request::post("/build/account?name=user").body(Full::default());
    if let Err(error) = client.ask_daemon(request.expect("the request is constant"), None).await {
        tracing::warn!("an image goes without the account 'user': {error}");
    }
}
