//! Images that creates name directly: each is converted and booted once, and kept within a bound.
//!
//! Callers that want one name share one pull, which goes on if they leave. What a pull converts is a
//! [`Kind::Pulled`] entry, which stays on this node and is evicted once no [`Image`] pins it. Such an entry is
//! made, found and evicted only in its ID's turn, and pinned before that, so none is evicted under a user.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_catalog::{Entry, Kind, RecordDir};
use aenv_common::{blocking, describe, lock, sha256, to_the_end};
use aenv_image::DiskSize;
use aenv_sandbox::Error as NodeError;
use aenv_store::Stack;
use aenv_types::{SizeRequest, now};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use crate::image_index::{Image, Index, Known};
use crate::images::{DEFAULT_SPARE_BYTES, Purpose};
use crate::{Builder, Error, ImageError, Result};

/// How long a create that has an earlier image of its name waits for the registry's answer.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// A burst of creates is saved together, and a burst of pulls is trimmed together.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// How images that creates name are kept.
#[derive(Clone)]
pub struct ImageCacheConfig {
    /// Where the records of their names lie.
    pub dir: PathBuf,
    /// The most room for their layers and boots.
    pub max_bytes: u64,
    /// How long a tag is taken to mean the same image.
    pub tag_ttl: Duration,
}

#[derive(Clone)]
enum Stage {
    LookingUp { until: Instant },
    Converting,
    Done(Result<Arc<Image>, Arc<Error>>),
}

pub(crate) struct ImageCache {
    index: Mutex<Index>,
    /// Its lock makes one task at a time the writer.
    records: tokio::sync::Mutex<RecordDir>,
    /// Those under way, by the index's keys.
    pulls: Mutex<HashMap<String, watch::Receiver<Stage>>>,
    /// Is notified when the index has something to save.
    used: Notify,
}

impl ImageCache {
    /// Reads the records. Blocks.
    pub fn open(dir: PathBuf) -> Result<ImageCache> {
        let (records, mut index) = (RecordDir::open(dir)?, Index::default());
        for key in records.keys()? {
            match records.load(&key) {
                Ok(record) => index.restore(key, record),
                Err(error) => {
                    tracing::warn!("forgetting an image: {error}");
                    records.remove(&key)?;
                }
            }
        }
        Ok(ImageCache {
            index: index.into(),
            records: records.into(),
            pulls: Mutex::default(),
            used: Notify::new(),
        })
    }
}

/// A pull's error for one of those who waited for it, with the image's name.
fn naming(name: &str, Error(error): &Error) -> Error {
    let message = format!("image {name:.300}: {}", describe(error));
    Error::from(match error {
        NodeError::Image(ImageError::NotFound(_)) => ImageError::NotFound(message),
        NodeError::Image(ImageError::Denied(_)) => ImageError::Denied(message),
        NodeError::Image(ImageError::Unavailable(_)) => ImageError::Unavailable(message),
        NodeError::Image(ImageError::Invalid(_)) | NodeError::Invalid(_) => ImageError::Invalid(message),
        _ => ImageError::Io(std::io::Error::other(message)),
    })
}

fn is_unavailable(Error(error): &Error) -> bool {
    matches!(error, NodeError::Image(ImageError::Unavailable(_)))
}

impl Builder {
    /// The entry from which sandboxes of an image get a warm start. It stays while the [`Image`] is held. If
    /// the caller leaves, the work goes on for the next.
    pub async fn booted_image(&self, name: &str, size: SizeRequest) -> Result<(Arc<Entry>, Arc<Image>)> {
        let (this, name, size) = (self.clone(), name.to_owned(), self.0.node.size_for(size)?);
        to_the_end(async move {
            let image = this.named_image(&name, None).await?;
            let (boot, is_new) = this.0.node.boot_image(&image.disk, size).await?;
            if is_new {
                lock(&this.0.image_cache.index).released.notify_one();
            }
            Ok((boot, image))
        })
        .await
    }

    /// An image's files, for a drive of a warm start.
    pub async fn image_drive(&self, name: &str, disk_bytes: Option<u64>) -> Result<Stack> {
        let image = self.named_image(name, disk_bytes).await?;
        let entry = self.0.node.snapshots().resolve(&image.disk)?;
        Ok(self.0.node.disk_of(&entry).await?)
    }

    async fn named_image(&self, name: &str, disk_bytes: Option<u64>) -> Result<Arc<Image>> {
        let (cache, name) = (&self.0.image_cache, name.trim());
        let in_registry = self.name_in_registry(name).map_err(|error| naming(name, &error))?;
        let full_name = in_registry.as_deref().unwrap_or(name);
        let key = sha256(format!("{full_name} {}", disk_bytes.unwrap_or(0)));
        // Files are looked at each time: that needs no registry.
        let known = if in_registry.is_some() { self.known_image(&key).await } else { None };
        if let Some(Known { image, checked_at, .. }) = &known {
            let is_fresh = (now() - checked_at).to_std().is_ok_and(|age| age < self.0.config.images.tag_ttl);
            if is_fresh || full_name.contains('@') {
                return Ok(image.clone());
            }
        }

        let start = || self.start_pull(key.clone(), name.to_owned(), full_name.to_owned(), disk_bytes);
        let mut pull = lock(&cache.pulls).entry(key.clone()).or_insert_with(start).clone();
        let stage = pull.borrow().clone();
        if let (Some(known), Stage::LookingUp { until }) = (&known, stage) {
            let answered = pull.wait_for(|stage| !matches!(stage, Stage::LookingUp { .. }));
            if timeout_at(until, answered).await.is_err() {
                return Ok(known.image.clone());
            }
        }
        let done = pull.wait_for(|stage| matches!(stage, Stage::Done(_))).await;
        match (done.as_deref(), known) {
            (Ok(Stage::Done(Ok(image))), _) => Ok(image.clone()),
            (Ok(Stage::Done(Err(error))), Some(known)) if is_unavailable(error) => Ok(known.image),
            (Ok(Stage::Done(Err(error))), _) => Err(naming(name, error)),
            _ => Err(naming(name, &ImageError::Io(std::io::Error::other("the server failed")).into())),
        }
    }

