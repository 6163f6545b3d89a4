//! Images that creates name directly: their disks, and the boots that give them a warm start.
//!
//! A boot is one of its disk's cached sizes, so callers share it, and it goes when the disk goes.

use std::sync::Arc;

use aenv_common::describe;
use aenv_store::Stack;
use http_body_util::Full;

use crate::catalog::{Entry, Kind};
use crate::egress::Egress;
use crate::error::Result;
use crate::link::Link;
use crate::node::{Node, Services};
use crate::record::{GuestSetup, Size};
use crate::templates::{self, BASE};
use crate::to_the_end;

impl Node {
    /// Like [`Self::cache_disk`], but the entry is a [`Kind::Pulled`].
    pub async fn cache_pulled_disk(&self, id: String, disk: Stack, guest: GuestSetup) -> Result<()> {
        self.cache_disk_as(Kind::Pulled, id, disk, guest).await
    }

    /// The boot of the pulled disk `id` at a size, and whether the caller had to wait for it to be made.
    pub async fn boot_image(&self, id: &str, size: Size) -> Result<(Arc<Entry>, bool)> {
        let catalog = &self.0.catalog;
        if let Some(boot) = catalog.resized(id).into_iter().find(|boot| boot.record.size == size) {
            match catalog.snapshot_to_start(&boot).await {
                Ok(_) => return Ok((boot, false)),
                Err(error) => tracing::warn!("booting the image {id} again: {}", describe(&error)),
            }
            let services = self.0.clone();
            to_the_end(async move { services.catalog.remove(boot).await }).await?;
        }
        let (disk, seat) = (catalog.resolve(id)?, self.0.launcher.admission.take_seat()?);
        Ok((templates::resized(&self.0, disk, size, &Egress::closed(), seat).await?, true))
    }
}

/// Code that was written for E2B names the account `user`, which few images have.
pub(crate) async fn add_e2b_account(link: &Link) {
    let request = hyper::Request::post("/build/account?name=user").body(Full::default());
    if let Err(error) = link.ask_daemon(request.expect("the request is constant"), None).await {
        tracing::warn!("an image goes without the account 'user': {error}");
    }
}

/// Removes the boots that are older than `base`. That is made anew whenever the kernel, the guest daemon,
/// the network or the processor has changed, and an image must start as it would if it had never been cached.
pub(crate) async fn sweep_boots(services: &Services) -> Result<()> {
    let catalog = &services.catalog;
    let since = catalog.resolve(BASE)?.record.created_at;
    let disks = catalog.entries().into_iter().filter(|entry| entry.record.kind == Kind::Pulled);
    let boots = disks.flat_map(|disk| catalog.resized(&disk.record.id));
    let stale = boots.filter(|boot| boot.record.created_at < since).collect();
    templates::remove_all(services, stale).await
}
