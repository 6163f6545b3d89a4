//! A layer's other copy: putting it in the repository, and reading it when the local file is gone.
//!
//! The stub is written, durably, once the layer is held and whole elsewhere. Only a layer with a stub is
//! ever evicted, and the hold lasts as long as the stub.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use aenv_cache::{Remote, Stub};
use aenv_common::failpoint::reach;
use aenv_common::{lock, since_1970, write_durably};
use aenv_overlaybd::{LayerIndex, MARGIN, Window};
use aenv_ublk::{Content, Device, Spec, Storage};

use super::{Inner, Layer};
use crate::error::{failed, in_layer};
use crate::upstream::Upstream;
use crate::{PendingLayer, Result};

/// Blocks of zeros this long stay holes in a layer that is fetched whole.
const BLOCK: u64 = 64 << 10;
/// While the repository is away, packed layers wait on the disk, but not a second copy of all that is to be uploaded.
const MOST_PACKED: usize = 16;

#[derive(Default)]
pub(super) struct Elsewhere {
    stub: Mutex<Option<Stub>>,
    /// Held while the stub is being earned, so that all who need that do it once. It has what a failed upload packed.
    storing: Mutex<Option<Packed>>,
    downloading: Mutex<()>,
    /// Kept while the layer is in use, since a VMM has only a descriptor of it.
    device: Mutex<Option<Arc<Device>>>,
    /// In seconds since 1970.
    used: AtomicU64,
}

/// A layer as the repository is to get it.
struct Packed {
    file: PendingLayer,
    remote: Remote,
    _counted: Arc<()>,
}

impl Inner {
    pub(super) fn remove_stub(&self) {
        let Some(stub) = lock(&self.elsewhere.stub).take() else { return };
        if fs::remove_file(Stub::beside(&self.files.layer)).is_ok()
            && let (Some(upstream), Some(hold)) = (&self.root.upstream, stub.hold)
        {
            upstream.holder.let_go(&hold);
        }
    }
}

impl Layer {
    /// Where else it is, if anywhere.
    pub fn remote(&self) -> Option<Remote> {
        lock(&self.0.elsewhere.stub).as_ref().map(|stub| stub.remote.clone())
    }

    /// Whether it has to be fetched.
    pub fn is_remote(&self) -> bool {
        lock(&self.0.elsewhere.stub).is_some() && !self.path().exists()
    }

    /// Takes up the stub that an earlier process wrote.
    pub(crate) fn recall(&self, stub: Stub) {
        if let (Some(upstream), Some(hold)) = (&self.0.root.upstream, &stub.hold) {
            upstream.holder.keep(hold);
        }
        *lock(&self.0.elsewhere.stub) = Some(stub);
    }

    /// Gives it a stub for `remote`, unless it has one.
    pub(crate) fn point_to(&self, remote: &Remote, upstream: &Upstream) -> Result<()> {
        let _turn = lock(&self.0.elsewhere.storing);
        if self.remote().is_some() { Ok(()) } else { self.hold_during(remote, upstream, || Ok(())) }
    }

