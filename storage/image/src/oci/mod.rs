//! An image, wherever it lies: its configuration, and its layers as verified streams.

mod bounded;
mod config;
mod digest;
mod files;
#[cfg(test)]
mod fuzz;
mod manifest;
mod push;
mod reference;
mod registry;
mod settings;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_overlaybd::Stack;

use self::bounded::Bounded;
pub use self::config::{Healthcheck, Present, RunConfig};
use self::digest::Digest;
pub use self::digest::Hasher;
use self::files::Files;
use self::manifest::{Config, Descriptor, Manifest, OVERLAYBD, Saved};
pub use self::push::push;
use self::reference::{DOCKER_HUB, Reference};
pub use self::registry::RemoteBlob;
use self::registry::{Call, Download, Repository};
pub use self::settings::{Credentials, Registries};
use crate::error::{Error, Result, invalid};
use crate::tar::{Archive, decompressed};

/// Docker's limit.
const MAX_LAYERS: usize = 127;
const MAX_NESTED_INDEXES: usize = 4;
const FILE_SCHEMES: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];

#[derive(Clone)]
enum Place {
    Registry(Arc<Repository>),
    Files(Arc<Files>),
}

impl Place {
    fn blob(&self, Descriptor { digest, size, .. }: &Descriptor) -> Result<Box<dyn Read + Send>> {
        Ok(match self {
            Self::Registry(repository) => {
                Box::new(digest.verify(Download::new(repository.clone(), digest, *size)))
            }
            Self::Files(files) => {
                Box::new(digest.verify(files.open(&format!("blobs/{digest}").replace(':', "/"))?))
            }
        })
    }

    fn manifest(&self, entry: &Descriptor) -> Result<Manifest> {
        match self {
            Self::Registry(repository) => fetch_manifest(repository, "", Some(&entry.digest)),
            Self::Files(_) => manifest::read("the manifest", self.blob(entry)?),
        }
    }
}

fn fetch_manifest(repository: &Repository, tag: &str, digest: Option<&Digest>) -> Result<Manifest> {
    let target = format!("manifests/{}", digest.map_or(tag.to_owned(), Digest::to_string));
    let response = repository.call(&Call::get(&target, Some(("accept", manifest::ACCEPTED))))?;
    let stated =
        registry::header(&response, "docker-content-digest").and_then(|text| text.to_owned().try_into().ok());
    let body = response.into_body().into_reader();
    match digest.or(stated.as_ref()) {
        Some(digest) => manifest::read("the manifest", digest.verify(body)),
        None => manifest::read("the manifest", body),
    }
}

#[derive(Clone)]
enum Blob {
    Described(Place, Descriptor),
    /// `docker save` names layers by their paths.
    Saved(Arc<Files>, String),
}

/// One of an image's layers.
#[derive(Clone)]
pub struct Layer {
    blob: Blob,
    /// The digest of a tar layer once it is decompressed, or that of an OverlayBD layer.
    id: Digest,
    max_time: Duration,
    owner: Option<Weak<()>>,
}

impl Layer {
    fn new(blob: Blob, id: Digest) -> Self {
        Self { blob, id, max_time: Duration::MAX, owner: None }
    }

    /// The same layer, whose reading or conversion fails after so long.
    pub fn within(self, max_time: Duration) -> Self {
        Self { max_time, ..self }
    }

    /// The same layer, whose reading or conversion fails once `owner` has been dropped.
    pub fn owned_by(self, owner: &Arc<()>) -> Self {
        Self { owner: Some(Arc::downgrade(owner)), ..self }
    }

    /// Names its contents, however they are compressed.
    pub fn id(&self) -> String {
        self.id.to_string()
    }

    /// Where [`RemoteBlob`] finds it, and its size, if it is in a registry.
    pub fn origin(&self) -> Option<(String, u64)> {
        let Blob::Described(Place::Registry(repository), descriptor) = &self.blob else { return None };
        Some((format!("{}{}/{}", RemoteBlob::SCHEME, repository.host, repository.name), descriptor.size))
    }

    /// Its bytes as they are stored. A read fails past `max_bytes`, and the last if they lack their digest.
    pub fn open(&self, max_bytes: u64) -> Result<impl Read + Send + use<>> {
        let stored = match &self.blob {
            Blob::Described(place, descriptor) => place.blob(descriptor)?,
            Blob::Saved(files, path) => files.open(path)?,
        };
        Ok(Bounded::new(stored, max_bytes, self.max_time).owned_by(self.owner.clone()))
    }

