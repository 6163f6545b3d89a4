//! The node's volumes by ID and by name, and the holds that a sandbox gets of those that it inherits.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use aenv_cluster::Member;
use aenv_common::lock;
use aenv_store::Store;

use super::{Contents, Hold, Volume};
use crate::archive::{Archive, VOLUMES};
use crate::drive::{Drive, VolumeRef};
use crate::error::{Error, Result};
use crate::record::Record;

/// The node's volumes, each under its ID and its name.
pub(crate) struct VolumeIndex {
    pub archive: Archive,
    pub(super) volumes: Mutex<HashMap<String, Arc<Volume>>>,
    /// Held while a volume is made or deleted, so that no two ever have one name.
    pub(super) naming: tokio::sync::Mutex<()>,
}

impl VolumeIndex {
    /// Blocks.
    pub fn open(data_dir: &Path, store: Store, member: Option<Arc<Member>>) -> Result<VolumeIndex> {
        let (archive, records) = Archive::open(data_dir, VOLUMES, store, member)?;
        let index = VolumeIndex { archive, volumes: Mutex::default(), naming: Default::default() };
        for record in records {
            index.insert(Volume::new(record, index.archive.clone())?);
        }
        Ok(index)
    }

    pub(super) fn insert(&self, volume: Arc<Volume>) {
        let keys = [volume.record.id.clone(), volume.record.name.clone()];
        lock(&self.volumes).extend(keys.map(|key| (key, volume.clone())));
    }

    /// The caller has made sure that nobody can begin to use it.
    pub(super) async fn remove(&self, volume: &Arc<Volume>) -> Result<()> {
        let mut contents = volume.contents.lock().await;
        // In this order, or they could be replayed over what another node has made of it.
        let chain = volume.chain.clone();
        crate::blocking(move || chain.close()).await?;
        self.archive.remove(&volume.record.id).await?;
        *contents = Contents::default();
        let mut volumes = lock(&self.volumes);
        for key in [&volume.record.id, &volume.record.name] {
            if volumes.get(key).is_some_and(|other| Arc::ptr_eq(other, volume)) {
                volumes.remove(key);
            }
        }
        Ok(())
    }

    /// Whether a drive may be a read-only volume of another node's.
    fn may_be_borrowed(&self, is_read_only: bool, volume: &VolumeRef) -> bool {
        is_read_only && self.archive.member().is_some() && self.get(&volume.id).is_err()
    }

    pub fn get(&self, reference: &str) -> Result<Arc<Volume>> {
        lock(&self.volumes)
            .get(reference.trim())
            .cloned()
            .ok_or_else(|| Error::NoVolume(reference.to_owned()))
    }

    /// Gives a sandbox the `drives` of what it starts from. It shares the read-only volumes among them,
    /// and gets a copy of its own of any other, unless it has `held` that all along.
    pub fn inherit(&self, sandbox: &str, drives: &mut [Drive], held: &[Hold]) -> Vec<Hold> {
        let mut holds = Vec::new();
        for drive in drives {
            drive.volume.take_if(|volume| {
                if held.iter().any(|hold| hold.id() == volume.id)
                    || self.may_be_borrowed(drive.read_only, volume)
                {
                    return false;
                }
                let shared = self.get(&volume.id).ok().filter(|_| drive.read_only);
                shared.and_then(|volume| volume.hold_for(sandbox).ok()).map(|hold| holds.push(hold)).is_none()
            });
        }
        holds
    }

    /// The holds that a sandbox had under the server before this one.
    pub fn hold_again(&self, record: &Record) -> Vec<Hold> {
        let hold = |volume: &VolumeRef| {
            let hold = self.get(&volume.id).and_then(|volume| volume.hold_for(&record.id));
            hold.inspect_err(|error| tracing::error!(sandbox = record.id, "it keeps a copy instead: {error}"))
                .ok()
        };
        let own = |drive: &Drive| {
            drive.volume.clone().filter(|volume| !self.may_be_borrowed(drive.read_only, volume))
        };
        record.guest.drives.iter().filter_map(|drive| hold(&own(drive)?)).collect()
    }
}
