//! The kernel and the disks that a node needs, made from the recipes in `resources/recipes`.
//!
//! The recipes are compiled in, so an installed `aenv` needs no checkout.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::cache::Cache;
use crate::cpio::Archive;
use crate::error::{Context, Error, Result, log_tail};
use crate::programs::{self, Linkage};

struct Recipe {
    name: &'static str,
    what: &'static str,
    script: &'static str,
    /// Runs in the recipe's directory after its script.
    finish: fn(&Path) -> Result<()>,
}

macro_rules! recipe {
    ($name:literal, $what:literal, $finish:expr) => {
        Recipe {
            name: $name,
            what: $what,
            script: concat!(
                include_str!("../../../../resources/recipes/common.sh"),
                include_str!(concat!("../../../../resources/recipes/", $name, ".sh"))
            ),
            finish: $finish,
        }
    };
}

const KERNEL: Recipe = recipe!("kernel", "the kernel", |_| Ok(()));
const BASE: Recipe = recipe!("base", "the base template's disk", import_base_disk);
const MODULES: Recipe = recipe!("modules", "the disk of the kernel's modules", import_modules_disk);
const NODE: Recipe = recipe!("node", "the emulated node's root", |_| Ok(()));
const IMAGES_DISK: Recipe = recipe!("images-disk", "the emulated node's copy of the images", |_| Ok(()));

impl Recipe {
    /// `inputs` are other entries of the cache, which the script finds in variables.
    fn make(&self, cache: &Cache, inputs: &[(&str, &Path)]) -> Result<PathBuf> {
        let mut key = vec![self.script.as_bytes()];
        key.extend(inputs.iter().filter_map(|(_, entry)| Some(entry.file_name()?.as_encoded_bytes())));
        cache.entry(self.name, &key, |directory| {
            programs::require_image_tools()?;
            eprintln!("Making {} (first time only) ...", self.what);
            let started = Instant::now();
            let log = directory.with_extension("log");
            let output = File::create(&log).context("create a recipe's log")?;
            let status = Command::new("bash")
                .args(["-c", self.script, self.name])
                .envs(inputs.iter().copied())
                .current_dir(directory)
                .stdin(Stdio::null())
                .stdout(output.try_clone().context("share a recipe's log")?)
                .stderr(output)
                .status()
                .context("run bash")?;
            if !status.success() {
                return Err(Error::Recipe { what: self.what, tail: log_tail(&log), log });
            }
            (self.finish)(directory)?;
            eprintln!("Made {} in {} s.", self.what, started.elapsed().as_secs());
            Ok(())
        })
    }
}

fn import_base_disk(directory: &Path) -> Result<()> {
    let raw = directory.join("base.ext4");
    let layer = File::create_new(directory.join("base.layer")).context("create the base layer")?;
    aenv_overlaybd::import_raw(&File::open(&raw).context("open the base disk")?, &layer)?;
    fs::remove_file(raw).context("remove the raw base disk")
}

/// Zeros are kept too, since every start reads the layer's index, and gaps would make that long.
fn import_modules_disk(directory: &Path) -> Result<()> {
    let path = directory.join("modules.ext4");
    let raw = File::open(&path).context("open the modules' disk")?;
    let size = raw.metadata().context("examine the modules' disk")?.len();
    let layer = File::create_new(directory.join("modules.layer")).context("create the modules' layer")?;
    let mut writer = aenv_overlaybd::LayerWriter::new(&layer, size)?;
    writer.copy(0, size, &raw, 0)?;
    writer.seal()?;
    fs::remove_file(path).context("remove the modules' raw disk")
}

/// What a sandbox boots from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GuestImages {
    /// An ELF kernel.
    pub kernel: PathBuf,
    /// The guest daemon, and the modules that the default kernel needs to boot.
    pub initramfs: PathBuf,
    /// All of that kernel's modules, as an OverlayBD layer.
    pub modules: Option<PathBuf>,
    /// The disk of the template `base`, as an OverlayBD layer.
    pub base_disk: PathBuf,
}

impl GuestImages {
    /// Makes those that the cache lacks.
    pub fn prepare() -> Result<Self> {
        let daemon = programs::sibling("aenv-guest")?;
        let cache = Cache::open()?;
        let kernel = KERNEL.make(&cache, &[])?;
        let initramfs = guest_initramfs(&daemon, &kernel)?;
        let initramfs = cache.entry("initramfs", &[&initramfs], |directory| {
            fs::write(directory.join("initramfs"), &initramfs).context("write the guest's initramfs")
        })?;
        Ok(Self {
            kernel: kernel.join("vmlinux"),
            initramfs: initramfs.join("initramfs"),
            modules: Some(MODULES.make(&cache, &[("KERNEL", &kernel)])?.join("modules.layer")),
            base_disk: BASE.make(&cache, &[])?.join("base.layer"),
        })
    }
}

/// The daemon runs before any disk is mounted, so it loads this machine's libraries, never an image's.
fn guest_initramfs(daemon: &Path, kernel: &Path) -> Result<Vec<u8>> {
    let mut archive = Archive::with_console();
    // Without the daemon's date, a rebuild that changes nothing keeps the `base` template.
    archive.file("init", &fs::read(daemon).context("read the guest daemon")?);
    let linkage = Linkage::of(daemon)?;
    for file in linkage.loader.iter().chain(&linkage.libraries) {
        archive.copy(file, file)?;
    }
    archive.copy_all("modules", &kernel.join("guest-modules"))?;
    Ok(archive.finish())
}

/// Makes those of the emulated node's images that the cache lacks, so that `up` needs no network.
pub fn prepare_node_images() -> Result<()> {
    NodeImages::prepare().map(drop)
}

/// What the emulated node boots from.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct NodeImages {
    pub kernel: PathBuf,
    pub busybox: PathBuf,
    pub boot_modules: PathBuf,
    pub root_disk: PathBuf,
    /// Holds `vmlinux`, `modules.layer` and `base.layer`.
    pub images_disk: PathBuf,
}

impl NodeImages {
    pub fn prepare() -> Result<Self> {
        let cache = Cache::open()?;
        let kernel = KERNEL.make(&cache, &[])?;
        let base = BASE.make(&cache, &[])?;
        let node = NODE.make(&cache, &[("KERNEL", &kernel)])?;
        let modules = MODULES.make(&cache, &[("KERNEL", &kernel)])?;
        let images =
            IMAGES_DISK.make(&cache, &[("KERNEL", &kernel), ("MODULES", &modules), ("BASE", &base)])?;
        Ok(Self {
            kernel: kernel.join("vmlinux"),
            busybox: kernel.join("busybox"),
            boot_modules: node.join("boot-modules"),
            root_disk: node.join("root.ext4"),
            images_disk: images.join("images.ext4"),
        })
    }
}
