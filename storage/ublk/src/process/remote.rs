//! Opening a layer by its path: from its file, or else through the cache from where its stub points.
//!
//! The same goes for a page of the file that fails its checksum.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use aenv_cache::{Cache, CacheConfig, Origins, Stub};
use aenv_common::{create_private_dir, lock};
use aenv_overlaybd::{Checked, Checksums, Error, Layer, Source};
use serde::{Deserialize, Serialize};

use super::layer_file::LayerFile;

const FILE: &str = "fetching.json";
const VERSION: u32 = 1;

/// Makes the origins for a repository's location, given this process's directory.
pub type Connect = fn(&str, &Path) -> io::Result<Origins>;

static SETUP: OnceLock<(PathBuf, Connect)> = OnceLock::new();
/// Opened at the first remote layer, so that a large one does not delay the recovery of other devices.
static CACHE: Mutex<Option<Arc<Cache>>> = Mutex::new(None);

#[derive(Serialize, Deserialize)]
struct Settings {
    version: u32,
    repository: String,
    cache: CacheConfig,
}

/// Tells the storage processes of `dir` where remote layers come from.
pub fn configure_fetching(dir: &Path, repository: &str, cache: CacheConfig) -> io::Result<()> {
    let json = serde_json::to_vec(&Settings { version: VERSION, repository: repository.into(), cache })?;
    // A node must start on a full disk too.
    if std::fs::read(dir.join(FILE)).is_ok_and(|old| old == json) {
        return Ok(());
    }
    create_private_dir(dir)?;
    std::fs::write(dir.join(FILE), json)
}

/// Lets this process serve remote layers, by the settings in `dir`.
pub fn enable_fetching(dir: &Path, connect: Connect) {
    SETUP.get_or_init(|| (dir.into(), connect));
}

/// This process's cache.
pub fn cache() -> io::Result<Arc<Cache>> {
    let mut slot = lock(&CACHE);
    if let Some(cache) = &*slot {
        return Ok(cache.clone());
    }
    let (dir, connect) = SETUP.get().ok_or_else(|| io::Error::other("this process fetches nothing"))?;
    let Settings { repository, cache, .. } = serde_json::from_slice(&std::fs::read(dir.join(FILE))?)?;
    Ok(slot.insert(Arc::new(Cache::open(cache, connect(&repository, dir)?)?)).clone())
}

/// The layer, and whether it is remote.
pub fn open_layer(path: &Path) -> io::Result<(Layer, bool)> {
    let open = || match LayerFile::open(path) {
        Err(Error::Io(error)) if error.kind() == ErrorKind::NotFound => {
            let stub = Stub::read(path)?;
            Ok((cache()?.layer(&stub.remote)?, true))
        }
        file if let Ok(checksums) = File::open(Checksums::beside(path)) => {
            let file = Checked::new(file?, Checksums(checksums))?;
            Ok((Layer::open(Local { file, path: path.to_owned(), stored: OnceLock::new() })?, false))
        }
        file => Ok::<_, Error>((Layer::open(file?)?, false)),
    };
    open().map_err(|error| naming(path, &error))
}

fn naming(layer: &Path, error: &Error) -> io::Error {
    io::Error::other(format!("layer {}: {error}", layer.display()))
}

/// A layer's file, with its stored copy standing in for what is damaged.
struct Local {
    file: Checked<LayerFile>,
    path: PathBuf,
    stored: OnceLock<Layer>,
}

impl Source for Local {
    fn size(&self) -> Result<u64, Error> {
        self.file.size()
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        let damage = match self.file.read_into(buf, offset) {
            Err(damage @ Error::Damaged(_)) => naming(&self.path, &damage),
            other => return other,
        };
        let stored = match self.stored.get() {
            Some(stored) => stored,
            None => {
                let Ok(stub) = Stub::read(&self.path) else { return Err(damage.into()) };
                eprintln!("aenv-storage: {damage}; reading its stored copy");
                cache()?.layer(&stub.remote).map(|stored| self.stored.get_or_init(|| stored))?
            }
        };
        stored.lsmt().read_into(buf, offset)
    }
}
