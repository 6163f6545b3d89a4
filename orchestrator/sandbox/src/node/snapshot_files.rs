//! Reading a snapshot's files without running any of it.
//!
//! Each request gets a guest of its own: a copy of `base` with no network, which mounts the snapshot's root disk. So a
//! hostile disk can spoil no other answer. The guest ends with the answer. A full node still serves these requests,
//! since grading is what frees its sandboxes; a queue of their own bounds them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{BASE, Entry};
use aenv_common::{blocking, describe, processors};
use aenv_guest_protocol::{DiffRequest, ENVD_PORT, Init, Mount, Request, Untrusted};
use aenv_store::{Scope, Stack, differing_ranges};
use aenv_types::Egress;
use http_body_util::Full;
use hyper::Response;
use hyper::body::Incoming;
use hyper::header::HOST;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::{Node, Serving};
use crate::build_vm::{drive_path, root_of};
use crate::control;
use crate::error::{Error, Result};
use crate::instance::Instance;
use crate::machine::AfterCapture;

/// With more, the guest compares every file.
const MAX_RANGES: usize = 200_000;
/// A diff of unrelated disks reads both whole, so it may take this many times as long as an answer.
const DIFF_TIMEOUT_FACTOR: u32 = 5;

/// The turns of the guests that read snapshots.
pub(super) fn reader_turns() -> Arc<Semaphore> {
    Arc::new(Semaphore::new((2 * processors()).max(8)))
}

impl Node {
    /// An entry's root disk, as it was captured. Refuses a path that was on another of its disks.
    pub async fn captured_disk(&self, entry: &Entry, path: &str) -> Result<Stack> {
        let path = Path::new("/").join(path);
        if let Some(drive) = entry.record.guest.drives.iter().find(|drive| path.starts_with(&drive.path)) {
            return Err(Error::Invalid(format!(
                "{} was a volume or a drive, and only a snapshot's root disk can be read",
                drive.path
            )));
        }
        Ok(root_of(self.snapshots().snapshot(entry).await?))
    }

    /// Asks a clean guest about `disk`. `target` is one of the daemon's routes under `/snapshot`, with its query.
    pub async fn read_disk(&self, disk: Stack, target: &str) -> Result<(Response<Incoming>, Serving)> {
        let (instance, turn) = self.reader_of(vec![disk]).await?;
        let time_limit = instance.client.time_limit;
        ask(instance, turn, target, Vec::new(), time_limit).await
    }

    /// The same for the daemon's diff.
    pub async fn diff_disks(
        &self,
        old: Stack,
        new: Stack,
        target: &str,
    ) -> Result<(Response<Incoming>, Serving)> {
        let are_related = old.first() == new.first();
        let (mut instance, turn) = self.reader_of(vec![new, old]).await?;
        let mut changed = None;
        if are_related {
            // Mounting has replayed their journals, which may have changed any block.
            instance.ask(&Request::Sync).await?;
            let disks = instance.capture(Scope::DiskOnly, AfterCapture::Resume).await?.disks;
            if let Ok([_, new, old]) = <[Stack; 3]>::try_from(disks) {
                changed = Some(blocking(move || differing_ranges(&old, &new)).await?);
            }
        }
        let request = DiffRequest { changed: changed.filter(|ranges| ranges.len() <= MAX_RANGES) };
        let time_limit = instance.client.time_limit * DIFF_TIMEOUT_FACTOR;
        ask(instance, turn, target, serde_json::to_vec(&request).unwrap_or_default(), time_limit).await
    }

    async fn reader_of(&self, disks: Vec<Stack>) -> Result<(Instance, OwnedSemaphorePermit)> {
        let launcher = self.launcher();
        // Replaying a journal writes.
        self.check_disk()?;
        let turn = timeout(launcher.time_limit, self.0.readers.clone().acquire_owned()).await;
        let busy = || Error::Busy("too many snapshots are being read; try again".into());
        let turn = turn.ok().and_then(Result::ok).ok_or_else(busy)?;
        // The daemon keeps their links from leading out.
        let untrusted = Some(Untrusted { follows_links: true });
        let mount =
            |position| Mount { path: drive_path(position), read_only: true, sub_path: None, untrusted };
        let mounts = (0..disks.len()).map(mount).collect();
        let mut base = self.snapshots().snapshot_to_start(&*self.snapshots().resolve(BASE)?).await?;
        base.disks.extend(disks);
        let permit = launcher.admission.force_acquire();
        let mut instance = launcher.restore_internal(base, &Egress::closed(), permit).await?;
        instance.ask(&Request::Init(Init { mounts, ..control::nobody() })).await.map_err(unreadable)?;
        Ok((instance, turn))
    }
}

/// A clean guest fails only because of what it was given to read.
fn unreadable(error: Error) -> Error {
    if let Error::Guest(why) = error { Error::UnreadableDisk(why) } else { error }
}

async fn ask(
    instance: Instance,
    turn: OwnedSemaphorePermit,
    target: &str,
    body: Vec<u8>,
    time_limit: Duration,
) -> Result<(Response<Incoming>, Serving)> {
    let request =
        hyper::Request::post(format!("/snapshot/{target}")).header(HOST, "localhost").body(Full::from(body));
    let request = request.map_err(|_| Error::Invalid("the path is too long".into()))?;
    match timeout(time_limit, instance.client.send(ENVD_PORT as u16, request)).await {
        Ok(Ok(response)) => Ok((response, Serving(Box::new((instance, turn))))),
        Ok(Err(error)) => Err(Error::UnreadableDisk(describe(&error))),
        Err(_) => Err(Error::Unresponsive(time_limit.as_secs())),
    }
}