    /// Does [`apply_layer`](crate::apply_layer) as a tar layer arrives. After an error `out` is worthless.
    pub fn convert(&self, below: &Stack, out: &File, max_bytes: u64) -> Result<()> {
        let convert = || {
            // Headers, and files that the layer replaces again, take room in the archive and not on the disk.
            let plain = self.id.verify(decompressed(self.open(2 * max_bytes)?)?);
            let mut plain =
                BufReader::with_capacity(256 << 10, Bounded::new(plain, 2 * max_bytes, self.max_time));
            crate::apply_layer(below, &mut plain, out, max_bytes)?;
            // The digests are checked at the end of the stream, which lies past that of the archive.
            io::copy(&mut plain, &mut io::sink())?;
            Ok::<_, Error>(())
        };
        convert().map_err(|error| error.within(format_args!("layer {}", self.id)))
    }
}

/// A linux/amd64 image. The default is the empty one.
#[derive(Default)]
pub struct Image {
    /// How its programs are meant to run.
    pub config: RunConfig,
    /// Its whole configuration, as it is stored. Docker knows an image by the digest of this.
    pub document: Vec<u8>,
    /// Its layers, lowest first.
    pub layers: Vec<Layer>,
    /// Whether they are OverlayBD layers of a finished disk, and not tar archives.
    pub is_overlaybd: bool,
}

impl Image {
    /// Finds an image in a registry; or, as `oci:PATH[:TAG]` and the like, in the image directory.
    pub fn open(settings: &Registries, name: &str, credentials: Option<Credentials>) -> Result<Self> {
        if let Some(rest) = FILE_SCHEMES.iter().find_map(|scheme| name.trim().strip_prefix(scheme)) {
            let (path, tag) = rest.split_once(':').map_or((rest, None), |(path, tag)| (path, Some(tag)));
            return Self::in_files(Files::in_image_dir(settings.image_dir.as_deref(), path)?, tag);
        }
        let reference = Reference::parse(name, settings.default.as_deref().unwrap_or(DOCKER_HUB))?;
        let repository = Repository::new(settings, &reference, credentials, false)?;
        let manifest = fetch_manifest(&repository, &reference.tag, reference.digest.as_ref())?;
        Self::from_manifest(Place::Registry(Arc::new(repository)), manifest)
    }

    /// The one spelling of a name in a registry: `HOST/NAME@DIGEST`, or else `HOST/NAME:TAG`. A name of files
    /// has none. It is refused as [`Self::open`] would refuse it, but no registry is asked.
    pub fn full_name(settings: &Registries, name: &str) -> Result<Option<String>> {
        if FILE_SCHEMES.iter().any(|scheme| name.trim().starts_with(scheme)) {
            return Ok(None);
        }
        let reference = Reference::parse(name, settings.default.as_deref().unwrap_or(DOCKER_HUB))?;
        let Repository { host, name, .. } = Repository::new(settings, &reference, None, false)?;
        Ok(Some(match reference.digest {
            Some(digest) => format!("{host}/{name}@{digest}"),
            None => format!("{host}/{name}:{}", reference.tag),
        }))
    }

    /// Finds an image in an archive of an OCI layout, or one from `docker save`.
    pub fn in_archive(archive: Archive, tag: Option<&str>) -> Result<Self> {
        Self::in_files(Files::Archive(archive), tag)
    }

    fn in_files(files: Files, tag: Option<&str>) -> Result<Self> {
        let files = Arc::new(files);
        if let Ok(listing) = files.open("manifest.json") {
            let saved: Vec<Saved> = manifest::read("manifest.json", listing)?;
            let saved =
                tagged(saved, tag, |image| image.repo_tags.clone().unwrap_or_default())?.swap_remove(0);
            let config = manifest::read_config(files.open(&saved.config)?)?;
            let blobs = saved.layers.into_iter().flatten().map(|path| Blob::Saved(files.clone(), path));
            return Self::of_tar_layers(config, blobs.collect());
        }
        let index = files
            .open("index.json")
            .map_err(|_| invalid("it is neither an OCI layout nor from `docker save`"))?;
        let index: Manifest = manifest::read("index.json", index)?;
        let entries = tagged(index.manifests.unwrap_or_default(), tag, |entry| {
            let keys = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
            keys.iter().filter_map(|key| entry.annotation(key)).map(Into::into).collect()
        })?;
        Self::from_manifest(Place::Files(files), Manifest { manifests: Some(entries), ..index })
    }

