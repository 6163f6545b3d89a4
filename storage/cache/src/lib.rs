//! Remote layers, read on demand through a cache of a fixed size.
//!
//! The cache holds chunks of layers as they are at their [`Origin`], compressed, and nothing that exists
//! only here. A chunk is verified as it arrives, and each block's CRC whenever it is read, so a damaged
//! chunk is fetched again. A read waits for its own chunks alone, and fails at a deadline.

mod blob;
mod fetch;
mod files;
mod remote;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_common::lock;
use aenv_overlaybd::{Error, Layer, Source, Window};
use serde::{Deserialize, Serialize};

use self::blob::Blob;
pub use self::fetch::download;
use self::files::Files;
pub use self::remote::{Origin, Origins, Remote, Stub};

/// The unit that is fetched, verified and cached.
pub const CHUNK: u64 = 256 << 10;

/// Where a cache is, and its bounds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CacheConfig {
    /// Its own directory; created if missing.
    pub dir: PathBuf,
    /// The most room that its chunks take.
    pub bytes: u64,
    /// How long a read waits for an origin.
    pub deadline: Duration,
}

/// The cache. One process uses it at a time.
pub struct Cache {
    files: Arc<Files>,
    deadline: Duration,
    origins: Origins,
    /// All readers of a layer share its requests.
    open: Mutex<HashMap<Remote, Weak<Blob>>>,
}

impl Cache {
    /// Takes up the chunks that an earlier process left.
    pub fn open(config: CacheConfig, origins: Origins) -> io::Result<Self> {
        let files = Arc::new(Files::open(config.dir, config.bytes)?);
        Ok(Self { files, deadline: config.deadline, origins, open: Mutex::default() })
    }

    /// The room that its chunks take.
    pub fn bytes(&self) -> u64 {
        self.files.bytes()
    }

    /// Opens a layer, which as a rule takes one round trip.
    pub fn layer(&self, remote: &Remote) -> Result<Layer, Error> {
        let blob = self.blob(remote)?;
        // The headers are at one end; the table of blocks and the index are at the other.
        let tail = remote.bytes.saturating_sub(CHUNK + remote.bytes / 1024);
        let ends = [0..1, tail..remote.bytes];
        let open = || {
            blob.prefetch(&ends);
            Layer::open(Window { whole: blob.clone(), start: 0, size: remote.bytes })
        };
        with_checksums(match open() {
            Err(error) if !matches!(error, Error::Io(_)) => {
                blob.distrust(0..remote.bytes);
                open()
            }
            opened => opened,
        }?)
    }

    /// A range of a layer as it is at its origin, fetched if need be.
    pub fn read_raw(&self, remote: &Remote, range: std::ops::Range<u64>) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
        self.blob(remote)?.read_into(&mut bytes, range.start).map(|()| bytes)
    }

    fn blob(&self, remote: &Remote) -> io::Result<Arc<Blob>> {
        let origin = (self.origins)(remote)?;
        let mut open = lock(&self.open);
        if let Some(blob) = open.get(remote).and_then(Weak::upgrade) {
            return Ok(blob);
        }
        let blob = Blob::new(remote, origin, self.files.clone(), self.deadline)?;
        open.retain(|_, blob| blob.strong_count() > 0);
        open.insert(remote.clone(), Arc::downgrade(&blob));
        Ok(blob)
    }
}

/// Refuses a layer of which a part cannot be checked alone.
pub fn with_checksums(layer: Layer) -> Result<Layer, Error> {
    match layer.wrapping().zfile {
        Some(options) if options.checksums => Ok(layer),
        _ => Err(Error::Unsupported("without a CRC for each block, it cannot be read on demand".into())),
    }
}
