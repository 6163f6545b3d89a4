//! Checking a layer's data against its checksums, and repairing it from its stored copy.
//!
//! It is repaired in place, so that those who have the file open or mapped get the right bytes too.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_common::lock;
use aenv_overlaybd::{Checked, Checksums, PAGE, Source};

use super::Layer;
use crate::Result;
use crate::error::{failed, in_layer};

/// How long a check of a whole layer holds: in any case, and where the kernel does not say what it has cached.
const FRESH: Duration = Duration::from_secs(1);
const FRESH_IF_UNKNOWN: Duration = Duration::from_secs(60);

/// A layer's file, which is repaired when a read finds it damaged.
struct Repairing {
    file: Checked<File>,
    layer: Layer,
}

impl Source for Repairing {
    fn size(&self) -> Result<u64, aenv_overlaybd::Error> {
        self.file.size()
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), aenv_overlaybd::Error> {
        match self.file.read_into(buf, offset) {
            Err(aenv_overlaybd::Error::Damaged(_)) => self.layer.verify().map_err(std::io::Error::other)?,
            outcome => return outcome,
        }
        self.file.read_into(buf, offset)
    }
}

impl Layer {
    pub(crate) fn open_checksums(&self) -> Result<Option<File>> {
        let path = &self.0.files.checksums;
        match File::open(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            file => file.map(Some).map_err(failed("open", path)),
        }
    }

    /// The layer's `file`, such that each read is checked.
    pub(super) fn checking(&self, file: File) -> Result<Arc<dyn Source>> {
        let Some(checksums) = self.open_checksums()? else { return Ok(Arc::new(file)) };
        let file = Checked::new(file, Checksums(checksums)).map_err(in_layer(self.path()))?;
        Ok(Arc::new(Repairing { file, layer: self.clone() }))
    }

    /// Reads all of the local file, and repairs what is damaged. It fails if that cannot be done.
    pub(crate) fn verify(&self) -> Result<()> {
        let mut verified_at = lock(&self.0.verified_at);
        if self.0.files.ensure_checksums()?
            && let Some(checksums) = self.open_checksums()?
        {
            let file = File::open(self.path()).map_err(failed("open layer", self.path()))?;
            let file = Checked::new(file, Checksums(checksums)).map_err(in_layer(self.path()))?;
            let pages = file.damaged_pages().map_err(in_layer(self.path()))?;
            if let Some(&first) = pages.first() {
                let damage = in_layer(self.path())(aenv_overlaybd::Error::Damaged(first));
                match self.repair(&pages, file.checksums()) {
                    Ok(true) => tracing::warn!("{damage}; it has been repaired from its stored copy"),
                    Ok(false) => return Err(damage),
                    Err(error) => {
                        tracing::warn!("{damage}, and cannot be repaired now: {error}");
                        return Err(damage);
                    }
                }
            }
        }
        *verified_at = Some(Instant::now());
        Ok(())
    }

    /// False if there is no stored copy.
    fn repair(&self, pages: &[u64], checksums: &Checksums) -> Result<bool> {
        let Some(remote) = self.remote() else { return Ok(false) };
        let stored = self.fetch(&remote)?.open_reader()?;
        let repair = || {
            let (file, size) = (File::options().write(true).open(self.path())?, stored.size()?);
            for &at in pages {
                let mut page = vec![0; PAGE.min(size.saturating_sub(at)) as usize];
                stored.read_into(&mut page, at)?;
                checksums.check(&page, at)?;
                file.write_all_at(&page, at)?;
            }
            Ok::<_, aenv_overlaybd::Error>(file.sync_data()?)
        };
        repair().map(|()| true).map_err(in_layer(self.path()))
    }

    /// Opens the local file for a mapping, whose reads nobody can check. So it is checked now, unless all of
    /// it has stayed in the page cache.
    pub fn open_for_mapping(&self) -> Result<File> {
        let file = self.open_whole()?;
        let mut verified_at = lock(&self.0.verified_at);
        let age = verified_at.map_or(Duration::MAX, |then| then.elapsed());
        if age < FRESH {
            return Ok(file);
        }
        let size = file.size().map_err(in_layer(self.path()))?;
        match aenv_ublk::process::cached_pages(&file, 0, size) {
            Some(pages) if pages * PAGE >= size && verified_at.is_some() => {
                *verified_at = Some(Instant::now())
            }
            None if age < FRESH_IF_UNKNOWN => {}
            // Nothing on tmpfs comes from a disk.
            _ if verified_at.is_some() && rustix::fs::fcntl_get_seals(&file).is_ok() => {}
            _ => {
                drop(verified_at);
                self.verify()?;
            }
        }
        Ok(file)
    }
}
