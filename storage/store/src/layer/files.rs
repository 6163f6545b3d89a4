//! What a sealed layer's files still need after sealing: checksums, and a sync.
//!
//! This is apart from the layer's handle, so that work in the background keeps no layer alive. Each step is
//! done once, by whoever comes first. A layer whose sync has failed is lost for good, in later processes too.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_common::{lock, sync_path};
use aenv_overlaybd::Checksums;

use crate::error::{failed, in_layer};
use crate::layer::StoreDir;
use crate::{Error, LayerId, Result};

/// The children of a fork start first. Meanwhile the layer is still in the page cache.
const CHECKSUM_DELAY: Duration = Duration::from_millis(200);

pub(super) struct Files {
    id: LayerId,
    pub layer: PathBuf,
    pub checksums: PathBuf,
    /// The layer's second name, which says that it is not synced.
    pub marker: PathBuf,
    pub is_lost: AtomicBool,
    /// Held while the checksums are computed.
    computing: Mutex<()>,
    is_synced: Mutex<bool>,
}

impl Files {
    pub fn new(root: &StoreDir, id: LayerId) -> Arc<Self> {
        let (layer, marker) = (root.layer_path(id), root.pending_path(id));
        let (is_lost, computing, is_synced) = Default::default();
        Arc::new(Self {
            id,
            checksums: Checksums::beside(&layer),
            layer,
            marker,
            is_lost,
            computing,
            is_synced,
        })
    }

    /// Makes the file of checksums if it is missing, and has it filled soon. Readers can use it from now on.
    pub fn request_checksums(self: &Arc<Self>, root: &StoreDir) {
        // On a full disk, the next process tries again.
        let _ = File::options().append(true).create(true).mode(0o600).open(&self.checksums);
        let (files, due) = (Arc::downgrade(self), Instant::now() + CHECKSUM_DELAY);
        root.checksummer.run(move || {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            if let Some(Err(error)) = files.upgrade().map(|files| files.ensure_checksums()) {
                tracing::warn!("it has no checksums for now: {error}");
            }
        });
    }

    /// Computes the checksums unless they are whole, and says whether they were.
    pub fn ensure_checksums(&self) -> Result<bool> {
        let _turn = lock(&self.computing);
        let opened = File::open(&self.layer).and_then(|layer| {
            Ok((layer, Checksums(File::options().read(true).write(true).open(&self.checksums)?)))
        });
        let (layer, checksums) = match opened {
            // Deleted or evicted meanwhile.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            opened => opened.map_err(failed("open", &self.checksums))?,
        };
        let was_whole = checksums.is_whole().map_err(in_layer(&self.checksums))?;
        if !was_whole {
            checksums.compute(self.id.to_bytes(), &layer).map_err(in_layer(&self.layer))?;
        }
        Ok(was_whole)
    }

    /// Waits until the layer is on the disk. The directories are the caller's to sync.
    pub fn sync(&self) -> Result<()> {
        let mut is_synced = lock(&self.is_synced);
        if self.is_lost.load(Ordering::Relaxed) {
            return Err(Error::Lost(self.layer.clone()));
        }
        if !*is_synced && self.marker.exists() {
            self.ensure_checksums()?;
            let file = match File::open(&self.layer) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                file => file.map_err(failed("open layer", &self.layer))?,
            };
            if let Err(error) = file.sync_all() {
                self.is_lost.store(true, Ordering::Relaxed);
                // As if an earlier boot had left it.
                let _ = fs::rename(&self.marker, self.marker.with_extension("failed"));
                return Err(failed("sync", &self.layer)(error));
            }
            // Checksums that do not reach the disk are computed again.
            let _ = sync_path(&self.checksums);
            if let Err(error) = fs::remove_file(&self.marker)
                && error.kind() != ErrorKind::NotFound
            {
                return Err(failed("remove", &self.marker)(error));
            }
        }
        *is_synced = true;
        Ok(())
    }
}