    /// What a name meant last, if that image is still whole.
    async fn known_image(&self, key: &str) -> Option<Known> {
        let cache = &self.0.image_cache;
        let known = lock(&cache.index).touch(key)?;
        cache.used.notify_one();
        let Image { disk, is_verified, .. } = &*known.image;
        self.0.node.snapshots().get(disk)?;
        if !is_verified.load(Ordering::Relaxed) {
            self.cached(disk).await?;
            is_verified.store(true, Ordering::Relaxed);
        }
        Some(known)
    }

    fn start_pull(
        &self,
        key: String,
        name: String,
        full_name: String,
        disk_bytes: Option<u64>,
    ) -> watch::Receiver<Stage> {
        let (stage, receiver) = watch::channel(Stage::LookingUp { until: Instant::now() + LOOKUP_TIMEOUT });
        let this = self.clone();
        tokio::spawn(async move {
            let (puller, reporter) = (this.clone(), stage.clone());
            // A task of its own, so that a panic does not leave the name with a pull that never ends.
            let outcome = tokio::spawn(async move { puller.pull_named(&name, disk_bytes, &reporter).await });
            let (outcome, cache) = (outcome.await, &this.0.image_cache);
            let mut index = lock(&cache.index);
            match &outcome {
                Ok(Ok(image)) => index.insert(&key, full_name, image.clone()),
                Ok(Err(Error(NodeError::Image(ImageError::NotFound(_))))) => index.remove(&key),
                Ok(Err(error)) if is_unavailable(error) => {
                    tracing::warn!("cannot look up {full_name}: {error}");
                    index.postpone(&key);
                }
                _ => {}
            }
            index.released.notify_one();
            drop(index);
            lock(&cache.pulls).remove(&key);
            if let Ok(outcome) = outcome {
                stage.send_replace(Stage::Done(outcome.map_err(Arc::new)));
            }
        });
        receiver
    }

    async fn pull_named(
        &self,
        name: &str,
        disk_bytes: Option<u64>,
        stage: &watch::Sender<Stage>,
    ) -> Result<Arc<Image>> {
        let spare = DEFAULT_SPARE_BYTES.min(self.0.config.max_disk_bytes);
        let size = disk_bytes.map_or(DiskSize::Spare(spare), DiskSize::Exactly);
        let found = self.look_up(name, None, size, Purpose::ByName).await?;
        stage.send_replace(Stage::Converting);
        let image = lock(&self.0.image_cache.index).pin(found.keys.clone(), found.id.clone());
        self.convert(found, &|_| ()).await?;
        image.is_verified.store(true, Ordering::Relaxed);
        Ok(image)
    }

    /// Saves the index and evicts what is over its bound, for as long as the server runs.
    pub(crate) async fn keep_up_images(self) {
        let cache = &self.0.image_cache;
        let released = lock(&cache.index).released.clone();
        // The bound may be lower than the last server's, and a crash may have left entries without a name.
        let mut may_evict = true;
        loop {
            let outcome = if may_evict { self.evict_images().await } else { self.save_images().await };
            if let Err(error) = outcome {
                tracing::warn!("cannot keep up the cache of images: {}", describe(&error));
            }
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            may_evict = tokio::select! {
                biased;
                () = released.notified() => true,
                () = cache.used.notified() => false,
            };
        }
    }

    async fn save_images(&self) -> Result<()> {
        let writer = self.0.image_cache.records.lock().await;
        let (records, changes) = (writer.clone(), lock(&self.0.image_cache.index).take_unsaved());
        let save = move |(key, record): (String, Option<_>)| match record {
            Some(record) => records.save(&key, &record),
            None => records.remove(&key),
        };
        // One that fails must not hold back the others: on a full disk, removals make room.
        let outcomes = blocking(move || Vec::from_iter(changes.into_iter().map(save))).await;
        Ok(outcomes.into_iter().collect::<Result<(), _>>()?)
    }

    /// Forgets every name, and evicts all that no create is using just now.
    pub(crate) async fn forget_images(&self) -> Result<()> {
        lock(&self.0.image_cache.index).clear();
        self.evict_images().await
    }

    async fn evict_images(&self) -> Result<()> {
        let (node, index) = (&self.0.node, &self.0.image_cache.index);
        lock(index).trim(self.0.config.images.max_bytes, |disk| node.snapshots().layers_with_sizes(disk));
        let saved = self.save_images().await;
        let mut entries = node.snapshots().entries();
        {
            let images = lock(index).pinned();
            let pinned = HashSet::<&str>::from_iter(images.iter().flat_map(|image| image.entries()));
            entries.retain(|entry| entry.record.kind == Kind::Pulled && !pinned.contains(&*entry.record.id));
        }
        for id in entries.iter().map(|entry| &entry.record.id) {
            let _turn = self.turn(id).await;
            let is_pinned = lock(index).pinned().iter().any(|image| image.entries().any(|own| own == id));
            let entry =
                node.snapshots().get(id).filter(|entry| entry.record.kind == Kind::Pulled && !is_pinned);
            node.remove_entries(Vec::from_iter(entry)).await?;
        }
        saved
    }
}
