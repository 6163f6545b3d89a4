//! What a builder of templates needs from the node: guests to work in, and places in the catalog.
//!
//! These guests are no sandboxes. No client sees them, and they are admitted whatever else runs, so
//! the builder bounds their number.

use std::sync::Arc;

use aenv_common::describe;
use aenv_guest_protocol::{ENVD_PORT, Init, Mount, Request, boot};
use aenv_store::{Snapshot, Stack};
use bytes::Bytes;
use http_body_util::Empty;
use hyper::body::{Body, Incoming};
use hyper::header::HOST;

use crate::catalog::{Entry, Kind, SnapshotRecord};
use crate::command::{self, Output};
use crate::control;
use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::http::BoxError;
use crate::launcher::Instance;
use crate::lifecycle::Kept;
use crate::limits::MAX_MOUNTS;
use crate::machine::AfterCapture;
use crate::name::Name;
use crate::node::{Node, Services};
use crate::record::{GuestSetup, Size, SizeRequest, now};
use crate::secret::new_id;
use crate::templates::{self, BASE};
use crate::to_the_end;

/// A guest that was booted to be changed. It ends when this is dropped.
pub struct Workbench {
    instance: Instance,
    /// The names of its drives, in their order.
    drives: Vec<String>,
}

impl Workbench {
    async fn mounting(mut instance: Instance, drives: Vec<String>) -> Result<Workbench> {
        if !drives.is_empty() {
            let mounts =
                (0..drives.len()).map(|position| Mount { path: drive_path(position), ..Mount::default() });
            instance.ask(&Request::Init(Init { mounts: mounts.collect(), ..control::nobody() })).await?;
        }
        Ok(Workbench { instance, drives })
    }

    /// Runs a command to its end. The error says how it failed.
    pub async fn run(&self, argv: &[String], setup: &GuestSetup, output: Output<'_>) -> Result<(), String> {
        command::run(&self.instance.link, argv, setup, output).await.map_err(|error| describe(&*error))
    }

    /// Sends a request to the guest's daemon, and gives the body of its success.
    pub async fn call<B>(&self, method: &str, target: &str, body: B) -> Result<Incoming, String>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let call = async {
            let request = hyper::Request::builder().method(method).uri(target).header(HOST, "localhost");
            let response = self.instance.link.send(ENVD_PORT as u16, request.body(body)?).await?;
            if response.status().is_success() {
                return Ok(response.into_body());
            }
            let refusal = crate::http::read_success(hyper::Response::new(response.into_body())).await?;
            let refusal: serde_json::Value = serde_json::from_slice(&refusal)?;
            Err::<_, BoxError>(format!("{:.1000}", refusal["message"].as_str().unwrap_or_default()).into())
        };
        call.await.map_err(|error| describe(&*error))
    }

    /// The disk as it is now, with all that has been written to it.
    pub async fn disk(&mut self) -> Result<Stack> {
        self.capture_disks().await.map(root_of)
    }

    /// The same for each of its drives, with its name.
    pub async fn drives(&mut self) -> Result<Vec<(String, Stack)>> {
        let disks = self.capture_disks().await?.disks.into_iter().skip(1);
        Ok(self.drives.iter().cloned().zip(disks).collect())
    }

    async fn capture_disks(&mut self) -> Result<Snapshot> {
        self.instance.ask(&Request::Sync).await?;
        self.instance.capture(Kept::Disks, AfterCapture::Resume).await
    }

    /// Where the drive with this name is mounted.
    pub fn path_of(&self, name: &str) -> Result<String> {
        let position = self.drives.iter().position(|own| own == name);
        position.map(drive_path).ok_or_else(|| Error::Invalid(format!("the guest has no drive {name}")))
    }
}

fn drive_path(position: usize) -> String {
    format!("{}/{position}", aenv_guest_protocol::build::DRIVES)
}

fn root_of(snapshot: Snapshot) -> Stack {
    snapshot.disks.into_iter().next().unwrap_or_default()
}

fn on_disk(disk: Stack, size: Size) -> Snapshot {
    Snapshot::of_disks(size.vcpus, size.memory_bytes(), vec![disk])
}

fn record(kind: Kind, kept: Kept, disk: &Stack, size: Size, guest: GuestSetup) -> SnapshotRecord {
    SnapshotRecord::new(new_id(), kind, kept, size, disk.last().map_or(0, |top| top.virtual_size()), guest)
}

/// A template that is yet to be booted.
pub struct NewTemplate {
    /// A [`Kind::Template`].
    pub kind: Kind,
    /// All that it is to be called.
    pub names: Vec<Name>,
    /// Its disk.
    pub disk: Stack,
    /// Its processors and memory.
    pub size: Size,
    /// How it runs commands.
    pub guest: GuestSetup,
    /// What it may reach, and its sandboxes unless they say otherwise.
    pub egress: Egress,
}

impl Node {
    /// The size that a client chose, completed from that of `base`.
    pub fn size_for(&self, request: SizeRequest) -> Result<Size> {
        request.resolve(self.0.catalog.resolve(BASE)?.record.size, self.0.max_size)
    }

