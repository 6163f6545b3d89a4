//! From an image to a disk.
//!
//! Each of an image's layers is cached under a hash of all up to it, so images with a common base have
//! the very same layers at the bottom of their disks.

use std::fs::File;
use std::sync::Arc;

use aenv_catalog::Kind;
use aenv_common::to_the_end;
use aenv_image::{Credentials, DiskSize, Hasher, Image, MAX_DISK_BYTES, RunConfig, UNSIZED_BYTES};
use aenv_overlaybd::LayerWriter;
use aenv_sandbox::Output;
use aenv_store::{Remote, Stack, Store, stack_size};
use aenv_types::{GuestSetup, check_variables};

use crate::{Builder, Error, Result, invalid};

/// What a disk has to spare, unless its size is chosen.
pub(crate) const DEFAULT_SPARE_BYTES: u64 = 16 << 30;
/// Names an image in an upload: `upload://HASH[:TAG]`.
const UPLOAD_SCHEME: &str = "upload://";
/// In all the layers of an OverlayBD image. The server and each VMM hold them in memory.
const MAX_EXTENTS: usize = 4_000_000;

/// An image as a disk.
pub(crate) struct Pulled {
    /// The entry that boots it.
    pub id: String,
    pub disk: Stack,
    pub config: RunConfig,
}

/// What an image is converted for, which says how long its entries are kept.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// A build, a cold start or a volume: until they are pruned.
    Lasting,
    /// A create that names it: until they are evicted.
    ByName,
}

/// An image that has been looked up.
pub(crate) struct Found {
    /// The entry of its disk.
    pub id: String,
    /// The entry of each layer.
    pub keys: Vec<String>,
    image: Image,
    setup: GuestSetup,
    size: DiskSize,
    purpose: Purpose,
    is_open_to_us: bool,
}

pub(crate) fn setup_of(config: &RunConfig) -> GuestSetup {
    let variables = config
        .env
        .iter()
        .flatten()
        .filter(|pair| !pair.contains('\0'))
        .filter_map(|pair| pair.split_once('='));
    let given = |value: &Option<String>| value.clone().filter(|value| !value.is_empty());
    GuestSetup {
        env: variables
            .filter(|(name, _)| !name.is_empty())
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        default_user: given(&config.user).or(Some("root".into())),
        default_workdir: given(&config.working_dir).or(Some("/".into())),
        ..Default::default()
    }
}

pub(crate) fn readers(stack: &Stack) -> Result<Vec<aenv_overlaybd::Layer>> {
    Ok(stack.iter().map(|layer| layer.reader()).collect::<Result<_, _>>()?)
}

pub(crate) fn add_layer(
    store: &Store,
    mut stack: Stack,
    write: impl FnOnce(&File) -> Result<()>,
) -> Result<Stack> {
    let pending = store.create_layer()?;
    write(&pending.open_writer(false)?)?;
    stack.extend(pending.seal()?);
    Ok(stack)
}

fn edit(
    store: &Store,
    stack: Stack,
    write: impl FnOnce(&aenv_overlaybd::Stack, &File) -> aenv_image::Result<()>,
) -> Result<Stack> {
    let below = aenv_overlaybd::Stack::new(readers(&stack)?)?;
    add_layer(store, stack, |out| Ok(write(&below, out)?))
}

fn too_large() -> Error {
    let gibibytes = MAX_DISK_BYTES >> 30;
    invalid(format!(
        "an OverlayBD image has a disk of at most {gibibytes} GiB, in at most {MAX_EXTENTS} extents"
    ))
}

impl Builder {
    /// The ID of an entry that boots the image. If the caller leaves, the work goes on for the next.
    pub async fn bootable(&self, image: &str, disk_bytes: Option<u64>) -> Result<String> {
        Ok(self
            .pull_for_good(image, disk_bytes.map_or(DiskSize::Spare(DEFAULT_SPARE_BYTES), DiskSize::Exactly))
            .await?
            .id)
    }

    /// The image's files as a disk, for a drive or a volume.
    pub async fn disk(&self, image: &str, disk_bytes: Option<u64>) -> Result<Stack> {
        Ok(self
            .pull_for_good(image, disk_bytes.map_or(DiskSize::Spare(DEFAULT_SPARE_BYTES), DiskSize::Exactly))
            .await?
            .disk)
    }

    async fn pull_for_good(&self, name: &str, size: DiskSize) -> Result<Pulled> {
        let (this, name) = (self.clone(), name.to_owned());
        to_the_end(async move { this.pull(&name, None, size, &|_| ()).await }).await
    }

    pub(crate) async fn pull(
        &self,
        name: &str,
        account: Option<Credentials>,
        size: DiskSize,
        output: Output<'_>,
    ) -> Result<Pulled> {
        self.convert(self.look_up(name, account, size, Purpose::Lasting).await?, output).await
    }

