//! The emulated node's initramfs, made anew at each start so that it has the current binaries.
//!
//! They were linked against this machine's libraries, which may be newer than the node's. So those
//! come along, and each binary is pointed at them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::MemfdFlags;

use super::Settings;
use crate::cpio::Archive;
use crate::error::{Context, Result};
use crate::images::GuestImages;
use crate::programs::settings_file;
use crate::programs::{self, Linkage};

pub(super) const GUEST_INITRAMFS: &str = "/opt/aenv/initramfs";
pub(super) const OWN_KERNEL: &str = "/opt/aenv/vmlinux";
/// What is below it is copied into the node's root.
const CARRIED: &str = "/opt/aenv/carried";
const BINARIES: &str = "/opt/aenv/bin";
const LIBRARIES: &str = "/opt/aenv/lib";
const LOADER: &str = "/opt/aenv/lib/ld.so";

/// The archive, in a file that has no name.
pub(super) fn initramfs(settings: &Settings, guest: &GuestImages) -> Result<OwnedFd> {
    let mut archive = Archive::with_console();
    archive.file("init", include_bytes!("../../../../../resources/node/early-init"));
    archive.copy("busybox", &settings.images.busybox)?;
    archive.copy_all("modules", &settings.images.boot_modules)?;
    archive.file("/opt/aenv/init", include_bytes!("../../../../../resources/node/init"));
    archive.file("/opt/aenv/fstab", include_bytes!("../../../../../resources/node/fstab"));
    archive.directory("/opt/aenv/images");
    archive.copy(GUEST_INITRAMFS, &guest.initramfs)?;
    if settings.own_kernel {
        archive.copy(OWN_KERNEL, &guest.kernel)?;
    }

    archive.directory(CARRIED);
    if let Some(file) = settings_file() {
        archive.copy(Path::new(CARRIED).join(file.strip_prefix("/").unwrap_or(&file)), &file)?;
    }

    let named =
        |directory: &str, file: &Path| Path::new(directory).join(file.file_name().unwrap_or_default());
    let (mut loader, mut libraries) = (None, BTreeSet::new());
    for binary in programs::all_binaries()? {
        archive.file(named(BINARIES, &binary), &relinked(&binary)?);
        let linkage = Linkage::of(&binary)?;
        loader = loader.or(linkage.loader);
        libraries.extend(linkage.libraries);
    }
    if let Some(loader) = loader {
        archive.copy(LOADER, &loader)?;
    }
    for library in libraries {
        archive.copy(named(LIBRARIES, &library), &library)?;
    }

    let mut file =
        File::from(rustix::fs::memfd_create("initramfs", MemfdFlags::CLOEXEC).context("make a memfd")?);
    file.write_all(&archive.finish()).context("write the node's initramfs")?;
    Ok(file.into())
}

/// A program of this machine, changed to load the libraries that came along.
pub(crate) fn relinked(program: &Path) -> Result<Vec<u8>> {
    let read = |path: &Path| fs::read(path).context(format_args!("read {}", program.display()));
    if Linkage::of(program)?.loader.is_none() {
        return read(program);
    }
    let copy = tempfile::NamedTempFile::new().context("create a temporary file")?;
    programs::run(
        "patchelf",
        &[
            &"--set-interpreter",
            &LOADER,
            &"--force-rpath",
            &"--set-rpath",
            &LIBRARIES,
            &"--output",
            &copy.path(),
            &program,
        ],
    )?;
    read(copy.path())
}
