//! A handle to a sealed layer.
//!
//! The file is checked again whenever its size or time has changed, so damage shows as an error that
//! names the layer, not as a fault in a guest. If the layer is stored, that copy is used instead. Damage
//! that leaves no such trace is found by whoever reads the page.

mod dir;
mod files;
mod lease;
mod note;
mod pending;
mod remote;
mod verify;

use std::any::Any;
use std::fmt;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use aenv_common::lock;
use aenv_overlaybd::{LayerIndex, Source, Window};

pub(crate) use self::dir::StoreDir;
use self::files::Files;
pub use self::note::LayerNote;
pub use self::pending::PendingLayer;
use crate::error::{failed, in_layer};
use crate::{Error, LayerId, Result};

/// A larger layer is not read whole at its first use: that would hold up a start for too long.
const LARGEST_VERIFIED_AHEAD: u64 = 256 << 20;

/// Layers, lowest first.
pub type Stack = Vec<Layer>;

/// What a layer was when it was sealed. Manifests record it, since LSMT has no checksums of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Summary {
    pub virtual_size: u64,
    pub data_bytes: u64,
    pub index_crc: u32,
}

impl Summary {
    pub fn of(index: &LayerIndex) -> Self {
        let mut index_crc = 0;
        let mut bytes = Vec::new();
        for extents in index.extents().chunks(1024) {
            bytes.clear();
            for extent in extents {
                let words = [extent.offset, extent.len, extent.data.unwrap_or(0)];
                bytes.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
            }
            index_crc = crc32c::crc32c_append(index_crc, &bytes);
        }
        Self { virtual_size: index.virtual_size(), data_bytes: index.data_bytes(), index_crc }
    }
}

/// Differs once a file has been changed or replaced.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Stamp([u64; 3], [i64; 2]);

impl From<Metadata> for Stamp {
    fn from(file: Metadata) -> Self {
        Self([file.dev(), file.ino(), file.len()], [file.mtime(), file.mtime_nsec()])
    }
}

/// A sealed layer. Its file goes when no handle and no record names it.
#[derive(Clone)]
pub struct Layer(Arc<Inner>);

struct Inner {
    root: Arc<StoreDir>,
    id: LayerId,
    files: Arc<Files>,
    /// Empty until a layer from a registry, or one that no manifest names, has first been read.
    summary: OnceLock<Summary>,
    /// When all of its data was last known to be right.
    verified_at: Mutex<Option<Instant>>,
    /// How many records name it. Those outlast this process, and so must the file.
    pins: AtomicUsize,
    sync_requested: AtomicBool,
    /// Without a stamp if it came from the remote copy.
    checked: Mutex<Option<(Option<Stamp>, Arc<LayerIndex>)>>,
    elsewhere: remote::Elsewhere,
    derived: Derived,
}

