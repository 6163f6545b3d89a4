//! The store's operations.

mod check;
mod leftovers;
mod registry_layers;
mod shared;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub(crate) use self::leftovers::Leftovers;
use aenv_common::{lock, sync_path};

use crate::error::{failed, in_layer};
use crate::home::Home;
use crate::layer::{Pins, Stamp, WeakLayer};
use crate::manifest::Manifest;
use crate::memory::Mapper;
use crate::{
    Error, Layer, LayerId, MemoryBacking, MemoryMap, PendingLayer, RemoteConfig, Result, Snapshot, Stack,
    UpperChain,
};

/// Where a store keeps its files, and how it serves guest memory.
#[derive(Clone, Debug)]
pub struct StoreConfig {
    /// The store's own directory; created if missing.
    pub dir: PathBuf,
    /// What guest memory is mapped from.
    pub memory_backing: MemoryBacking,
    /// The `aenv-storage` program, which is run only where ublk is used.
    pub storage_binary: PathBuf,
}

/// A node's layers and snapshots. Clones are cheap, and share everything.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    home: Arc<Home>,
    mapper: Mapper,
    /// Held while a manifest is read or changed, so that the file and its pins always agree.
    saved: Mutex<HashMap<String, Pins>>,
    imported: Mutex<HashMap<Stamp, WeakLayer>>,
    leftovers: Mutex<Leftovers>,
}

impl Store {
    /// Opens the directory, and removes the layers that no saved snapshot names.
    pub fn open(config: StoreConfig) -> Result<Self> {
        Self::open_with(config, None)
    }

    /// The same, with a repository.
    pub fn open_with(config: StoreConfig, remote: Option<RemoteConfig>) -> Result<Self> {
        Self::open_unswept(config, remote).inspect(Self::sweep)
    }

    /// The same, but what an earlier process left can be reclaimed, until [`Self::sweep`]. Dropping the
    /// store takes that process's devices from under its guests.
    pub fn open_unswept(config: StoreConfig, remote: Option<RemoteConfig>) -> Result<Self> {
        let home = Arc::new(Home::open(&config, remote)?);
        let (saved, leftovers) = crate::recover::recover(&home)?;
        // Last, since a failure after it would end the storage process.
        let (mapper, devices) = Mapper::start(&home, &config)?;
        let (saved, leftovers) = (Mutex::new(saved), Mutex::new(Leftovers { devices, ..leftovers }));
        Ok(Self(Arc::new(Inner { home, mapper, saved, imported: Mutex::default(), leftovers })))
    }

    /// Begins a layer, as an empty file.
    pub fn create_layer(&self) -> Result<PendingLayer> {
        PendingLayer::create(&self.0.home)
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
        UpperChain::open(&self.0.home, key, position)
    }

    /// Checks all of the layer with this ID, if it is here, and mends it if need be.
    pub fn verify_layer(&self, id: LayerId) -> Result<()> {
        self.known(id).map_or(Ok(()), |layer| layer.verify())
    }

    /// How to map guest memory from `stack`. All who use the same stack at once share the answer.
    pub fn memory_map(&self, stack: &[Layer]) -> Result<Arc<MemoryMap>> {
        self.0.mapper.map(stack)
    }

    /// The same contents in fewer layers, or `None` if the stack is shallow enough. This copies data.
    pub fn compact(&self, stack: &[Layer]) -> Result<Option<Stack>> {
        crate::compact::compact(&self.0.home, stack)
    }

    /// Records a snapshot, atomically, in place of any other under `key`. Its layers outlive restarts.
    pub fn save(&self, key: &str, snapshot: &Snapshot) -> Result<()> {
        let home = &self.0.home;
        let path = home.manifest_path(key)?;
        // A pending file is removed whatever goes wrong, even a crash.
        let draft = self.create_layer()?;
        let mut file = draft.open_writer(false)?;
        Manifest::of(snapshot)
            .encode()
            .and_then(|bytes| file.write_all(&bytes))
            .map_err(failed("write", &path))?;

        let mut saved = lock(&self.0.saved);
        fs::rename(draft.path(), &path).map_err(failed("write", &path))?;
        let replaced = saved.insert(key.to_owned(), Pins::new(snapshot.layers().cloned().collect()));
        drop(saved);

        snapshot.layers().for_each(Layer::request_sync);
        replaced.into_iter().for_each(Pins::release);
        Ok(())
    }

    /// The snapshot saved under `key`, with its manifest and all its layers' indexes checked.
    pub fn load(&self, key: &str) -> Result<Snapshot> {
        let snapshot = self.saved(key)?;
        self.prepare(&snapshot).map(|()| snapshot)
    }

    /// The snapshot saved under `key`, without a look at its layers.
    pub fn saved(&self, key: &str) -> Result<Snapshot> {
        let path = self.0.home.manifest_path(key)?;
        let saved = lock(&self.0.saved);
        let pins = saved.get(key).ok_or_else(|| Error::NotFound(key.to_owned()))?;
        Manifest::read(&path)?.resolve(pins.layers()).ok_or_else(|| Error::Manifest {
            path,
            problem: "was changed while the node ran; restart the node to read it".into(),
        })
    }

    /// Forgets the snapshot under `key`, if there is one, even a damaged one.
    pub fn delete(&self, key: &str) -> Result<()> {
        let path = self.0.home.manifest_path(key)?;
        let mut saved = lock(&self.0.saved);
        let Some(pins) = saved.remove(key) else { return Ok(()) };
        if let Err(error) = fs::remove_file(&path)
            && error.kind() != io::ErrorKind::NotFound
        {
            saved.insert(key.to_owned(), pins);
            return Err(failed("remove", &path)(error));
        }
        drop(saved);
        pins.release();
        Ok(())
    }

    /// The keys of all saved snapshots, damaged ones too, in order.
    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = lock(&self.0.saved).keys().cloned().collect();
        keys.sort();
        keys
    }

    /// Waits until the snapshot under `key`, if there is one, would survive a power cut.
    pub fn sync_saved(&self, key: &str) -> Result<()> {
        let layers = lock(&self.0.saved).get(key).map(|pins| pins.layers().to_vec());
        layers.iter().flatten().try_for_each(Layer::sync)?;
        let path = self.0.home.manifest_path(key)?;
        match sync_path(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failed("sync", &path)(error)),
            _ => self.sync_directories(),
        }
    }

    /// Waits for the layers of all saved snapshots, but for those that are lost already. Call it before exiting.
    pub fn sync(&self) -> Result<()> {
        let layers: Stack = lock(&self.0.saved).values().flat_map(Pins::layers).cloned().collect();
        let outcomes = layers.iter().map(Layer::sync).filter(|synced| !matches!(synced, Err(Error::Lost(_))));
        outcomes.fold(Ok(()), Result::and).and(self.sync_directories())
    }

    /// In this order, since a layer must have its name before it loses its marker.
    fn sync_directories(&self) -> Result<()> {
        let Home { layers, pending, snapshots, .. } = &*self.0.home;
        [layers, pending, snapshots]
            .into_iter()
            .try_for_each(|dir| sync_path(dir).map_err(failed("sync", dir)))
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
