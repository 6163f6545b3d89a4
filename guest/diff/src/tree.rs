//! The files of a mounted disk. No link is followed, in any part of a path.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::Error;

/// What a path names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link, with its target.
    Link(PathBuf),
    /// A device, a socket or a FIFO: the type bits of its mode, and its device number.
    Other(u32, u64),
}

/// All that counts of a file but its contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// What it is.
    pub kind: Kind,
    /// Its bytes; 0 for a directory.
    pub size: u64,
    /// Its permissions, with the set-ID and sticky bits.
    pub mode: u32,
    /// Its user and group.
    pub owner: (u32, u32),
}

/// A directory that stands for the root. Paths in it are absolute.
#[derive(Clone, Copy)]
pub struct Tree<'a>(pub &'a File);

pub(crate) fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |source| Error::Unreadable { path: path.into(), source }
}

impl Tree<'_> {
    fn open_with(&self, path: &Path, flags: OFlags) -> Result<File, Errno> {
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        rustix::fs::openat2(self.0, path, flags, Mode::empty(), within).map(File::from)
    }

    /// Opens a regular file or a directory.
    pub(crate) fn open(&self, path: &Path) -> Result<File, Error> {
        self.open_with(path, OFlags::RDONLY | OFlags::NONBLOCK)
            .map_err(io::Error::from)
            .map_err(unreadable(path))
    }

    /// What is at `path`, if anything.
    pub fn entry(&self, path: &Path) -> Result<Option<Entry>, Error> {
        let describe = |file: File| {
            let metadata = file.metadata()?;
            let kind = match metadata.file_type() {
                kind if kind.is_file() => Kind::File,
                kind if kind.is_dir() => Kind::Directory,
                kind if kind.is_symlink() => {
                    let target = rustix::fs::readlinkat(&file, "", Vec::new())?;
                    Kind::Link(OsString::from_vec(target.into_bytes()).into())
                }
                _ => Kind::Other(metadata.mode() & !0o7777, metadata.rdev()),
            };
            let size = if kind == Kind::Directory { 0 } else { metadata.len() };
            Ok(Entry { kind, size, mode: metadata.mode() & 0o7777, owner: (metadata.uid(), metadata.gid()) })
        };
        match self.open_with(path, OFlags::PATH) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            opened => opened.map_err(io::Error::from).and_then(describe).map(Some).map_err(unreadable(path)),
        }
    }

    /// The names in a directory.
    pub(crate) fn names(&self, path: &Path) -> Result<Vec<OsString>, Error> {
        let directory = self.open(path)?;
        let list = || -> io::Result<_> {
            let entries = fs::read_dir(format!("/proc/self/fd/{}", directory.as_raw_fd()))?;
            entries.map(|entry| Ok(entry?.file_name())).collect()
        };
        list().map_err(unreadable(path))
    }
}
