//! Images that lie in files: an OCI layout as a directory or an archive, or what `docker save` writes.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::error::{Error, Result};
use crate::tar::Archive;

pub enum Files {
    Directory(File),
    Archive(Archive),
}

/// Neither `..` nor a link leads out of `directory`.
fn open_beneath(directory: impl AsFd, path: &str) -> Option<File> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    rustix::fs::openat2(directory, path, flags, Mode::empty(), ResolveFlags::BENEATH).ok().map(File::from)
}

impl Files {
    /// What a client names in the directory that the operator has set aside for that.
    pub fn in_image_dir(image_dir: Option<&Path>, path: &str) -> Result<Self> {
        let unset =
            || Error::Denied("this node has no image directory; `aenv pull` uploads a local image".into());
        let file = open_beneath(File::open(image_dir.ok_or_else(unset)?)?, path)
            .ok_or_else(|| Error::NotFound(format!("the node's image directory has no {path:?}")))?;
        Ok(if file.metadata()?.is_dir() {
            Self::Directory(file)
        } else {
            Self::Archive(Archive::open(file)?)
        })
    }

    pub fn open(&self, path: &str) -> Result<Box<dyn Read + Send>> {
        let missing = || Error::NotFound(format!("the image's files lack {path:.200?}"));
        Ok(match self {
            Self::Directory(directory) => {
                let file = open_beneath(directory, path)
                    .filter(|file| file.metadata().is_ok_and(|file| file.is_file()));
                Box::new(file.ok_or_else(missing)?)
            }
            Self::Archive(archive) => {
                Box::new(archive.read(archive.find(path.as_bytes()).ok_or_else(missing)?))
            }
        })
    }
}