    /// Reads an image's manifest and configuration, and works out the IDs of its entries.
    pub(crate) async fn look_up(
        &self,
        name: &str,
        account: Option<Credentials>,
        size: DiskSize,
        purpose: Purpose,
    ) -> Result<Found> {
        // What needs the client's account cannot be read later, when the client has gone.
        let (this, name, is_open_to_us) = (self.clone(), name.trim().to_owned(), account.is_none());
        let image = self.0.calling.run(move || this.open_image(&name, account)).await?;
        let mut hasher = Hasher::default();
        hasher.add(if image.is_overlaybd { "overlaybd 2" } else { "ext4 1" });
        let mut key_of = |layer: &aenv_image::Layer| {
            // What is read on demand cannot be checked against its digest, so it is not taken for another's.
            if let Some((origin, _)) = layer.origin().filter(|_| image.is_overlaybd) {
                hasher.add(origin);
            }
            hasher.add(layer.id()).hex()
        };
        let keys: Vec<_> = image.layers.iter().map(&mut key_of).collect();
        let mut setup = setup_of(&image.config);
        check_variables(&setup.env).map_err(|why| invalid(format!("the image's Env: {why}")))?;
        if purpose == Purpose::ByName {
            // Its disk is an entry of its own, whose eviction takes nothing from a build or a cold start.
            hasher.add("by name");
            // The SDKs' relative paths start at the account's home, so without a WORKDIR commands do too.
            setup.default_workdir = image.config.working_dir.clone().filter(|path| !path.is_empty());
        }
        let settings = serde_json::json!([setup.env, setup.default_user, setup.default_workdir]);
        let id = hasher.add(format!("{size:?}")).add(settings.to_string()).hex();
        Ok(Found { id, keys, image, setup, size, purpose, is_open_to_us })
    }

    /// Makes a disk of an image, from the highest of its layers that is cached.
    pub(crate) async fn convert(&self, found: Found, output: Output<'_>) -> Result<Pulled> {
        let Found { id, keys, image, setup, size, purpose, is_open_to_us } = found;
        let (config, is_overlaybd) = (image.config, image.is_overlaybd);
        if purpose == Purpose::Lasting {
            self.keep_layers(&keys).await?;
        }
        let turn = self.turn(&id).await;
        if let Some(disk) = self.cached(&id).await {
            return Ok(Pulled { id, disk, config });
        }
        drop(turn);

        let (mut stack, mut done) = (Stack::new(), 0);
        for (place, key) in keys.iter().enumerate().rev() {
            if let Some(cached) = self.cached(key).await {
                (stack, done) = (cached, place + 1);
                break;
            }
        }
        for (place, (layer, key)) in image.layers.into_iter().zip(&keys).enumerate().skip(done) {
            output(&format!("layer {} of {}: {}", place + 1, keys.len(), layer.id()));
            // If this future is dropped, as when its build is cancelled, the thread stops too.
            let owner = Arc::new(());
            let layer = layer.within(self.0.config.timeout).owned_by(&owner);
            let make = move |this: &Builder| {
                if is_overlaybd {
                    return this.checked([stack, vec![this.adopt(&layer, is_open_to_us)?]].concat());
                }
                edit(&this.0.store, stack, |below, out| {
                    layer.convert(below, out, this.0.config.max_disk_bytes)
                })
            };
            stack = self.make_once_for(purpose, key, GuestSetup::default(), make).await?;
        }
        let finish = move |this: &Builder| match size {
            _ if is_overlaybd && stack_size(&stack) > MAX_DISK_BYTES => Err(too_large()),
            DiskSize::Exactly(bytes) if is_overlaybd => this.enlarged(stack, bytes),
            DiskSize::Spare(_) if is_overlaybd => Ok(stack),
            DiskSize::Exactly(bytes) | DiskSize::Spare(bytes) => {
                this.check_size(bytes)?;
                edit(&this.0.store, stack, |below, out| aenv_image::finish_disk(below, size, out))
            }
        };
        Ok(Pulled { disk: self.make_once_for(purpose, &id, setup, finish).await?, id, config })
    }

    /// Takes the layers that were pulled for an image by name out of the reach of its eviction.
    async fn keep_layers(&self, keys: &[String]) -> Result<()> {
        let is_evictable = |key: &&String| {
            self.0.node.snapshots().get(key).is_some_and(|entry| entry.record.kind == Kind::Pulled)
        };
        for key in keys.iter().filter(is_evictable) {
            let _turn = self.turn(key).await;
            if is_evictable(&key)
                && let Some(stack) = self.cached(key).await
            {
                self.0.node.cache_disk(key.clone(), stack, GuestSetup::default()).await?;
            }
        }
        Ok(())
    }

    /// An image's name in full, unless it means files. It is refused if its registry is not allowed.
    pub(crate) fn name_in_registry(&self, name: &str) -> Result<Option<String>> {
        if name == "scratch" || name.starts_with(UPLOAD_SCHEME) {
            return Ok(None);
        }
        Ok(Image::full_name(&self.0.config.registries, name)?)
    }

