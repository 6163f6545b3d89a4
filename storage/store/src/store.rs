//! The store's operations.

mod check;
mod leftovers;
mod registry_layers;
mod shared;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

pub(crate) use self::leftovers::Leftovers;
use aenv_common::lock;

use crate::StoreConfig;
use crate::error::{failed, in_layer};
use crate::layer::StoreDir;
use crate::layer::{Stamp, WeakLayer};
use crate::manifest::Manifest;
use crate::memory::Mapper;
use crate::{
    Error, Layer, LayerId, LayerNote, MemoryMap, PendingLayer, Pins, RemoteConfig, Result, Stack, UpperChain,
};

/// A node's layers. Clones are cheap, and share everything.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    root: Arc<StoreDir>,
    mapper: Mapper,
    imported: Mutex<HashMap<Stamp, WeakLayer>>,
    leftovers: Mutex<Leftovers>,
}

impl Store {
    /// Opens the directory, and removes every layer that an earlier process left.
    pub fn open(config: StoreConfig) -> Result<Self> {
        Self::open_with(config, None)
    }

    /// The same, with a repository.
    pub fn open_with(config: StoreConfig, remote: Option<RemoteConfig>) -> Result<Self> {
        Self::open_unswept(config, remote).inspect(Self::sweep)
    }

    /// The same, but what an earlier process left can be pinned or reclaimed, until [`Self::sweep`]. Dropping the
    /// store takes that process's devices from under its guests.
    pub fn open_unswept(config: StoreConfig, remote: Option<RemoteConfig>) -> Result<Self> {
        let root = Arc::new(StoreDir::open(&config, remote)?);
        let layers = Some(crate::recover::recover(&root)?);
        // Last, since a failure after it would end the storage process.
        let (mapper, devices) = Mapper::start(&root, &config)?;
        let leftovers = Mutex::new(Leftovers { layers, devices });
        Ok(Self(Arc::new(Inner { root, mapper, imported: Mutex::default(), leftovers })))
    }

    /// Begins a layer, as an empty file.
    pub fn create_layer(&self) -> Result<PendingLayer> {
        PendingLayer::create(&self.0.root)
    }

    /// Takes in a layer in any wrapping. An unchanged file is taken in once while its layer is in use.
    ///
    /// It is copied, never linked: whoever rewrote the original would rewrite every snapshot made of it.
    pub fn import_layer(&self, path: &Path) -> Result<Layer> {
        let file = File::open(path).map_err(failed("open layer", path))?;
        let stamp = Stamp::from(file.metadata().map_err(failed("examine", path))?);
        let mut imported = lock(&self.0.imported);
        imported.retain(|_, layer| layer.upgrade().is_some());
        if let Some(layer) = imported.get(&stamp).and_then(WeakLayer::upgrade) {
            return Ok(layer);
        }
        let layer = import_into(self.create_layer()?, file, path)?;
        imported.insert(stamp, layer.downgrade());
        Ok(layer)
    }

    /// The chain of uppers of the volume `key`, which has taken in those up to `position`.
    pub fn upper_chain(&self, key: &str, position: u64) -> Result<UpperChain> {
        UpperChain::open(&self.0.root, key, position)
    }

    /// Checks all of the layer with this ID, if it is here, and repairs it if need be.
    pub fn verify_layer(&self, id: LayerId) -> Result<()> {
        self.known(id).map_or(Ok(()), |layer| layer.verify())
    }

    /// How to map guest memory from `stack`. All who use the same stack at once share the answer.
    pub fn memory_map(&self, stack: &[Layer]) -> Result<Arc<MemoryMap>> {
        self.0.mapper.map(stack)
    }

    /// Whether that answer is in use already. It never waits.
    pub fn has_memory_map(&self, stack: &[Layer]) -> bool {
        self.0.mapper.is_mapped(stack)
    }

    /// The same contents in fewer layers, or `None` if the stack is shallow enough. This copies data.
    pub fn compact(&self, stack: &[Layer]) -> Result<Option<Stack>> {
        crate::compact::compact(&self.0.root, stack)
    }

    /// Whether its layers take the host's memory, as on tmpfs.
    pub fn is_in_memory(&self) -> bool {
        self.0.root.is_in_memory
    }

    /// Its directory.
    pub fn dir(&self) -> &Path {
        &self.0.root.path
    }

    /// Pins the layers that an earlier process's manifest names. The error says what is wrong with the manifest.
    pub fn pin_manifest(&self, manifest: &[u8]) -> Result<Pins, String> {
        let find = |note: &LayerNote| {
            let layer = Layer::known_or_new(&self.0.root, note.id, None);
            layer.assume(note.summary());
            layer.request_sync();
            layer
        };
        Ok(Pins::new(Manifest::decode(manifest)?.layers().map(find).collect()))
    }

    /// Pins every layer, for a manifest that cannot be read and so might name any.
    pub fn pin_all(&self) -> Pins {
        Pins::new(self.0.root.known_layers())
    }

    /// Waits until these layers would survive a power cut.
    pub fn sync_layers<'a>(&self, layers: impl IntoIterator<Item = &'a Layer>) -> Result<()> {
        layers.into_iter().try_for_each(Layer::sync)?;
        self.sync_directories()
    }

    /// Waits for all pinned layers, but for those that are lost already. Call it before exiting.
    pub fn sync(&self) -> Result<()> {
        let mut layers = self.0.root.known_layers();
        layers.retain(|layer| layer.pins().load(Ordering::Relaxed) > 0);
        let outcomes = layers.iter().map(Layer::sync).filter(|synced| !matches!(synced, Err(Error::Lost(_))));
        outcomes.fold(Ok(()), Result::and).and(self.sync_directories())
    }

    /// In this order, since a layer must have its name before it loses its marker.
    fn sync_directories(&self) -> Result<()> {
        let StoreDir { layers, pending, .. } = &*self.0.root;
        [layers, pending].into_iter().try_for_each(|dir| dir.sync().map_err(failed("sync", dir.path())))
    }
}

fn import_into(pending: PendingLayer, file: File, path: &Path) -> Result<Layer> {
    unwrap_layer(file, pending.open_writer(false)?).map_err(in_layer(path))?;
    pending.seal_whole()
}

/// Writes the layer in `file` to `out` as a bare LSMT.
fn unwrap_layer(mut file: File, mut out: File) -> Result<(), aenv_overlaybd::Error> {
    let layer = aenv_overlaybd::Layer::open(file.try_clone()?)?;
    if layer.wrapping() != aenv_overlaybd::Wrapping::default() {
        return aenv_overlaybd::Stack::new(vec![layer])?.compact(&out);
    }
    file.rewind()?;
    io::copy(&mut file, &mut out)?;
    Ok(())
}