    /// Boots a disk, with more disks as drives. Each has a name, by which its caller knows it.
    pub async fn workbench(
        &self,
        disk: Stack,
        drives: Vec<(String, Stack)>,
        size: Size,
        egress: &Egress,
    ) -> Result<Workbench> {
        self.check_disk()?;
        if drives.len() > MAX_MOUNTS {
            return Err(Error::Invalid(format!(
                "a step mounts at most {MAX_MOUNTS} caches, stages and images"
            )));
        }
        let (launcher, mut disks) = (&self.0.launcher, on_disk(disk, size));
        let (names, drives): (Vec<_>, Vec<_>) = drives.into_iter().unzip();
        disks.disks.extend(drives);
        let instance =
            launcher.boot_internal(disks, boot::Mode::Build, egress, launcher.admission.insist()).await?;
        Workbench::mounting(instance, names).await
    }

    /// Starts a copy of the template `base`, for its tools.
    pub async fn workbench_of_base(&self, egress: &Egress) -> Result<Workbench> {
        let (launcher, base) = (&self.0.launcher, self.0.catalog.resolve(BASE)?);
        let from = self.0.catalog.snapshot_to_start(&base).await?;
        let instance = launcher.restore_internal(from, egress, launcher.admission.insist()).await?;
        Ok(Workbench { instance, drives: Vec::new() })
    }

    /// The same files on a disk that holds nothing else: no bytes of deleted files, and an empty journal.
    pub async fn scrubbed(&self, disk: Stack) -> Result<Stack> {
        let base = self.0.catalog.resolve(BASE)?;
        let tools = root_of(self.0.catalog.snapshot(&base).await?);
        // Nothing else bounds how many exports run at once.
        let (_seat, drives) = (self.0.launcher.admission.take_seat()?, vec![(String::new(), disk)]);
        let mut bench = self.workbench(tools, drives, base.record.size, &Egress::closed()).await?;
        let scrub = format!("/build/scrub?path={}", drive_path(0));
        drop(bench.call("POST", &scrub, Empty::new()).await.map_err(Error::Guest)?);
        Ok(bench.drives().await?.pop().unwrap_or_default().1)
    }

    /// An entry's root disk, with all that its guest had written.
    pub async fn disk_of(&self, entry: &Entry) -> Result<Stack> {
        let seat = || self.0.launcher.admission.take_seat();
        templates::with_disks_synced(&self.0, entry, seat).await.map(root_of)
    }

    /// Keeps a disk as the entry `id`, in place of any other.
    pub async fn cache_disk(&self, id: String, disk: Stack, guest: GuestSetup) -> Result<()> {
        self.cache_disk_as(Kind::Cached, id, disk, guest).await
    }

    pub(crate) async fn cache_disk_as(
        &self,
        kind: Kind,
        id: String,
        disk: Stack,
        guest: GuestSetup,
    ) -> Result<()> {
        let (services, size) = (self.0.clone(), self.size_for(SizeRequest::default())?);
        let record = SnapshotRecord { id, ..record(kind, Kept::Disks, &disk, size, guest) };
        to_the_end(async move {
            templates::remove_all(&services, Vec::from_iter(services.catalog.get(&record.id))).await?;
            services.catalog.add(record, on_disk(disk, size)).await.map(drop)
        })
        .await
    }

    /// Boots a template, runs its start command, and captures it under all its names or none.
    pub async fn make_template(&self, new: NewTemplate, output: Output<'_>) -> Result<()> {
        let mut record = record(new.kind, Kept::Everything, &new.disk, new.size, new.guest);
        record.egress = new.egress.clone();
        let (seat, disks) = (self.0.launcher.admission.insist(), on_disk(new.disk, new.size));
        let snapshot =
            templates::boot_and_capture(&self.0, &mut record, disks, &new.egress, seat, output).await?;
        let turn = self.0.naming.of(new.names.first().map(Name::to_string)).lock_owned().await;
        let adding = add_as(self.0.clone(), record, snapshot, new.names);
        to_the_end(async move { (adding.await, turn).0 }).await
    }

    /// After [`Self::make_template`] was dropped: waits until it has given all these names, or never will.
    pub async fn wait_until_named(&self, names: &[Name]) {
        drop(self.0.naming.of(names.first().map(Name::to_string)).lock_owned().await);
    }

    /// Gives a template more names, all or none.
    pub async fn name_template(&self, entry: &Entry, names: Vec<Name>) -> Result<()> {
        let snapshot = self.0.catalog.snapshot(entry).await?;
        to_the_end(add_as(self.0.clone(), entry.record.clone(), snapshot, names)).await
    }
}

/// Each name is an entry of its own, on the same layers.
async fn add_as(
    services: Arc<Services>,
    record: SnapshotRecord,
    snapshot: Snapshot,
    names: Vec<Name>,
) -> Result<()> {
    let (mut added, created_at) = (Vec::new(), now());
    let add_all = async {
        for name in names {
            let (id, name) = (services.new_id(), Some(name));
            let record =
                SnapshotRecord { id: id.clone(), name, is_superseded: false, created_at, ..record.clone() };
            added.push(services.catalog.add(record, snapshot.clone()).await?);
            services.catalog.sync(&id).await?;
        }
        Ok(())
    };
    if let Err(error) = add_all.await {
        return templates::remove_all(&services, added).await.and(Err(error));
    }
    if let Err(error) = services.catalog.supersede_namesakes(&added).await {
        // The new ones are on the disk, and deleting one tries again.
        tracing::warn!("an older template is not marked as such: {}", describe(&error));
    }
    services.catalog.spread(&added).await;
    Ok(())
}
