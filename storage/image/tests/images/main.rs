//! Images, against the tools that define them: umoci, e2fsprogs, skopeo and Docker's registry.
#![allow(clippy::unwrap_used)]

mod conversion;
mod limits;
mod sources;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_image::{DiskSize, Image, Registries};
use aenv_overlaybd::{Layer, Stack};
use tar::{EntryType, Header};
use tempfile::TempDir;

const GIB: u64 = 1 << 30;
/// That of every entry, unless it gives its own.
const MTIME: u64 = 1_700_000_000;

fn try_run(directory: &Path, script: &str) -> Result<Vec<u8>, String> {
    let output = Command::new("sh").args(["-ec", script]).current_dir(directory).output().unwrap();
    let printed = [&output.stdout[..], &output.stderr].concat();
    if output.status.success() { Ok(output.stdout) } else { Err(String::from_utf8_lossy(&printed).into()) }
}

fn run(directory: &Path, script: &str) -> Vec<u8> {
    try_run(directory, script).unwrap_or_else(|printed| panic!("{script}: {printed}"))
}

/// A tar layer, with whatever paths a test likes.
#[derive(Clone, Default, Debug)]
struct Tar(Vec<u8>);

impl Tar {
    fn record(mut self, mut header: Header, contents: &[u8]) -> Self {
        header.set_size(contents.len() as u64);
        header.set_cksum();
        self.0.extend([header.as_bytes(), contents].concat());
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    fn entry(self, kind: EntryType, path: &[u8], contents: &[u8], pax: &[(&str, &[u8])]) -> Self {
        let mut records = Vec::new();
        for (key, value) in [("path", path)].iter().chain(pax) {
            records.extend(
                [format!("{:07} {key}=", key.len() + value.len() + 10).as_bytes(), value, b"\n"].concat(),
            );
        }
        let mut header = Header::new_ustar();
        header.set_entry_type(EntryType::XHeader);
        let this = self.record(header.clone(), &records);
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() { 0o1750 } else { 0o4751 });
        header.set_uid(1000);
        header.set_gid(50);
        header.set_mtime(MTIME);
        header.set_device_major(if kind.is_block_special() { 259 } else { 1 }).unwrap();
        header.set_device_minor(if kind.is_block_special() { 70_000 } else { 3 }).unwrap();
        this.record(header, contents)
    }

    fn file(self, path: impl AsRef<[u8]>, contents: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path.as_ref(), contents.as_ref(), &[])
    }

    fn dir(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path.as_bytes(), b"", &[])
    }

    fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path.as_bytes(), b"", &[("linkpath", target.as_bytes())])
    }

    fn link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path.as_bytes(), b"", &[("linkpath", target.as_bytes())])
    }
}

/// A directory with the OCI layout `layout`, whose image is tagged `app`.
struct Workspace(TempDir);

impl Workspace {
    fn with(layers: &[Tar]) -> Self {
        let this = Self(tempfile::tempdir().unwrap());
        this.run("umoci init --layout layout; umoci new --image layout:app");
        this.run("umoci config --image layout:app --config.env GREETING=hello");
        for layer in layers {
            fs::write(this.path("layer.tar"), [&layer.0[..], &[0; 1024]].concat()).unwrap();
            this.run("umoci raw add-layer --image layout:app layer.tar");
        }
        this
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn run(&self, script: &str) -> Vec<u8> {
        run(self.0.path(), script)
    }

    fn open(&self, name: &str) -> aenv_image::Result<Image> {
        Image::open(&Registries { image_dir: Some(self.0.path().into()), ..Default::default() }, name, None)
    }
}

fn add_layer(
    layers: &mut Vec<Layer>,
    write: impl FnOnce(&Stack, &File) -> aenv_image::Result<()>,
) -> aenv_image::Result<()> {
    let out = tempfile::tempfile().unwrap();
    write(&Stack::new(layers.clone()).unwrap(), &out)?;
    layers.push(Layer::open_plain(out).unwrap());
    Ok(())
}

fn convert(image: &Image, size: DiskSize) -> aenv_image::Result<Vec<Layer>> {
    let mut layers = Vec::new();
    for layer in &image.layers {
        add_layer(&mut layers, |below, out| layer.convert(below, out, 64 * GIB))?;
    }
    add_layer(&mut layers, |below, out| aenv_image::finish_disk(below, size, out))?;
    Ok(layers)
}

/// Writes the disk as a sparse file, which must pass e2fsck without a word.
fn check_disk(layers: &[Layer], path: &Path) {
    let (disk, size) = (File::create(path).unwrap(), layers.last().unwrap().index().virtual_size());
    for layer in layers {
        for extent in layer.index().extents() {
            if let Some(at) = extent.data {
                let mut bytes = vec![0; extent.len as usize];
                layer.lsmt().read_into(&mut bytes, at).unwrap();
                disk.write_all_at(&bytes, extent.offset).unwrap();
            } else {
                let punch = rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
                rustix::fs::fallocate(&disk, punch, extent.offset, extent.len).unwrap();
            }
        }
    }
    disk.set_len(size).unwrap();
    let report = String::from_utf8(run(Path::new("/"), &format!("e2fsck -fn {}", path.display()))).unwrap();
    assert_eq!(report.lines().filter(|line| !line.starts_with("Pass ")).count(), 1, "{report}");
}

/// The bytes that the layers hold.
fn bytes_of(layers: &[Layer]) -> Vec<Vec<u8>> {
    let read = |layer: &Layer| {
        let mut bytes = vec![0; layer.lsmt().size().unwrap() as usize];
        layer.lsmt().read_into(&mut bytes, 0).unwrap();
        bytes
    };
    layers.iter().map(read).collect()
}

fn noise(len: usize) -> Vec<u8> {
    let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(len as u64), step).map(|state| (state >> 56) as u8).take(len).collect()
}
