//! Archives that clients send: files to copy, a Dockerfile's context, or an image.
//!
//! The client names each by a hash of its own making. It is kept uncompressed, until it has gone unused
//! for a day.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use aenv_common::{create_private_dir, lock};
use aenv_image::Archive;
use tempfile::NamedTempFile;

use crate::{Result, invalid};

const LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// A sweep looks at every upload, so each upload cannot have one.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// The archives that clients have sent. Its methods block.
#[derive(Clone)]
pub struct Uploads {
    directory: PathBuf,
    max_bytes: u64,
    swept_at: Arc<Mutex<Instant>>,
}

impl Uploads {
    pub(crate) fn open(directory: PathBuf, max_bytes: u64) -> Result<Self> {
        create_private_dir(&directory)?;
        let uploads = Self { directory, max_bytes, swept_at: Arc::new(Instant::now().into()) };
        uploads.sweep().map(|()| uploads)
    }

    fn sweep(&self) -> Result<()> {
        *lock(&self.swept_at) = Instant::now();
        for entry in fs::read_dir(&self.directory)?.flatten() {
            let age =
                entry.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
            if age.is_some_and(|age| age > LIFETIME) {
                // Another sweep may have been faster.
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    fn path(&self, hash: &str) -> Result<PathBuf> {
        if !(1..=128).contains(&hash.len()) || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(invalid(format!(
                "{hash:?} is not a hash of files: use up to 128 letters and digits"
            )));
        }
        Ok(self.directory.join(format!("{hash}.tar")))
    }

    fn file(&self, hash: &str) -> Result<Option<File>> {
        Ok(File::open(self.path(hash)?).ok().filter(|file| file.set_modified(SystemTime::now()).is_ok()))
    }

    /// Whether it is there. If so, it stays for another day.
    pub fn has(&self, hash: &str) -> Result<bool> {
        Ok(self.file(hash)?.is_some())
    }

    /// Keeps a tar archive, which may be compressed.
    pub(crate) fn save(&self, hash: &str, archive: impl Read) -> Result<()> {
        let path = self.path(hash)?;
        if lock(&self.swept_at).elapsed() > SWEEP_INTERVAL {
            self.sweep()?;
        }
        let draft = self.spool(archive)?;
        Archive::open(draft.reopen()?)?;
        draft.as_file().sync_data()?;
        Ok(draft.persist(path).map(drop).map_err(|error| error.error)?)
    }

    pub(crate) fn archive(&self, hash: &str) -> Result<Archive> {
        let file =
            self.file(hash)?.ok_or_else(|| invalid(format!("the files {hash} have not been uploaded")))?;
        Ok(Archive::open(file)?)
    }

    /// An archive that goes when it is dropped.
    pub(crate) fn scratch(&self, archive: impl Read) -> Result<Archive> {
        Ok(Archive::open(self.spool(archive)?.into_file())?)
    }

    pub(crate) fn directory(&self) -> &Path {
        &self.directory
    }

    fn spool(&self, archive: impl Read) -> Result<NamedTempFile> {
        let mut draft = NamedTempFile::new_in(&self.directory)?;
        let mut plain = aenv_image::decompressed(archive)?.take(self.max_bytes);
        let mut out = io::BufWriter::with_capacity(256 << 10, draft.as_file_mut());
        if io::copy(&mut plain, &mut out)? == self.max_bytes {
            return Err(invalid(format!("the archive holds more than {} MiB", self.max_bytes >> 20)));
        }
        out.into_inner().map_err(io::IntoInnerError::into_error)?;
        Ok(draft)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decompression_bomb_is_refused_and_leaves_nothing() {
        aenv_test_support::cap::capped(32, || {
            // A zstd frame whose blocks each repeat a zero 128 Ki times: 128 GiB in all.
            let bomb = [&[0x28, 0xB5, 0x2F, 0xFD, 0, 7 << 3][..], &[2, 0, 0x10, 0].repeat(1 << 20)].concat();
            let directory = tempfile::tempdir().unwrap();
            let error =
                Uploads::open(directory.path().into(), 64 << 20).unwrap().save("a", &bomb[..]).unwrap_err();
            assert_eq!(error.to_string(), "the archive holds more than 64 MiB");
            assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
        });
    }
}