    fn from_manifest(place: Place, mut manifest: Manifest) -> Result<Self> {
        for _ in 0..MAX_NESTED_INDEXES {
            let Some(entries) = &manifest.manifests else { break };
            let ours = entries.iter().filter(|entry| entry.platform.is_ours());
            let entry = ours.min_by_key(|entry| !entry.platform.is_baseline()).ok_or_else(|| {
                let others: Vec<_> =
                    entries.iter().take(20).map(|entry| entry.platform.to_string()).collect();
                invalid(format!("the image is for {}, and not for linux/amd64", others.join(", ")))
            })?;
            manifest = place.manifest(entry)?;
        }
        let config = manifest
            .config
            .ok_or_else(|| invalid("its manifest is not an image's, or is of Docker's schema 1"))?;
        let config = manifest::read_config(place.blob(&config)?)?;

        let mut descriptors = manifest.layers.unwrap_or_default();
        let noted = |layer: &Descriptor, name: &str| {
            layer.annotation(&format!("{OVERLAYBD}{name}")).map(str::to_owned)
        };
        descriptors.retain(|layer| noted(layer, "acceleration-layer").is_none());
        let is_overlaybd = |layer: &Descriptor| {
            noted(layer, "blob-digest").is_some()
                || ["overlaybd", "zfile"].iter().any(|word| layer.media_type.contains(word))
        };
        let blob = |descriptor| Blob::Described(place.clone(), descriptor);
        if !descriptors.iter().any(is_overlaybd) {
            return Self::of_tar_layers(config, descriptors.into_iter().map(blob).collect());
        }
        let is_turbo = |layer: &Descriptor| {
            noted(layer, "turbo-oci/target-digest").is_some()
                || noted(layer, "blob-digest").is_some_and(|digest| digest != layer.digest.to_string())
        };
        if !descriptors.iter().all(|layer| is_overlaybd(layer) && !is_turbo(layer)) {
            return Err(invalid("it has Turbo-OCI layers, or mixes OverlayBD layers with others"));
        }
        let layers = descriptors.into_iter().map(|layer| Layer::new(blob(layer.clone()), layer.digest));
        Self::checked(config, layers.collect(), true)
    }

    fn of_tar_layers(mut config: Config, blobs: Vec<Blob>) -> Result<Self> {
        let ids = config.rootfs.diff_ids.take().unwrap_or_default();
        if ids.len() != blobs.len() {
            return Err(invalid(format!(
                "it has {} layers, and its configuration names {}",
                blobs.len(),
                ids.len()
            )));
        }
        Self::checked(
            config,
            blobs.into_iter().zip(ids).map(|(blob, id)| Layer::new(blob, id)).collect(),
            false,
        )
    }

    fn checked(config: Config, layers: Vec<Layer>, is_overlaybd: bool) -> Result<Self> {
        if !config.platform.is_ours() {
            return Err(invalid(format!("the image is for {}, and not for linux/amd64", config.platform)));
        }
        if layers.len() > MAX_LAYERS {
            return Err(invalid(format!("it has {} layers, of at most {MAX_LAYERS}", layers.len())));
        }
        Ok(Self {
            config: config.config.unwrap_or_default(),
            document: config.document,
            layers,
            is_overlaybd,
        })
    }
}

/// Those of an archive's images that `tag` means: at least one, and all of one name.
fn tagged<T>(mut images: Vec<T>, tag: Option<&str>, names: impl Fn(&T) -> Vec<String>) -> Result<Vec<T>> {
    let all = images.iter().flat_map(&names).take(20).collect::<Vec<_>>().join(", ");
    if let Some(tag) = tag {
        let endings = [format!("/{tag}"), format!(":{tag}"), format!("/{tag}:latest")];
        let is_meant = |name: &String| endings.iter().any(|ending| format!("/{name}").ends_with(ending));
        images.retain(|image| names(image).iter().any(is_meant));
    }
    match images.first() {
        None => Err(Error::NotFound(format!("there is no such image; the files hold: {all:.1000}"))),
        Some(first) if images.iter().all(|image| names(image) == names(first)) => Ok(images),
        Some(_) => {
            Err(invalid(format!("the files hold several images; add one's name after a colon: {all:.1000}")))
        }
    }
}
