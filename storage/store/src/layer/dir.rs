//! The store's directory, held by one process at a time.
//!
//! ```text
//! layers/ID.lsmt           a sealed layer
//! layers/ID.remote         where else it is; with this, the file above may be missing
//! layers/ID.sums           its checksums
//! pending/ID.BOOT          a layer being written; after sealing, a second name until it is synced
//! uppers/KEY.N.ID          a second name of an upper that a volume's flushes went to
//! devices/                 the storage process's records
//! ```
//!
//! `BOOT` is the kernel's boot ID. So a name left in `pending` by an earlier boot marks a layer whose
//! data may never have left the page cache.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use aenv_common::{DirSync, create_private_dir, lock, sync_path};
use aenv_ublk::Storage;

use crate::background::Background;
use crate::error::failed;
use crate::layer::WeakLayer;
use crate::upstream::Upstream;
use crate::{Error, Layer, LayerId, RemoteConfig, Result, StoreConfig};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const ZFS_MAGIC: rustix::fs::FsWord = 0x2FC1_2FC1;

pub struct StoreDir {
    pub path: PathBuf,
    pub layers: DirSync,
    pub pending: DirSync,
    pub uppers: PathBuf,
    pub boot: String,
    /// Whether it is on tmpfs.
    pub is_in_memory: bool,
    /// Not where the file system checksums data. A guest may change a buffer while it is being written, and the
    /// block would then be unreadable.
    pub allows_direct_io: bool,
    /// Syncs and frees files.
    pub background: Background,
    pub checksummer: Background,
    /// Until the sweep: the files of this boot that an earlier process was writing, and that have no handle.
    pub unclaimed: Mutex<Option<HashSet<LayerId>>>,
    pub upstream: Option<Upstream>,
    /// The storage process, where ublk is used.
    pub storage: OnceLock<Storage>,
    /// Every layer that has a handle.
    pub known: Mutex<HashMap<LayerId, WeakLayer>>,
    _lock: File,
}

impl StoreDir {
    pub fn open(config: &StoreConfig, remote: Option<RemoteConfig>) -> Result<Self> {
        let dir = std::path::absolute(&config.dir).map_err(failed("find", &config.dir))?;
        let [layers, pending, uppers] = ["layers", "pending", "uppers"].map(|name| dir.join(name));
        fs::create_dir_all(&dir).map_err(failed("create", &dir))?;
        for path in [&layers, &pending, &uppers].into_iter().filter(|path| !path.is_dir()) {
            create_private_dir(path).and_then(|()| sync_path(&dir)).map_err(failed("create", path))?;
        }
        let _lock = lock_dir(&dir)?;
        let boot = fs::read_to_string(BOOT_ID).map_err(failed("read", Path::new(BOOT_ID)))?.trim().to_owned();
        let start = |name| Background::start(name).map_err(failed("start a thread for", &dir));
        let (background, checksummer) = (start("store-sync")?, start("store-checksums")?);
        let upstream = remote.map(|remote| Upstream::open(config, remote)).transpose()?;
        let (storage, known, unclaimed) = Default::default();
        let file_system = rustix::fs::fstatfs(&_lock)
            .map_err(std::io::Error::from)
            .map_err(failed("examine", &dir))?
            .f_type;
        Ok(Self {
            is_in_memory: file_system == libc::TMPFS_MAGIC,
            allows_direct_io: ![libc::BTRFS_SUPER_MAGIC, ZFS_MAGIC].contains(&file_system),
            path: dir,
            layers: DirSync::new(layers),
            pending: DirSync::new(pending),
            uppers,
            boot,
            background,
            checksummer,
            unclaimed,
            upstream,
            storage,
            known,
            _lock,
        })
    }

    pub fn upstream(&self) -> Result<&Upstream> {
        self.upstream.as_ref().ok_or(Error::NoRepository)
    }

    pub fn known_layers(&self) -> Vec<Layer> {
        lock(&self.known).values().filter_map(WeakLayer::upgrade).collect()
    }

    pub fn layer_path(&self, id: LayerId) -> PathBuf {
        self.layers.path().join(format!("{id}.lsmt"))
    }

    pub fn pending_path(&self, id: LayerId) -> PathBuf {
        self.pending.path().join(format!("{id}.{}", self.boot))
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