    fn open_image(&self, name: &str, account: Option<Credentials>) -> Result<Image> {
        if name == "scratch" {
            return Ok(Image::default());
        }
        let Some(upload) = name.strip_prefix(UPLOAD_SCHEME) else {
            return Ok(Image::open(&self.0.config.registries, name, account)?);
        };
        let (hash, tag) = upload.split_once(':').map_or((upload, None), |(hash, tag)| (hash, Some(tag)));
        Ok(Image::in_archive(self.0.uploads.archive(hash)?, tag)?)
    }

    pub(crate) async fn make_once(
        &self,
        key: &str,
        setup: GuestSetup,
        make: impl FnOnce(&Builder) -> Result<Stack> + Send + 'static,
    ) -> Result<Stack> {
        self.make_once_for(Purpose::Lasting, key, setup, make).await
    }

    async fn make_once_for(
        &self,
        purpose: Purpose,
        key: &str,
        setup: GuestSetup,
        make: impl FnOnce(&Builder) -> Result<Stack> + Send + 'static,
    ) -> Result<Stack> {
        let _turn = self.turn(key).await;
        if let Some(stack) = self.cached(key).await {
            return Ok(stack);
        }
        self.0.node.check_disk()?;
        let this = self.clone();
        let stack = self.0.converting.run(move || make(&this)).await?;
        let (node, id, disk) = (&self.0.node, key.to_owned(), stack.clone());
        match purpose {
            Purpose::Lasting => node.cache_disk(id, disk, setup).await?,
            Purpose::ByName => node.cache_pulled_disk(id, disk, setup).await?,
        }
        Ok(stack)
    }

    /// An OverlayBD layer stays in its registry if each of its blocks can be checked. Once a second repository
    /// has it, it is downloaded and checked against its digest, and all later images share that copy. Blocks.
    fn adopt(&self, layer: &aenv_image::Layer, may_stay: bool) -> Result<aenv_store::Layer> {
        if let Some(checked) = self.0.store.checked_layer(&layer.id()).filter(|_| layer.origin().is_some()) {
            return Ok(checked);
        }
        let remote =
            layer.origin().map(|(origin, bytes)| Remote { origin: Some(origin), digest: layer.id(), bytes });
        if let Some(remote) = remote.filter(|remote| may_stay && !self.0.store.has_from_elsewhere(remote)) {
            self.check_size(remote.bytes)?;
            match self.0.store.remote_layer(remote) {
                Ok(remote) => return Ok(remote),
                Err(error) => tracing::info!("downloading {} whole: {error}", layer.id()),
            }
        }
        let mut whole = tempfile::NamedTempFile::new_in(self.0.uploads.directory())?;
        let at_fault = |error| invalid(format!("layer {}: {error}", layer.id()));
        std::io::copy(&mut layer.open(self.0.config.max_disk_bytes)?, &mut whole)?;
        let opened = aenv_overlaybd::Layer::open(whole.reopen()?).map_err(at_fault)?;
        self.check_size(opened.lsmt().size().map_err(at_fault)?)?;
        Ok(match layer.origin() {
            Some(_) => self.0.store.import_checked(whole.path(), &layer.id())?,
            None => self.0.store.import_layer(whole.path())?,
        })
    }

    /// The layers of an OverlayBD image so far, unless they are too much together. Blocks.
    fn checked(&self, stack: Stack) -> Result<Stack> {
        self.check_size(stack.iter().map(|layer| layer.data_bytes()).sum())?;
        let extents = stack.iter().map(|layer| Ok(layer.index()?.extents().len()));
        // The lower layers of a disk that was converted and then exported state more than any disk has.
        if stack_size(&stack) > UNSIZED_BYTES || extents.sum::<Result<usize>>()? > MAX_EXTENTS {
            return Err(too_large());
        }
        Ok(stack)
    }

    fn check_size(&self, bytes: u64) -> Result<()> {
        let max = self.0.config.max_disk_bytes;
        if bytes > max {
            Err(invalid(format!("a disk has at most {} MiB on this node", max >> 20)))
        } else {
            Ok(())
        }
    }

    /// The same disk with room at its end, into which the guest grows its root at the next boot. Blocks.
    pub(crate) fn enlarged(&self, disk: Stack, bytes: u64) -> Result<Stack> {
        match bytes.cmp(&stack_size(&disk)) {
            std::cmp::Ordering::Equal => Ok(disk),
            std::cmp::Ordering::Less => {
                Err(invalid(format!("the disk has {} MiB, and cannot shrink", stack_size(&disk) >> 20)))
            }
            std::cmp::Ordering::Greater => {
                self.check_size(bytes)?;
                add_layer(&self.0.store, disk, |out| Ok(LayerWriter::new(out, bytes)?.seal()?))
            }
        }
    }
}