    /// Sees that the layer is whole elsewhere, and says where.
    pub(crate) fn store(&self, upstream: &Upstream) -> Result<Remote> {
        let (mut kept, repository) = (lock(&self.0.elsewhere.storing), &upstream.config.repository);
        match self.remote() {
            Some(remote) if remote.origin.is_some() || repository.has_layer(&remote)? => return Ok(remote),
            _ => {}
        }
        let packed = kept.take().map_or_else(|| self.pack(upstream), Ok)?;
        let (file, remote) = (packed.file.open_reader()?, packed.remote.clone());
        *kept = Some(packed).filter(|_| Arc::strong_count(&upstream.packed) <= MOST_PACKED);
        self.hold_during(&remote, upstream, || {
            reach("upload.held");
            repository.upload(&remote, &file)?;
            reach("upload.sent");
            Ok(())
        })?;
        *kept = None;
        let less = |spare: u64| Some(spare.saturating_sub(self.evictable()?.1));
        let _ = upstream.spare_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, less);
        reach("upload.noted");
        Ok(remote)
    }

    fn pack(&self, upstream: &Upstream) -> Result<Packed> {
        let file = PendingLayer::create(&self.0.root)?;
        let remote = aenv_repo::pack(&*self.checking(self.open_whole()?)?, &file.open_writer(false)?)
            .map_err(in_layer(self.path()))?;
        reach("upload.packed");
        Ok(Packed { file, remote, _counted: upstream.packed.clone() })
    }

    fn hold_during(
        &self,
        remote: &Remote,
        upstream: &Upstream,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let hold = remote.origin.is_none().then(|| upstream.holder.take(remote)).transpose()?;
        let (stub, path) = (Stub::new(remote.clone(), hold), Stub::beside(self.path()));
        let written = work().and_then(|()| {
            let draft = PendingLayer::create(&self.0.root)?;
            let write = || write_durably(draft.path(), &path, &serde_json::to_vec(&stub)?);
            write().map_err(failed("write", &path))
        });
        let surplus = if written.is_ok() { lock(&self.0.elsewhere.stub).replace(stub) } else { Some(stub) };
        if let Some(hold) = surplus.and_then(|stub| stub.hold) {
            upstream.holder.let_go(&hold);
        }
        written
    }

    pub(super) fn note_use(&self) {
        let now = since_1970().as_secs();
        self.0.elsewhere.used.store(now, Ordering::Relaxed);
    }

    /// When it was last used, and the room that evicting it would free, if it can be evicted.
    pub(crate) fn evictable(&self) -> Option<(u64, u64)> {
        let file = self.remote().and_then(|_| fs::metadata(self.path()).ok())?;
        let used = self.0.elsewhere.used.load(Ordering::Relaxed);
        Some((used.max(file.mtime().unsigned_abs()), file.blocks() * 512))
    }

    /// Removes the local file of a layer that has a stub. Whoever has it open reads on.
    pub(crate) fn evict(&self) {
        let files = &self.0.files;
        [&files.layer, &files.checksums, &files.marker]
            .into_iter()
            .for_each(|path| self.0.root.discard(path));
        files.is_lost.store(false, Ordering::Relaxed);
    }

    /// Lets go of its device if only manifests, and this handle, name the layer.
    pub(crate) fn rest_if_unused(&self) {
        let Ok(mut device) = self.0.elsewhere.device.try_lock() else { return };
        if Arc::strong_count(&self.0) <= self.0.pins.load(Ordering::Relaxed) + 1 {
            *device = None;
        }
    }

    /// The layer's device, open; `None` on a host without ublk.
    pub(super) fn open_device(&self) -> Result<Option<File>> {
        let Some(storage) = self.0.root.storage.get() else { return Ok(None) };
        let device = self.device(storage)?;
        File::open(device.path()).map(Some).map_err(failed("open", device.path()))
    }

    fn device(&self, storage: &Storage) -> Result<Arc<Device>> {
        let (mut kept, mut shared) = (lock(&self.0.elsewhere.device), lock(&self.derived().device));
        let device = match shared.upgrade() {
            Some(device) => device,
            None => Arc::new(
                storage.attach(Spec { content: Content::Layer(self.path().into()), margin: MARGIN })?,
            ),
        };
        *shared = Arc::downgrade(&device);
        Ok(kept.insert(device).clone())
    }

    pub(super) fn remote_index(&self) -> Result<Arc<LayerIndex>> {
        if let Some((_, index)) = &*lock(&self.0.checked) {
            return Ok(index.clone());
        }
        let Some(device) = self.open_device()? else {
            return self.download().and_then(|()| self.local_index());
        };
        let index = Window::within_margins(&device).and_then(|lsmt| LayerIndex::read(&lsmt));
        let index = self.as_sealed(index.map_err(in_layer(self.path()))?)?;
        *lock(&self.0.checked) = Some((None, index.clone()));
        Ok(index)
    }

    /// Has the storage process begin to fetch these ranges of the LSMT.
    pub(crate) fn prefetch(&self, ranges: Vec<Range<u64>>) {
        if let Some(storage) = self.0.root.storage.get().filter(|_| self.is_remote())
            && let Err(error) = storage.prefetch(self.path(), ranges)
        {
            tracing::warn!("cannot fetch ahead: {error}");
        }
    }

    /// Brings the local file back.
    pub(super) fn download(&self) -> Result<()> {
        let _turn = lock(&self.0.elsewhere.downloading);
        let Some(remote) = self.remote().filter(|_| !self.path().exists()) else { return Ok(()) };
        fs::rename(self.fetch(&remote)?.path(), self.path()).map_err(in_layer(self.path()))?;
        self.0.files.request_checksums(&self.0.root);
        Ok(())
    }

    /// The bare LSMT of the copy at `remote`.
    pub(super) fn fetch(&self, remote: &Remote) -> Result<PendingLayer> {
        let (root, config) = (&self.0.root, &self.0.root.upstream()?.config);
        let (packed, bare) = (PendingLayer::create(root)?, PendingLayer::create(root)?);
        let (file, out) = (packed.open_writer(false)?, bare.open_writer(false)?);
        let fetch = || {
            aenv_cache::download(&*(config.origins)(remote)?, remote.bytes, config.cache.deadline, &file)?;
            unpack(&aenv_cache::with_checksums(aenv_overlaybd::Layer::open(file)?)?, &out)
        };
        fetch().map(|()| bare).map_err(in_layer(self.path()))
    }
}

fn unpack(layer: &aenv_overlaybd::Layer, out: &File) -> Result<(), aenv_overlaybd::Error> {
    let (size, mut buffer, zeros) = (layer.lsmt().size()?, vec![0; BLOCK as usize], vec![0; BLOCK as usize]);
    for at in (0..size).step_by(BLOCK as usize) {
        let block = &mut buffer[..BLOCK.min(size - at) as usize];
        layer.lsmt().read_into(block, at)?;
        if *block != zeros {
            out.write_all_at(block, at)?;
        }
    }
    out.set_len(size).and_then(|()| out.sync_all()).map_err(io::Error::into)
}
