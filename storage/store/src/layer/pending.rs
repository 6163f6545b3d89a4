//! A layer that is being written, perhaps by a VMM that has been taken over.
//!
//! Nothing in the file is believed until no writer remains, and its index has then been validated.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_common::{backoff, lock};
use aenv_overlaybd::{LayerIndex, LayerWriter, MAX_ENTRIES};

use super::lease;
use crate::error::{failed, in_layer};
use crate::layer::StoreDir;
use crate::{Error, Layer, LayerId, Result};

/// Enough for every other page of 128 GiB, and a bound on the memory that a hostile index can take.
const MAX_PENDING_ENTRIES: u64 = 16 << 20;

/// A closed descriptor can linger: in a ring that is being torn down, or in a child about to `exec`.
const WRITER_GRACE: Duration = Duration::from_secs(2);

/// A layer that is not sealed yet. Its file is removed if it is dropped so.
pub struct PendingLayer {
    root: Arc<StoreDir>,
    id: LayerId,
    path: PathBuf,
    sealed: bool,
    /// Whether an earlier process began it.
    is_inherited: bool,
}

impl PendingLayer {
    pub(crate) fn create(root: &Arc<StoreDir>) -> Result<Self> {
        Self::create_as(root, LayerId::random())
    }

    pub(crate) fn create_as(root: &Arc<StoreDir>, id: LayerId) -> Result<Self> {
        let path = root.pending_path(id);
        File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)
            .map_err(failed("create", &path))?;
        Ok(Self { root: root.clone(), id, path, sealed: false, is_inherited: false })
    }

    pub(crate) fn existing(root: &Arc<StoreDir>, id: LayerId) -> Self {
        Self { root: root.clone(), id, path: root.pending_path(id), sealed: false, is_inherited: true }
    }

    /// Its name, which it keeps when it is sealed in one piece.
    pub fn id(&self) -> LayerId {
        self.id
    }

    /// Opens it for writing and reading; with `direct`, past the page cache where the file system can.
    pub fn open_writer(&self, direct: bool) -> Result<File> {
        let flags = if direct && self.root.allows_direct_io { libc::O_DIRECT } else { 0 };
        match File::options().read(true).write(true).custom_flags(flags).open(&self.path) {
            Err(error) if direct && error.raw_os_error() == Some(libc::EINVAL) => self.open_writer(false),
            other => other.map_err(failed("open", &self.path)),
        }
    }

    /// Opens it read-only. The descriptor stays good after sealing, and does not hinder it.
    pub fn open_reader(&self) -> Result<File> {
        File::open(&self.path).map_err(failed("open", &self.path))
    }

    /// Proves that no writer remains, and validates the index.
    ///
    /// The result is one layer, or several where the index has more entries than one may.
    pub fn seal(self) -> Result<Vec<Layer>> {
        let (file, index) = self.validate(MAX_PENDING_ENTRIES)?;
        if index.entries() > MAX_ENTRIES {
            return self.split(&file, &index);
        }
        Ok(vec![self.publish(&file, index)?])
    }

    /// Seals a layer that must not need splitting.
    pub(crate) fn seal_whole(self) -> Result<Layer> {
        let (file, index) = self.validate(MAX_ENTRIES)?;
        self.publish(&file, index)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    fn validate(&self, max_entries: u64) -> Result<(File, LayerIndex)> {
        let file = self.open_reader()?;
        self.wait_for_writers(&file)?;
        let index = LayerIndex::read_up_to(&file, max_entries).map_err(in_layer(&self.path))?;
        Ok((file, index))
    }

    fn publish(mut self, file: &File, index: LayerIndex) -> Result<Layer> {
        let stamp = file.metadata().map_err(failed("examine", &self.path))?.into();
        fs::hard_link(&self.path, self.root.layer_path(self.id)).map_err(failed("seal", &self.path))?;
        self.sealed = true;
        Ok(Layer::checked(self.root.clone(), self.id, stamp, index))
    }

    fn wait_for_writers(&self, file: &File) -> Result<()> {
        let deadline = Instant::now() + WRITER_GRACE;
        let pauses = backoff(Duration::from_micros(50), Duration::from_millis(10));
        let mut pauses = pauses.take_while(|_| Instant::now() <= deadline);
        while lease::has_writer(file).map_err(failed("take a lease on", &self.path))? {
            std::thread::sleep(pauses.next().ok_or_else(|| Error::StillWritable(self.path.clone()))?);
        }
        Ok(())
    }

    fn split(&self, file: &File, index: &LayerIndex) -> Result<Vec<Layer>> {
        let mut layers = Vec::new();
        for extents in index.split(MAX_ENTRIES) {
            let part = Self::create(&self.root)?;
            let write = |out: File| {
                let mut writer = LayerWriter::new(&out, index.virtual_size())?;
                for extent in extents {
                    match extent.data {
                        Some(at) => writer.copy(extent.offset, extent.len, file, at)?,
                        None => writer.zero(extent.offset, extent.len)?,
                    }
                }
                writer.seal()
            };
            write(part.open_writer(false)?).map_err(in_layer(&part.path))?;
            layers.push(part.seal_whole()?);
        }
        Ok(layers)
    }
}

impl Drop for PendingLayer {
    fn drop(&mut self) {
        if self.sealed {
            return;
        }
        match lock(&self.root.unclaimed).as_mut().filter(|_| self.is_inherited) {
            Some(unclaimed) => drop(unclaimed.insert(self.id)),
            None => self.root.discard(&self.path),
        }
    }
}

impl std::fmt::Debug for PendingLayer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PendingLayer({})", self.id)
    }
}
