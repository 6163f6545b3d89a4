//! Keeping the layers of a record on the disk.

use std::sync::atomic::Ordering;

use crate::manifest::Manifest;
use crate::{Layer, Snapshot};

/// The layers that one record keeps on the disk. If this is merely dropped, as at exit, they stay there.
#[must_use]
pub struct Pins(Vec<Layer>);

impl Pins {
    pub(crate) fn new(layers: Vec<Layer>) -> Self {
        for layer in &layers {
            layer.pins().fetch_add(1, Ordering::Relaxed);
        }
        Self(layers)
    }

    /// Pins the layers of a snapshot, and has them synced in the background.
    pub fn of(snapshot: &Snapshot) -> Self {
        snapshot.layers().for_each(Layer::request_sync);
        Self::unsynced(snapshot)
    }

    /// Pins the layers of a snapshot that need not survive a power cut.
    pub fn unsynced(snapshot: &Snapshot) -> Self {
        Self::new(snapshot.layers().cloned().collect())
    }

    /// Whether a power cut has taken any of the layers.
    pub fn has_lost_layers(&self) -> bool {
        self.0.iter().any(Layer::is_lost)
    }

    /// The layers.
    pub fn layers(&self) -> &[Layer] {
        &self.0
    }

    /// The snapshot that [`Snapshot::encode`] made `manifest` of. Its layers must be among these, and are not
    /// looked at. The error says what is wrong with the manifest.
    pub fn decode(&self, manifest: &[u8]) -> Result<Snapshot, String> {
        let changed = || "was changed while the node ran; restart the node to read it".to_owned();
        Manifest::decode(manifest)?.resolve(&self.0).ok_or_else(changed)
    }

    /// Says that the record is gone. A layer's file then goes with its last handle.
    pub fn release(self) {
        for layer in self.0 {
            layer.pins().fetch_sub(1, Ordering::Relaxed);
        }
    }
}
