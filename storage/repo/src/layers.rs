//! Stored layers.
//!
//! The object is a ZFile and then its *hash list*: `AENVHASH`, the version and the chunk size (both `u32`,
//! little-endian), and the SHA-256 of each chunk of the ZFile. The layer's digest is the SHA-256 of the
//! list, so it vouches for any chunk alone.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use aenv_cache::{CHUNK, Origin, Remote};
use aenv_common::{check_version, lock, sha256};
use aenv_overlaybd::Source;
use aenv_overlaybd::zfile::{self, Algorithm, Options};
use sha2::{Digest, Sha256};

use crate::{Listed, Repository, Result, VERSION, found};

pub(crate) const LAYERS: &str = "layers/";
const MAGIC: &[u8; 8] = b"AENVHASH";
const HEADER_BYTES: u64 = 16;
const HASH_BYTES: u64 = 32;
const COMPRESSION: Options = Options { algorithm: Algorithm::Zstd, block_size: 64 << 10, checksums: true };

/// Writes the object for a bare LSMT to `out`, which must be readable too.
pub fn pack(lsmt: &dyn Source, out: &File) -> Result<Remote, aenv_overlaybd::Error> {
    zfile::compress(lsmt, out, COMPRESSION)?;
    let bytes = out.size()?;
    let mut list = [MAGIC, [VERSION, CHUNK as u32].map(u32::to_le_bytes).as_flattened()].concat();
    let mut buffer = vec![0; CHUNK as usize];
    for at in (0..bytes).step_by(CHUNK as usize) {
        let chunk = &mut buffer[..CHUNK.min(bytes - at) as usize];
        out.read_into(chunk, at)?;
        list.extend(Sha256::digest(chunk));
    }
    out.write_all_at(&list, bytes)?;
    Ok(Remote { origin: None, digest: format!("sha256:{}", sha256(&list)), bytes })
}

/// The size of the object whose ZFile has `bytes`.
fn object_bytes(bytes: u64) -> u64 {
    bytes.saturating_add(HEADER_BYTES + bytes.div_ceil(CHUNK) * HASH_BYTES)
}

/// The layer that an object is, if its name and size allow that.
pub(crate) fn layer_of(object: &Listed) -> Option<Remote> {
    let rest = object.bytes.checked_sub(HEADER_BYTES)?;
    let bytes =
        rest.checked_sub(rest.div_ceil(CHUNK + HASH_BYTES) * HASH_BYTES).filter(|&bytes| bytes > 0)?;
    let layer =
        Remote { origin: None, digest: format!("sha256:{}", object.key.strip_prefix(LAYERS)?), bytes };
    (layer.hex().is_ok() && object_bytes(bytes) == object.bytes).then_some(layer)
}

impl Repository {
    pub(crate) fn layer_key(&self, layer: &Remote) -> Result<String> {
        Ok(format!("{LAYERS}{}", layer.hex().map_err(self.failed("name", LAYERS))?))
    }

    /// Whether it has a layer, and of the right size.
    pub fn has_layer(&self, layer: &Remote) -> Result<bool> {
        let key = self.layer_key(layer)?;
        let size = found(self.backend.size(&key)).map_err(self.failed("examine", &key))?;
        Ok(size == Some(object_bytes(layer.bytes)))
    }

    /// Stores what [`pack`] wrote, unless it is there. The caller holds the layer.
    pub fn upload(&self, layer: &Remote, packed: &File) -> Result<()> {
        let key = self.layer_key(layer)?;
        self.ensure_spared([layer])?;
        if !self.has_layer(layer)? {
            self.backend.put_file(&key, packed).map_err(self.failed("write", &key))?;
        }
        Ok(())
    }

    /// The bytes of a stored layer.
    pub fn origin(&self, layer: &Remote) -> io::Result<Arc<dyn Origin>> {
        let key = self.layer_key(layer).map_err(io::Error::other)?;
        let (hashes, loading) = Default::default();
        Ok(Arc::new(Stored { repository: self.clone(), key, bytes: layer.bytes, hashes, loading }))
    }
}

struct Stored {
    repository: Repository,
    key: String,
    bytes: u64,
    hashes: OnceLock<Vec<u8>>,
    loading: Mutex<()>,
}

impl Stored {
    fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let Self { repository, key, .. } = self;
        let read = repository.backend.get_range(key, range);
        read.map_err(|error| io::Error::new(error.kind(), repository.failed("read", key)(error)))
    }

    fn damaged(&self, problem: String) -> io::Error {
        io::Error::new(ErrorKind::InvalidData, crate::Error::unreadable(&self.key)(problem))
    }

    fn hashes(&self) -> io::Result<&[u8]> {
        let _turn = lock(&self.loading);
        if let Some(hashes) = self.hashes.get() {
            return Ok(hashes);
        }
        let list = self.read(self.bytes..object_bytes(self.bytes))?;
        if let Some(version) = list.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk()) {
            check_version(u32::from_le_bytes(*version), VERSION).map_err(|problem| self.damaged(problem))?;
        }
        if !self.key.ends_with(&sha256(&list)) {
            return Err(self.damaged("is damaged: its hash list does not match its name".into()));
        }
        Ok(self.hashes.get_or_init(|| list[HEADER_BYTES as usize..].to_vec()))
    }
}

impl Origin for Stored {
    fn fetch(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        if self.hashes.get().is_some() {
            return self.read(range);
        }
        // The hashes come in the same round trip as the first chunks.
        thread::scope(|scope| {
            let hashes = thread::Builder::new().spawn_scoped(scope, || self.hashes())?;
            let bytes = self.read(range)?;
            hashes.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(|_| bytes)
        })
    }

    fn verify(&self, chunk: u64, bytes: &[u8]) -> io::Result<()> {
        if self.hashes()?.chunks(HASH_BYTES as usize).nth(chunk as usize) != Some(&Sha256::digest(bytes)[..])
        {
            return Err(self.damaged(format!("is damaged: chunk {chunk} does not match its hash")));
        }
        Ok(())
    }
}
