//! Templates: made from images, E2B's steps and Dockerfiles, and cached step by step.
//!
//! All that lasts is in the node's catalog. A finished build is an entry named `name:<buildID>`, and each
//! of its tags another. A converted layer or a finished step is a nameless entry whose ID is a hash of
//! what went into it. Kept apart, each within a bound, are builds' statuses and logs, uploads, and what
//! the images that creates name were found to be.

mod build;
mod build_log;
mod compose;
mod copy;
mod dockerfile;
mod export;
#[cfg(test)]
mod fuzz;
mod image_cache;
mod image_index;
mod images;
mod init;
mod lifecycle;
mod mode;
mod mount;
mod origin;
mod plan;
mod redact;
mod remote;
mod run;
mod secrets;
mod templates;
mod threads;
mod uploads;
mod word;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_catalog::Kind;
use aenv_common::{lock, processors};
pub use aenv_image::{Credentials, Error as ImageError, Registries};
use aenv_sandbox::Node;
use aenv_store::{Stack, Store};
use aenv_types::Time;
use tokio::sync::{OwnedMutexGuard, Semaphore};

use self::build::BuildDir;
pub use self::build::BuildInfo;
pub use self::build::{Build, Failure, NewBuild, Status};
pub use self::compose::Compose;
pub use self::dockerfile::Dockerfile;
use self::image_cache::ImageCache;
pub use self::image_cache::ImageCacheConfig;
pub use self::image_index::Image;
pub use self::init::Init;
pub use self::plan::NamedContext;
pub use self::plan::Plan;
pub use self::secrets::Secrets;
pub use self::templates::Template;
use self::threads::Threads;
pub use self::uploads::Uploads;

/// Of each kind at once; more wait.
const MAX_TRANSFERS: usize = 64;

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The node's error, which those of images, layers and files become too.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] pub aenv_sandbox::Error);

impl From<aenv_store::Error> for Error {
    fn from(error: aenv_store::Error) -> Error {
        Error(error.into())
    }
}

impl From<aenv_catalog::Error> for Error {
    fn from(error: aenv_catalog::Error) -> Error {
        Error(error.into())
    }
}

impl From<aenv_types::Invalid> for Error {
    fn from(error: aenv_types::Invalid) -> Error {
        Error(error.into())
    }
}

impl From<ImageError> for Error {
    fn from(error: ImageError) -> Error {
        Error(aenv_sandbox::Error::Image(error))
    }
}

impl From<aenv_overlaybd::Error> for Error {
    fn from(error: aenv_overlaybd::Error) -> Error {
        ImageError::from(error).into()
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Error {
        ImageError::from(error).into()
    }
}

fn invalid(problem: impl Into<String>) -> Error {
    Error(aenv_sandbox::Error::Invalid(problem.into()))
}

/// How a node builds.
#[derive(Clone)]
pub struct Config {
    /// Where uploads and scratch files lie.
    pub uploads_dir: PathBuf,
    /// Where builds' statuses and logs lie.
    pub builds_dir: PathBuf,
    /// How images that creates name are kept.
    pub images: ImageCacheConfig,
    /// Where images come from.
    pub registries: Registries,
    /// The size of the largest disk, image or upload.
    pub max_disk_bytes: u64,
    /// How many builds run at once; others wait.
    pub max_builds: usize,
    /// How long a build may run, and one layer of an image may take.
    pub timeout: Duration,
}

/// A handle to the node's builds and images.
#[derive(Clone)]
pub struct Builder(Arc<Inner>);

struct Inner {
    node: Node,
    store: Store,
    config: Config,
    uploads: Uploads,
    image_cache: ImageCache,
    build_dir: BuildDir,
    /// By their IDs: those under way, and the latest others.
    builds: Mutex<HashMap<String, Arc<Build>>>,
    /// By a template's name: how many sandboxes it has had since the server started, and when the last.
    spawns: Mutex<HashMap<String, (u64, Time)>>,
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// For each build from its start to its end, whether it runs or waits.
    started: Arc<Semaphore>,
    running: Semaphore,
    converting: Threads,
    /// For what waits on a registry, and for what waits on a client.
    calling: Threads,
    receiving: Threads,
}

impl Builder {
    /// A builder for `node`, whose layers are in `store`. It takes up what an earlier server left.
    pub async fn open(node: Node, store: Store, config: Config) -> Result<Builder> {
        let (build_dir, builds) = BuildDir::open(config.builds_dir.clone())?;
        let builder = Builder(Arc::new(Inner {
            image_cache: ImageCache::open(config.images.dir.clone())?,
            build_dir,
            uploads: Uploads::open(config.uploads_dir.clone(), config.max_disk_bytes)?,
            running: Semaphore::new(config.max_builds),
            started: Arc::new(Semaphore::new(lifecycle::MAX_STARTED)),
            calling: Threads::new(MAX_TRANSFERS),
            receiving: Threads::new(MAX_TRANSFERS),
            converting: Threads::new(processors()),
            builds: Mutex::default(),
            spawns: Mutex::default(),
            turns: Mutex::default(),
            node,
            store,
            config,
        }));
        builder.recover(builds).await;
        tokio::spawn(builder.clone().keep_up_images());
        Ok(builder)
    }

    /// The archives that clients have sent.
    pub fn uploads(&self) -> &Uploads {
        &self.0.uploads
    }

    /// Keeps a tar archive, which may be compressed, once it is its turn. Reading it may block.
    pub async fn upload(&self, hash: String, archive: impl std::io::Read + Send + 'static) -> Result<()> {
        self.0.node.check_disk()?;
        let uploads = self.0.uploads.clone();
        self.0.receiving.run(move || uploads.save(&hash, archive)).await
    }

    /// Forgets every converted layer, named image and finished step. Layers that something else uses stay.
    pub async fn prune(&self) -> Result<()> {
        self.forget_images().await?;
        let mut entries = self.0.node.snapshots().entries();
        entries.retain(|entry| entry.record.kind == Kind::Cached);
        Ok(self.0.node.remove_entries(entries).await?)
    }

    /// Whoever would make the cached entry `key` holds this, so that a burst makes it once.
    async fn turn(&self, key: &str) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = lock(&self.0.turns);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let slot = turns.entry(key.to_owned()).or_default();
            let turn = slot.upgrade().unwrap_or_default();
            *slot = Arc::downgrade(&turn);
            turn
        };
        turn.lock_owned().await
    }

    /// What cannot be read is made again.
    async fn cached(&self, key: &str) -> Option<Stack> {
        let entry = self
            .0
            .node
            .snapshots()
            .find(key)
            .await
            .ok()
            .filter(|entry| entry.record.kind.is_cached_disk())?;
        self.0
            .node
            .disk_of(&entry)
            .await
            .inspect_err(|error| tracing::warn!("not using the cached {key}: {error}"))
            .ok()
    }
}
