//! The files or devices that mappings refer to.

use std::fs::File;
use std::sync::Arc;

use aenv_common::lock;
use aenv_overlaybd::{MARGIN, Piece};
use aenv_ublk::{Content, Device, Spec, Storage};

use super::{MemoryBacking, view_file};
use crate::error::failed;
use crate::layer::StoreDir;
use crate::{Layer, Result, StoreConfig};

const CHECKED_AHEAD_BYTES: u64 = 256 << 20;

/// Something to map, whose content begins at `start`.
pub struct Source {
    pub file: File,
    pub start: u64,
    pub device: Option<Arc<Device>>,
}

pub type Devices = Vec<(Content, Arc<Device>)>;

pub struct Sources {
    root: Arc<StoreDir>,
    backing: MemoryBacking,
    storage: Option<Storage>,
}

impl Sources {
    pub fn start(root: &Arc<StoreDir>, config: &StoreConfig) -> Result<(Self, Devices)> {
        let (backing, dir) = (config.memory_backing, config.dir.join("devices"));
        if backing != MemoryBacking::Files {
            aenv_ublk::load_driver();
        }
        let storage = match backing {
            // Guests may be running on them, whatever the setting is now.
            _ if Storage::has_left_devices(&dir) => Some(Storage::start(&config.storage_binary, &dir)?),
            MemoryBacking::Files => None,
            MemoryBacking::Auto if aenv_ublk::probe().is_err() => None,
            _ => unless_optional(backing, Storage::start(&config.storage_binary, &dir))?,
        };
        let left = storage.iter().flat_map(Storage::left_devices);
        let devices = left.map(|(spec, device)| (spec.content, Arc::new(device))).collect();
        let storage = storage.filter(|_| backing != MemoryBacking::Files);
        tracing::info!(
            "guest memory is mapped from {}",
            if storage.is_some() { "ublk devices" } else { "files" }
        );
        storage.iter().for_each(|storage| drop(root.storage.set(storage.clone())));
        Ok((Self { root: root.clone(), backing, storage }, devices))
    }

    /// Whether [`Self::layer`] would have to make a device.
    pub fn lacks_device(&self, layer: &Layer) -> bool {
        self.storage.is_some() && lock(&layer.derived().device).strong_count() == 0
    }

    /// A layer's own bytes, from the one device or file that all its users share.
    pub fn layer(&self, layer: &Layer) -> Result<Source> {
        let mut shared = lock(&layer.derived().device);
        let device = match shared.upgrade() {
            Some(device) => Some(device),
            None => {
                self.check_ahead(layer)?;
                self.attach(Content::Layer(layer.path().to_owned()))?
            }
        };
        *shared = device.as_ref().map(Arc::downgrade).unwrap_or_default();
        source(device, || layer.open_for_mapping())
    }

    /// The stack's merged contents, at least where `pieces` are.
    pub fn view(&self, stack: &[Layer], pieces: &[Piece]) -> Result<Source> {
        stack
            .iter()
            .filter(|layer| self.lacks_device(layer))
            .try_for_each(|layer| self.check_ahead(layer))?;
        let device =
            self.attach(Content::Stack(stack.iter().map(|layer| layer.path().to_owned()).collect()))?;
        source(device, || view_file::create(&self.root, stack, pieces))
    }

    /// A device checks each page that it reads, but a guest that meets a damaged one can only wait for it.
    /// Where that is quick, the start fails instead, and leaves the snapshot to be repaired or booted.
    fn check_ahead(&self, layer: &Layer) -> Result<()> {
        let is_due =
            self.storage.is_some() && layer.data_bytes() <= CHECKED_AHEAD_BYTES && !layer.is_remote();
        if is_due { layer.open_for_mapping().map(drop) } else { Ok(()) }
    }

    fn attach(&self, content: Content) -> Result<Option<Arc<Device>>> {
        let Some(storage) = &self.storage else { return Ok(None) };
        unless_optional(self.backing, storage.attach(Spec { content, margin: MARGIN }).map(Arc::new))
    }
}

/// Only an operator who asked for ublk gets its errors: files do the same job.
fn unless_optional<T>(backing: MemoryBacking, result: Result<T, aenv_ublk::Error>) -> Result<Option<T>> {
    match result {
        Err(error) if backing == MemoryBacking::Auto => {
            tracing::warn!("{error}; mapping memory from files instead");
            Ok(None)
        }
        other => Ok(Some(other?)),
    }
}

fn source(device: Option<Arc<Device>>, otherwise: impl FnOnce() -> Result<File>) -> Result<Source> {
    Ok(match &device {
        Some(ublk) => Source {
            file: ublk.file().try_clone().map_err(failed("open", ublk.path()))?,
            start: MARGIN,
            device,
        },
        None => Source { file: otherwise()?, start: 0, device },
    })
}