/// What has been worked out for a layer, or the stack that it tops. Each lock is held during the work,
/// so that siblings who ask at once do it once.
#[derive(Default)]
pub(crate) struct Derived {
    pub memory: Mutex<Option<Box<dyn Any + Send>>>,
    pub device: Mutex<Weak<aenv_ublk::Device>>,
    pub compacted: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Layer {
    /// A layer whose file will be checked at its first use.
    pub(crate) fn found(root: &Arc<StoreDir>, id: LayerId, lost: bool) -> Self {
        let layer = Self::known_or_new(root, id, None);
        layer.0.files.is_lost.fetch_or(lost, Ordering::Relaxed);
        layer
    }

    /// The one handle that this ID has.
    pub(crate) fn known_or_new(root: &Arc<StoreDir>, id: LayerId, summary: Option<Summary>) -> Self {
        loop {
            let mut known = lock(&root.known);
            match known.get(&id).map(WeakLayer::upgrade) {
                Some(Some(layer)) => return layer,
                // Its last handle is removing its files.
                Some(None) => drop(known),
                None => {
                    let layer = Self(Arc::new(Inner {
                        files: Files::new(root, id),
                        root: root.clone(),
                        id,
                        summary: summary.map(OnceLock::from).unwrap_or_default(),
                        verified_at: Mutex::new(None),
                        pins: AtomicUsize::new(0),
                        sync_requested: AtomicBool::new(false),
                        checked: Mutex::new(None),
                        elsewhere: Default::default(),
                        derived: Derived::default(),
                    }));
                    known.insert(id, layer.downgrade());
                    return layer;
                }
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }

    /// A layer whose index has just been read.
    pub(crate) fn checked(root: Arc<StoreDir>, id: LayerId, stamp: Stamp, index: LayerIndex) -> Self {
        let layer = Self::known_or_new(&root, id, Some(Summary::of(&index)));
        *lock(&layer.0.checked) = Some((Some(stamp), Arc::new(index)));
        *lock(&layer.0.verified_at) = Some(Instant::now());
        layer.0.files.request_checksums(&root);
        layer
    }

    /// The layer's name.
    pub fn id(&self) -> LayerId {
        self.0.id
    }

    /// Where its file is.
    pub fn path(&self) -> &Path {
        &self.0.files.layer
    }

    /// How many bytes of data it holds.
    pub fn data_bytes(&self) -> u64 {
        self.summary().data_bytes
    }

    /// The size of the disk or memory that it is part of.
    pub fn virtual_size(&self) -> u64 {
        self.summary().virtual_size
    }

    /// Checks the layer, and opens it read-only. A remote one may come as a device, between margins, which
    /// lasts while this handle does: see [`LayerIndex::read_file_or_device`].
    pub fn open(&self) -> Result<File> {
        self.open_either().map(|(file, _)| file)
    }

    /// The same with the checksums that reads of the file must pass. A device checks its reads itself.
    pub fn open_with_checksums(&self) -> Result<(File, Option<File>)> {
        let (file, is_device) = self.open_either()?;
        Ok((file, if is_device { None } else { self.open_checksums()? }))
    }

    /// The file or the device, and whether it is the device.
    pub(crate) fn open_either(&self) -> Result<(File, bool)> {
        self.index()?;
        match File::open(self.path()) {
            Err(_) if self.is_remote() => match self.open_device()? {
                Some(device) => Ok((device, true)),
                None => Ok((self.open_whole()?, false)),
            },
            file => Ok((file.map_err(failed("open layer", self.path()))?, false)),
        }
    }

    /// Checks the layer, and opens its local file, which is fetched if need be.
    pub(crate) fn open_whole(&self) -> Result<File> {
        self.index()?;
        loop {
            match File::open(self.path()) {
                Err(_) if self.is_remote() => self.download()?,
                file => return file.map_err(failed("open layer", self.path())),
            }
        }
    }

    /// Whether its local file has been checked, so that opening it is quick unless the file has changed. It never waits.
    pub fn is_at_hand(&self) -> bool {
        self.0.checked.try_lock().is_ok_and(|checked| matches!(*checked, Some((Some(_), _))))
            && !self.is_remote()
    }

    /// Checks the layer, and gives its index.
    pub fn index(&self) -> Result<Arc<LayerIndex>> {
        self.note_use();
        self.local_index().or_else(|error| {
            if self.remote().is_none() {
                return Err(error);
            }
            if matches!(error, Error::Lost(_) | Error::Layer { .. }) {
                tracing::warn!("{error}; its stored copy is used instead");
                self.evict();
            }
            self.remote_index()
        })
    }

    fn local_index(&self) -> Result<Arc<LayerIndex>> {
        let path = self.path();
        if self.0.files.is_lost.load(Ordering::Relaxed) {
            return Err(Error::Lost(path.to_owned()));
        }
        let metadata = fs::metadata(path).map_err(failed("find layer", path))?;
        let (is_small, stamp) = (metadata.len() <= LARGEST_VERIFIED_AHEAD, Some(Stamp::from(metadata)));
        let mut checked = lock(&self.0.checked);
        if let Some((_, index)) = checked.as_ref().filter(|(then, _)| *then == stamp) {
            return Ok(index.clone());
        }
        let file = File::open(path).map_err(failed("open layer", path))?;
        let index = self.as_sealed(LayerIndex::read(&file).map_err(in_layer(path))?)?;
        let has_changed = matches!(*checked, Some((Some(_), _)));
        if !has_changed {
            self.0.files.request_checksums(&self.0.root);
        }
        if has_changed || is_small {
            self.verify()?;
        }
        *checked = Some((stamp, index.clone()));
        Ok(index)
    }

    fn as_sealed(&self, index: LayerIndex) -> Result<Arc<LayerIndex>> {
        let found = Summary::of(&index);
        if *self.0.summary.get_or_init(|| found) != found {
            let problem = "its index is not the one that was sealed".into();
            return Err(in_layer(self.path())(aenv_overlaybd::Error::Corrupt(problem)));
        }
        Ok(Arc::new(index))
    }

    /// Checks the layer, and opens it for reading its data. Keep this handle for as long.
    pub fn reader(&self) -> Result<aenv_overlaybd::Layer> {
        let lsmt: Arc<dyn Source> = match self.open_either()? {
            (device, true) => {
                Arc::new(Window::within_margins(Box::new(device)).map_err(in_layer(self.path()))?)
            }
            (file, false) => self.checking(file)?,
        };
        Ok(aenv_overlaybd::Layer::from_parts(lsmt, self.index()?))
    }

    /// What [`crate::Store::reclaim`] needs to find the layer again, in a later process.
    pub fn note(&self) -> LayerNote {
        LayerNote::of(self)
    }

    /// Takes on a summary, if it has none yet.
    pub(crate) fn assume(&self, summary: Summary) {
        self.0.summary.get_or_init(|| summary);
    }

    pub(crate) fn summary(&self) -> Summary {
        self.0.summary.get().copied().unwrap_or_default()
    }

    pub(crate) fn derived(&self) -> &Derived {
        &self.0.derived
    }

    /// A handle that does not keep it.
    pub fn downgrade(&self) -> WeakLayer {
        WeakLayer(Arc::downgrade(&self.0))
    }

    /// Whether it has neither a file that reached the disk nor a stored copy.
    pub(crate) fn is_lost(&self) -> bool {
        self.remote().is_none() && (self.0.files.is_lost.load(Ordering::Relaxed) || !self.path().exists())
    }

    /// How many [`crate::Pins`] name it.
    pub(crate) fn pins(&self) -> &AtomicUsize {
        &self.0.pins
    }

    /// Has the file synced in the background, once.
    pub(crate) fn request_sync(&self) {
        if !self.0.sync_requested.swap(true, Ordering::Relaxed) {
            let files = self.0.files.clone();
            self.0
                .root
                .background
                .run(move || files.sync().unwrap_or_else(|error| tracing::error!("{error}")));
        }
    }

    /// Waits until its file is on the disk, unless it is whole elsewhere.
    pub(crate) fn sync(&self) -> Result<()> {
        self.0.files.sync().or_else(|error| if self.remote().is_some() { Ok(()) } else { Err(error) })
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Layer({})", self.0.id)
    }
}

impl PartialEq for Layer {
    fn eq(&self, other: &Self) -> bool {
        self.0.id == other.0.id
    }
}

impl Eq for Layer {}

impl Drop for Inner {
    fn drop(&mut self) {
        if *self.pins.get_mut() == 0 {
            for path in [&self.files.checksums, &self.files.layer, &self.files.marker] {
                self.root.discard(path);
            }
            self.remove_stub();
        }
        lock(&self.root.known).remove(&self.id);
    }
}

/// A handle that does not keep the layer.
#[derive(Clone)]
pub struct WeakLayer(Weak<Inner>);

impl WeakLayer {
    /// The layer, if anything else has kept it.
    pub fn upgrade(&self) -> Option<Layer> {
        self.0.upgrade().map(Layer)
    }
}

/// The size of the disk or memory that a stack makes up.
pub fn stack_size(stack: &[Layer]) -> u64 {
    stack.last().map_or(0, Layer::virtual_size)
}

pub(crate) fn ids(layers: &[Layer]) -> Vec<LayerId> {
    layers.iter().map(Layer::id).collect()
}
