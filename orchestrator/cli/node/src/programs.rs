//! The programs that a node is made with: Debian's tools, and aenv's own binaries with their libraries.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::error::{Context, Error, Result};

/// A program or file, and the Debian package that has it.
pub(crate) type Requirement = (&'static str, &'static str);

pub(crate) const IMAGE_TOOLS: &[Requirement] = &[
    ("mmdebstrap", "mmdebstrap"),
    ("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring"),
    ("mke2fs", "e2fsprogs"),
    ("depmod", "kmod"),
    ("xz", "xz-utils"),
    ("zstd", "zstd"),
];
/// What making images needs besides, for a user who is not root.
pub(crate) const ROOTLESS_TOOLS: &[Requirement] = &[("fakeroot", "fakeroot"), ("newuidmap", "uidmap")];
pub(crate) const EMULATOR_TOOLS: &[Requirement] =
    &[("qemu-system-x86_64", "qemu-system-x86"), ("patchelf", "patchelf"), ("mke2fs", "e2fsprogs")];

/// Looks in the `sbin` directories too, which are not on an ordinary user's path.
fn find(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    directories.map(|directory| directory.join(name)).find(|candidate| candidate.is_file())
}

pub(crate) fn require(requirements: &[Requirement]) -> Result<()> {
    let missing: Vec<_> =
        requirements.iter().filter(|(name, _)| find(name).is_none()).map(|(_, package)| *package).collect();
    if missing.is_empty() { Ok(()) } else { Err(Error::MissingPackages(missing)) }
}

pub(crate) fn require_image_tools() -> Result<()> {
    let rootless = if rustix::process::geteuid().is_root() { &[] } else { ROOTLESS_TOOLS };
    require(&[IMAGE_TOOLS, rootless].concat())
}

/// Runs a tool to its end and returns what it printed.
pub(crate) fn run(name: &str, arguments: &[&dyn AsRef<OsStr>]) -> Result<String> {
    let program = find(name).unwrap_or_else(|| name.into());
    let output = Command::new(program).args(arguments).output().context(format_args!("run {name}"))?;
    if !output.status.success() {
        let output = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        return Err(Error::Tool { program: name.to_owned(), output });
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub(crate) fn this_program() -> Result<PathBuf> {
    env::current_exe().context("find this program")
}

/// One of aenv's binaries, which all lie in one directory.
pub(crate) fn sibling(name: &str) -> Result<PathBuf> {
    let path = this_program()?.with_file_name(name);
    if path.is_file() { Ok(path) } else { Err(Error::MissingProgram(path)) }
}

/// This program and every `aenv-*` beside it.
pub(crate) fn all_binaries() -> Result<Vec<PathBuf>> {
    let this = this_program()?;
    let mut binaries = files_in(this.parent().unwrap_or(&this))?;
    binaries.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        *path == this || (name.starts_with("aenv-") && !name.contains('.'))
    });
    Ok(binaries)
}

pub(crate) fn files_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let list =
        || fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut files = list().context(format_args!("list {}", directory.display()))?;
    files.retain(|path| path.is_file());
    files.sort();
    Ok(files)
}

/// What a program needs from this machine in order to run on another root file system.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Linkage {
    /// Absent for a static program.
    pub loader: Option<PathBuf>,
    pub libraries: BTreeSet<PathBuf>,
}

impl Linkage {
    pub fn of(program: &Path) -> Result<Self> {
        match run("ldd", &[&program]) {
            Ok(listing) => Ok(Self::parse(&listing)),
            // This is how ldd reports a static program or a script.
            Err(Error::Tool { .. }) => Ok(Self::default()),
            Err(error) => Err(error),
        }
    }

    fn parse(listing: &str) -> Self {
        let mut linkage = Self::default();
        for line in listing.lines() {
            let Some((entry, _address)) = line.trim().rsplit_once(" (") else { continue };
            match entry.split_once(" => ") {
                Some((name, path)) if !name.starts_with('/') => drop(linkage.libraries.insert(path.into())),
                Some((loader, _)) => linkage.loader = Some(loader.into()),
                None if entry.starts_with('/') => linkage.loader = Some(entry.into()),
                None => {}
            }
        }
        linkage
    }
}

/// The file that a server on this machine would read, if there is one.
pub(crate) fn settings_file() -> Option<std::path::PathBuf> {
    fs::canonicalize(std::env::var_os("AENV_CONFIG").unwrap_or("/etc/aenv/aenv.toml".into())).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_test_needs_a_loader_and_libc() {
        let linkage = Linkage::of(&this_program().unwrap()).unwrap();
        assert!(linkage.loader.unwrap().is_file());
        assert!(linkage.libraries.iter().any(|library| library.ends_with("libc.so.6") && library.is_file()));
    }

    #[test]
    fn missing_tools_are_named_by_their_packages() {
        let error = require(&[("sh", "dash"), ("no-such-tool", "its-package")]).unwrap_err();
        assert!(error.to_string().ends_with("apt-get install its-package`"), "{error}");
    }
}
