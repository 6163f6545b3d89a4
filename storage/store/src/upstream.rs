//! A store's tie to its repository.
//!
//! Layers that were evicted exist only there, so from its first hold on a store works with that one
//! repository, which it knows by its identity wherever it has been moved. `link.json` records that.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use aenv_cache::{CacheConfig, Origins};
use aenv_common::{lock, parse_versioned, random_hex, write_durably};
use aenv_repo::{Holder, Repository};
use serde::{Deserialize, Serialize};

use crate::error::failed;
use crate::{Error, Result, StoreConfig};

const VERSION: u32 = 1;

/// Where a store's snapshots outlive it, and how much of them it keeps.
#[derive(Clone)]
pub struct RemoteConfig {
    /// The repository.
    pub repository: Repository,
    /// Where remote layers are read from.
    pub origins: Origins,
    /// The node's name, which its replacement has too.
    pub node: String,
    /// The cache for what is read on demand.
    pub cache: CacheConfig,
    /// The most room for whole layers that are stored too.
    pub layers_bytes: u64,
    /// How long a capture that nobody waits for stays local. Many are gone sooner.
    pub upload_delay: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
struct Saved {
    version: u32,
    holder: String,
    repository: Option<String>,
}

pub(crate) struct Upstream {
    pub config: RemoteConfig,
    pub holder: Holder,
    /// About how many more bytes of stored layers fit within their bound.
    pub spare_bytes: AtomicU64,
    /// Each packed layer that is on the disk holds a clone.
    pub packed: std::sync::Arc<()>,
    path: PathBuf,
    saved: Mutex<Saved>,
    /// The identity that the repository showed last.
    seen: Mutex<Option<String>>,
}

fn save(path: &Path, saved: &Saved) -> io::Result<()> {
    write_durably(&path.with_extension("draft"), path, &serde_json::to_vec(saved)?)
}

fn load_or_create(path: &Path, node: &str) -> io::Result<Saved> {
    match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let stem: String =
                node.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').take(64).collect();
            let saved =
                Saved { version: VERSION, holder: format!("{stem}_{}", random_hex::<8>()), repository: None };
            save(path, &saved).map(|()| saved)
        }
        json => parse_versioned(&json?, VERSION).map_err(|problem| io::Error::other(format!("it {problem}"))),
    }
}

impl Upstream {
    /// Makes no request, so a node starts while its repository is away.
    pub fn open(store: &StoreConfig, config: RemoteConfig) -> Result<Self> {
        let (path, devices) = (store.dir.join("link.json"), store.dir.join("devices"));
        let saved = load_or_create(&path, &config.node).map_err(failed("use", &path))?;
        aenv_ublk::process::configure_fetching(&devices, config.repository.location(), config.cache.clone())
            .map_err(failed("write the settings in", &devices))?;
        let holder = Holder::new(config.repository.clone(), &saved.holder)?;
        Ok(Self {
            config,
            holder,
            spare_bytes: 0.into(),
            packed: Default::default(),
            path,
            saved: Mutex::new(saved),
            seen: Mutex::default(),
        })
    }

    pub fn holder_name(&self) -> String {
        lock(&self.saved).holder.clone()
    }

    pub fn identity(&self) -> Option<String> {
        lock(&self.seen).clone()
    }

    pub fn is_bound(&self) -> bool {
        lock(&self.saved).repository.is_some()
    }

    /// Asks the repository who it is, and says whether anything was ever stored there.
    pub fn confirm(&self) -> Result<bool> {
        let identity = self.config.repository.identity()?;
        let is_ours =
            lock(&self.saved).repository.as_ref().is_none_or(|ours| Some(ours) == identity.as_ref());
        let mut seen = lock(&self.seen);
        *seen = identity.filter(|_| is_ours);
        if !is_ours {
            return Err(Error::OtherRepository(self.config.repository.location().into()));
        }
        Ok(seen.is_some())
    }

    /// The same, without a request once it has answered.
    pub fn confirm_once(&self) -> Result<bool> {
        let is_known = lock(&self.seen).is_some();
        if is_known { Ok(true) } else { self.confirm() }
    }

    /// Ties the store to the repository that was confirmed.
    pub fn bind(&self) -> Result<()> {
        let mut saved = lock(&self.saved);
        if saved.repository.is_none() {
            let bound = Saved { repository: lock(&self.seen).clone(), ..saved.clone() };
            save(&self.path, &bound).map_err(failed("write", &self.path))?;
            *saved = bound;
        }
        Ok(())
    }
}
