//! The store's directory, held by one process at a time.
//!
//! ```text
//! layers/ID.lsmt           a sealed layer
//! layers/ID.remote         where else it is; with this, the file above may be missing
//! layers/ID.sums           its checksums
//! pending/ID.BOOT          a layer being written; after sealing, a second name until it is synced
//! snapshots/KEY.snapshot   a manifest
//! uppers/KEY.N.ID          a second name of an upper that a volume's flushes went to
//! devices/                 the storage process's records
//! ```
//!
//! `BOOT` is the kernel's boot ID. So a name left in `pending` by an earlier boot marks a layer whose
//! data may never have left the page cache.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use aenv_common::{create_private_dir, lock, sync_path};
use aenv_ublk::Storage;

use crate::background::Background;
use crate::error::failed;
use crate::layer::WeakLayer;
use crate::link::Link;
use crate::{Error, Layer, LayerId, RemoteConfig, Result, StoreConfig};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const MAX_NAME_BYTES: usize = 240;

pub struct Home {
    pub layers: PathBuf,
    pub pending: PathBuf,
    pub snapshots: PathBuf,
    pub uppers: PathBuf,
    pub boot: String,
    /// Syncs and frees files.
    pub background: Background,
    pub checksummer: Background,
    /// Until the sweep: the files of this boot that an earlier process was writing, and that have no handle.
    pub unclaimed: Mutex<Option<HashSet<LayerId>>>,
    pub link: Option<Link>,
    /// The storage process, where ublk is used.
    pub storage: OnceLock<Storage>,
    /// Every layer that has a handle.
    pub known: Mutex<HashMap<LayerId, WeakLayer>>,
    _lock: File,
}

impl Home {
    pub fn open(config: &StoreConfig, remote: Option<RemoteConfig>) -> Result<Self> {
        let dir = std::path::absolute(&config.dir).map_err(failed("find", &config.dir))?;
        let [layers, pending, snapshots, uppers] =
            ["layers", "pending", "snapshots", "uppers"].map(|name| dir.join(name));
        fs::create_dir_all(&dir).map_err(failed("create", &dir))?;
        for path in [&layers, &pending, &snapshots, &uppers].into_iter().filter(|path| !path.is_dir()) {
            create_private_dir(path).and_then(|()| sync_path(&dir)).map_err(failed("create", path))?;
        }
        let _lock = lock_dir(&dir)?;
        let boot = fs::read_to_string(BOOT_ID).map_err(failed("read", Path::new(BOOT_ID)))?.trim().to_owned();
        let start = |name| Background::start(name).map_err(failed("start a thread for", &dir));
        let (background, checksummer) = (start("store-sync")?, start("store-checksums")?);
        let link = remote.map(|remote| Link::open(config, remote)).transpose()?;
        let (storage, known, unclaimed) = Default::default();
        Ok(Self {
            layers,
            pending,
            snapshots,
            uppers,
            boot,
            background,
            checksummer,
            unclaimed,
            link,
            storage,
            known,
            _lock,
        })
    }

    pub fn link(&self) -> Result<&Link> {
        self.link.as_ref().ok_or(Error::NoRepository)
    }

    pub fn known_layers(&self) -> Vec<Layer> {
        lock(&self.known).values().filter_map(WeakLayer::upgrade).collect()
    }

    pub fn layer_path(&self, id: LayerId) -> PathBuf {
        self.layers.join(format!("{id}.lsmt"))
    }

    pub fn pending_path(&self, id: LayerId) -> PathBuf {
        self.pending.join(format!("{id}.{}", self.boot))
    }

    pub fn manifest_path(&self, key: &str) -> Result<PathBuf> {
        let mut name = String::new();
        for byte in key.bytes() {
            if byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
                name.push(byte.into());
            } else {
                let _ = write!(name, "%{byte:02X}");
            }
        }
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(Error::BadKey(key.to_owned()));
        }
        Ok(self.snapshots.join(name + ".snapshot"))
    }

    /// Removes a file's name now, and frees its blocks, which is slow, in the background.
    pub fn discard(&self, path: &Path) {
        let Ok(file) = File::open(path) else {
            let _ = fs::remove_file(path);
            return;
        };
        if let Err(error) = fs::remove_file(path) {
            tracing::warn!("cannot remove {}: {error}", path.display());
        }
        self.background.run(|| drop(file));
    }
}

/// The key of the manifest with this file name.
pub fn key_of(file_name: &str) -> Option<String> {
    let mut parts = file_name.strip_suffix(".snapshot")?.split('%');
    let mut key = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (escape, rest) = part.split_at_checked(2)?;
        key.push(u8::from_str_radix(escape, 16).ok()?);
        key.extend_from_slice(rest.as_bytes());
    }
    String::from_utf8(key).ok()
}

/// Waits a little, since a predecessor may be exiting.
fn lock_dir(dir: &Path) -> Result<File> {
    let file = File::open(dir).map_err(failed("open", dir))?;
    let deadline = Instant::now() + Duration::from_secs(1);
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(failed("lock", dir)(error)),
            Err(TryLockError::WouldBlock) if Instant::now() > deadline => {
                return Err(Error::InUse(dir.to_owned()));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}
