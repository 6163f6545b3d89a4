//! What an earlier process left that no manifest names. Guests that have outlived it may still use that.
//!
//! Everything stays until [`Store::sweep`]. By then those guests' layers and devices have handles again,
//! and from there on they last as any others do.

use std::any::Any;
use std::sync::Arc;

use aenv_common::lock;
use aenv_ublk::{Content, Device};

use super::Store;
use crate::{Error, Layer, LayerId, LayerNote, PendingLayer, Pins, Result};

#[derive(Default)]
pub(crate) struct Leftovers {
    /// Every sealed layer.
    pub layers: Option<Pins>,
    pub devices: Vec<(Content, Arc<Device>)>,
}

impl Store {
    pub(super) fn known(&self, id: LayerId) -> Option<Layer> {
        lock(&self.0.root.known).get(&id)?.upgrade()
    }

    /// The layer of which an earlier process took this note.
    pub fn reclaim(&self, note: &LayerNote) -> Result<Layer> {
        let layer = self.known(note.id).ok_or(Error::Gone(note.id))?;
        layer.assume(note.summary());
        Ok(layer)
    }

    /// A layer that an earlier process began, and did not seal. Until the sweep, dropping it leaves it there.
    pub fn reclaim_pending(&self, id: LayerId) -> Result<PendingLayer> {
        let is_there = lock(&self.0.root.unclaimed).as_mut().is_some_and(|unclaimed| unclaimed.remove(&id));
        is_there.then(|| PendingLayer::existing(&self.0.root, id)).ok_or(Error::Gone(id))
    }

    /// A layer whose writer has finished, sealed now if an earlier process did not get to that.
    pub fn reclaim_sealed(&self, id: LayerId) -> Result<Vec<Layer>> {
        match self.known(id) {
            Some(layer) => layer.index().map(|_| vec![layer]),
            None => self.reclaim_pending(id)?.seal(),
        }
    }

    /// Keeps an earlier process's devices that show only these layers, and the layers, while the result lasts.
    pub fn reclaim_devices(&self, layers: &[Layer]) -> impl Any + Send + use<> {
        let find = |path| layers.iter().find(|layer| layer.path() == path);
        let mut kept = Vec::new();
        for (content, device) in &lock(&self.0.leftovers).devices {
            match content {
                Content::Layer(path) if let Some(layer) = find(path.clone()) => {
                    *lock(&layer.derived().device) = Arc::downgrade(device);
                }
                Content::Stack(paths) if paths.iter().all(|path| find(path.clone()).is_some()) => {}
                _ => continue,
            }
            kept.push(device.clone());
        }
        (kept, layers.to_vec())
    }

    /// Removes whatever an earlier process left that has been neither pinned nor reclaimed.
    pub fn sweep(&self) {
        let Leftovers { layers, devices } = std::mem::take(&mut *lock(&self.0.leftovers));
        drop(devices);
        let pending = lock(&self.0.root.unclaimed).take();
        pending.into_iter().flatten().for_each(|id| drop(PendingLayer::existing(&self.0.root, id)));
        layers.into_iter().for_each(Pins::release);
    }
}
