//! The snapshots that the node makes by booting a disk: `base`, built templates, and any entry at another size.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_common::describe;
use aenv_guest_protocol::Request;
use aenv_store::{Snapshot, Store, WorkingSet};
use http_body_util::Full;
use hyper::header::CONTENT_TYPE;

use crate::admission::Seat;
use crate::blocking;
use crate::catalog::{Entry, Kind, SnapshotRecord};
use crate::command::Output;
use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::launcher::Instance;
use crate::lifecycle::Kept;
use crate::link::{Ending, Link};
use crate::machine::AfterCapture;
use crate::name::Name;
use crate::node::{Config, Services};
use crate::record::{GuestSetup, Size, disks_only, now};
use crate::startup::Startup;

/// The name of the template that every node has.
pub(crate) const BASE: &str = "base";

/// How many other sizes of one entry are cached.
const MAX_SIZES: usize = 16;

/// Makes `base` anew unless the one in the catalog came from the same files, and still loads.
pub(crate) async fn ensure_base(services: &Services, store: Store, config: &Config) -> Result<()> {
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
    let (kind, name, catalog) = (Kind::Base { inputs }, Name::parse(BASE)?, &services.catalog);
    let mut stale = catalog.matching(&name);
    if let Some(newest) = stale.last().filter(|newest| newest.record.kind == kind) {
        let is_fit = newest.record.guest.check_host(&services.launcher.host_cpu);
        match is_fit.and(catalog.snapshot(newest).await) {
            Ok(snapshot) => {
                let _ = snapshot.modules.map(|layer| services.launcher.modules.set(layer));
                return remove_all(services, stale.drain(..stale.len() - 1).collect()).await;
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
        let _ = services.launcher.modules.set(import(path).await?);
    }
    let (disk, size) = (import(&config.base_disk).await?, config.default_size);
    let unnamed = SnapshotRecord::new(
        services.new_id(),
        kind,
        Kept::Everything,
        size,
        disk.virtual_size(),
        GuestSetup::default(),
    );
    let mut record = SnapshotRecord { name: Some(name), ..unnamed };
    let disks = Snapshot::of_disks(size.vcpus, size.memory_bytes(), vec![vec![disk]]);
    let seat = services.launcher.admission.insist();
    let snapshot = boot_and_capture(services, &mut record, disks, &Egress::closed(), seat, &|_| ()).await?;
    catalog.add(record, snapshot).await?;
    remove_all(services, stale).await
}

/// Removes the cached sizes of entries whose deletion was cut short.
pub(crate) async fn sweep_sizes(services: &Services) -> Result<()> {
    let mut orphans = services.catalog.entries();
    orphans.retain(|entry| matches!(&entry.record.kind, Kind::Resized { origin } if services.catalog.get(origin).is_none()));
    remove_all(services, orphans).await
}

pub(crate) async fn remove_all(services: &Services, entries: Vec<Arc<Entry>>) -> Result<()> {
    for entry in entries {
        services.catalog.remove(entry).await?;
    }
    Ok(())
}

/// Captures a guest that is nobody's with its disks synced, and ends it.
async fn capture(mut instance: Instance) -> Result<Snapshot> {
    instance.ask(&Request::Sync).await?;
    let snapshot = instance.capture(Kept::Everything, AfterCapture::StayFrozen).await?;
    instance.stop(Ending::Paused).await;
    Ok(snapshot)
}

/// Boots disks to be the entry `record`. A template also runs its start command and a first command, and
/// gets a working set.
pub(crate) async fn boot_and_capture(
    services: &Services,
    record: &mut SnapshotRecord,
    disks: Snapshot,
    egress: &Egress,
    seat: Seat,
    output: Output<'_>,
) -> Result<Snapshot> {
    services.launcher.fit(&mut record.guest, true)?;
    let instance =
        services.launcher.boot_internal(disks, record.guest.boot_mode(), egress, seat.clone()).await?;
    match &record.kind {
        Kind::Template { startup, .. } => startup.run(&instance.link, &record.guest, output).await?,
        Kind::Base { .. } => {}
        Kind::Pulled => crate::images::add_e2b_account(&instance.link).await,
        _ => return capture(instance).await,
    }
    if let Err(error) = warm_up(&instance.link).await {
        tracing::warn!("the template's first command failed: {error}");
    }
    with_working_set(services, capture(instance).await?, seat).await
}

/// An entry's snapshot, or one like it, whose disks have all that its guest had written.
pub(crate) async fn with_disks_synced(
    services: &Services,
    entry: &Entry,
    seat: impl FnOnce() -> Result<Seat>,
) -> Result<Snapshot> {
    let snapshot = services.catalog.snapshot(entry).await?;
    if !matches!((&entry.record.kind, entry.record.kept), (Kind::Snapshot { .. }, Kept::Everything)) {
        return Ok(snapshot);
    }
    written_back(services, snapshot, &entry.record.guest, seat()?).await
}

/// Has a captured guest write back the files that are only in its memory.
pub(crate) async fn written_back(
    services: &Services,
    snapshot: Snapshot,
    guest: &GuestSetup,
    seat: Seat,
) -> Result<Snapshot> {
    guest.check_host(&services.launcher.host_cpu)?;
    capture(services.launcher.restore_internal(snapshot, &Egress::closed(), seat).await?).await
}

/// Tries a start, to see which pages it uses. Writes count only up to the guest's being ready: every
/// sandbox makes those, so fetching them ahead costs no private memory.
async fn with_working_set(services: &Services, snapshot: Snapshot, seat: Seat) -> Result<Snapshot> {
    let mut trial = services.launcher.restore_internal(snapshot.clone(), &Egress::closed(), seat).await?;
    let written = trial.machine.working_set().await?.written;
    // A template without a shell still has a working set.
    let _ = warm_up(&trial.link).await;
    let read = trial.machine.working_set().await?.read;
    trial.stop(Ending::Paused).await;
    Ok(Snapshot { working_set: Arc::new(WorkingSet { read, written }), ..snapshot })
}

/// Runs a shell and Python once. Their pages are then in the template's memory, which all its sandboxes
/// share, and none has to read them from its disk.
async fn warm_up(link: &Link) -> Result<()> {
    let start = br#"{"process":{"cmd":"/bin/bash","args":["-l","-c","python3 -c pass"]},"stdin":false}"#;
    let frame = [&[0][..], &(start.len() as u32).to_be_bytes(), start].concat();
    let request = hyper::Request::post("/process.Process/Start")
        .header(CONTENT_TYPE, "application/connect+json")
        .body(Full::from(frame))
        .expect("the request is constant");
    link.ask_daemon(request, None).await.map(drop)
}

/// The disks of `origin` booted at `size`: cached, or made now for this caller and the next.
///
/// That boot has a network only if it starts programs that may need one, and the sandbox that it is for,
/// whose policy is `egress`, could reach everything anyway.
pub(crate) async fn resized(
    services: &Arc<Services>,
    origin: Arc<Entry>,
    size: Size,
    egress: &Egress,
    seat: Seat,
) -> Result<Arc<Entry>> {
    let starts_programs = origin.record.guest.init.is_some()
        || matches!(&origin.record.kind, Kind::Template { startup, .. } if *startup != Startup::default());
    let is_offline = !starts_programs || egress.restricts();
    let fits = |entry: &Arc<Entry>| {
        entry.record.size == size && (!starts_programs || entry.record.booted_offline == is_offline)
    };
    let cached = || services.catalog.resized(&origin.record.id).into_iter().find(fits);
    if let Some(entry) = cached() {
        return Ok(entry);
    }
    let turn = services.resizing.of((origin.record.id.clone(), size)).lock_owned().await;
    if let Some(entry) = cached() {
        return Ok(entry);
    }
    let services = services.clone();
    // A caller that gives up does not waste the boot.
    crate::to_the_end(async move {
        let _turn = turn;
        make_resized(&services, &origin, size, is_offline, seat).await
    })
    .await
}

async fn make_resized(
    services: &Services,
    origin: &Entry,
    size: Size,
    is_offline: bool,
    seat: Seat,
) -> Result<Arc<Entry>> {
    let (catalog, source) = (&services.catalog, &origin.record);
    let disks = disks_only(with_disks_synced(services, origin, || Ok(seat.clone())).await?, size);
    let mut booted = source.clone();
    let egress = if is_offline { Egress::closed() } else { source.egress.clone() };
    let snapshot = boot_and_capture(services, &mut booted, disks, &egress, seat, &|_| ()).await?;
    let record = SnapshotRecord {
        id: services.new_id(),
        kind: Kind::Resized { origin: source.id.clone() },
        name: None,
        is_superseded: false,
        booted_offline: is_offline,
        created_at: now(),
        size,
        kept: Kept::Everything,
        lineage: source.lineage.child_of(&source.id),
        ..booted
    };
    let entry = catalog.add(record, snapshot).await?;
    let mut surplus = catalog.resized(&source.id);
    if catalog.get(&source.id).is_some() {
        surplus.truncate(surplus.len().saturating_sub(MAX_SIZES));
    }
    remove_all(services, surplus).await?;
    Ok(entry)
}
