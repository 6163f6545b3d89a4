//! `/build/copy`: merging an archive into the disk, by Docker's rules or by E2B's.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use aenv_guest_protocol::build::XATTR_PREFIX;
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use tar::{Entry, EntryType};

use super::{account, resolve};
use crate::accounts::Accounts;
use crate::error::{AtPath, Code, Result};
use crate::http::Query;
use crate::identity::Caller;

/// A user's ID and a group's.
type Owner = (u32, u32);

/// Where an archive's entries go, and how.
pub struct Destination {
    path: PathBuf,
    /// Whether the archive is one file, and `path` its new name unless a directory is there.
    may_rename: bool,
    /// With none, the archive's owners stay.
    owner: Option<Owner>,
    /// That of the directories that are made on the way.
    directory_mode: u32,
    /// As in E2B: a directory that exists keeps its owner and mode.
    keeps_directories: bool,
    /// As with `--link`: the result is what a layer with these files would give, so no link is followed.
    is_layer: bool,
}

impl Destination {
    pub fn new(query: &Query, caller: &Caller) -> Result<Self> {
        let (path, has) = (query.get("path").unwrap_or_default(), |name| query.get(name).is_some());
        let owner = match query.get("owner") {
            None => None,
            Some("-") => Some((caller.account.uid, caller.account.gid)),
            Some(name) if has("e2b") => Some(account(name).map(|account| (account.uid, account.gid))?),
            Some(name) => Some(docker_owner(name)),
        };
        Ok(Self {
            path: caller.resolve(path),
            may_rename: has("single") && !path.ends_with('/'),
            owner,
            directory_mode: query
                .get("mode")
                .and_then(|mode| u32::from_str_radix(mode, 8).ok())
                .unwrap_or(0o755),
            keeps_directories: has("e2b"),
            is_layer: has("link"),
        })
    }

    pub fn unpack(&self, archive: impl Read) -> Result<()> {
        let top = if self.is_layer { self.path.clone() } else { resolve(Path::new("/"), &self.path)? };
        let renames = self.may_rename && top.parent().is_some() && (self.is_layer || !top.is_dir());
        self.make_directories(top.parent().filter(|_| renames).unwrap_or(&top), self.is_layer)?;
        let place = |name: &Path| {
            let names = name.components().filter(|part| matches!(part, Component::Normal(_)));
            if renames { top.clone() } else { top.join(PathBuf::from_iter(names)) }
        };
        let mut directories = Vec::new();
        for entry in tar::Archive::new(archive).entries()? {
            let mut entry = entry?;
            let (path, kind) = (place(&entry.path()?), entry.header().entry_type());
            // An archive that ADD unpacks may have no entries for its directories.
            self.make_directories(path.parent().unwrap_or(&path), false)?;
            if kind.is_dir() && self.is_directory(&path) {
                if self.keeps_directories || path.is_symlink() {
                    continue;
                }
            } else {
                self.clear(&path)?;
                if kind.is_hard_link() {
                    fs::hard_link(place(&entry.link_name()?.unwrap_or_default()), &path).at(&path)?;
                    continue;
                }
                create(&mut entry, &path).at(&path)?;
            }
            self.describe(&mut entry, &path).at(&path)?;
            if kind.is_dir() {
                directories.push((path, entry.header().mtime()?));
            } else {
                set_time(&path, entry.header().mtime()?)?;
            }
        }
        directories.iter().try_for_each(|(path, time)| set_time(path, *time))
    }

    fn is_directory(&self, path: &Path) -> bool {
        path.is_dir() && !(self.is_layer && path.is_symlink())
    }

    /// With `anew`, those that exist get the owner and the mode too.
    fn make_directories(&self, path: &Path, anew: bool) -> Result<()> {
        let is_due = |path: &&Path| path.parent().is_some() && (anew || !path.is_dir());
        let (uid, gid) = self.owner.unwrap_or_default();
        for directory in Vec::from_iter(path.ancestors().take_while(is_due)).into_iter().rev() {
            if !self.is_directory(directory) {
                if self.is_layer {
                    self.clear(directory)?;
                }
                fs::create_dir(directory).at(directory)?;
            }
            lchown(directory, Some(uid), Some(gid)).at(directory)?;
            fs::set_permissions(directory, Permissions::from_mode(self.directory_mode)).at(directory)?;
        }
        Ok(())
    }

    fn clear(&self, path: &Path) -> Result<()> {
        match path.symlink_metadata() {
            Ok(old) if old.is_dir() && self.is_layer => fs::remove_dir_all(path).at(path),
            Ok(old) if old.is_dir() => Err(Code::InvalidArgument
                .because(format_args!("cannot replace the directory '{}' with a file", path.display()))),
            Ok(_) => fs::remove_file(path).at(path),
            Err(_) => Ok(()),
        }
    }

    /// The owner comes first, since changing it clears the set-ID bits and capabilities.
    fn describe(&self, entry: &mut Entry<impl Read>, path: &Path) -> io::Result<()> {
        let header = entry.header();
        let (uid, gid) = self.owner.unwrap_or((header.uid()? as u32, header.gid()? as u32));
        lchown(path, Some(uid), Some(gid))?;
        if !header.entry_type().is_symlink() {
            fs::set_permissions(path, Permissions::from_mode(header.mode()?))?;
        }
        for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
            if let Some(name) = record.key_bytes().strip_prefix(XATTR_PREFIX.as_bytes()) {
                let value = BASE64_STANDARD.decode(record.value_bytes()).map_err(io::Error::other)?;
                // Docker too passes over those that the file system refuses.
                let _ = rustix::fs::lsetxattr(path, OsStr::from_bytes(name), &value, XattrFlags::empty());
            }
        }
        Ok(())
    }
}

/// As BuildKit reads `--chown`: a number alone is the group too, and a name that the image lacks is root.
fn docker_owner(text: &str) -> Owner {
    let (accounts, (user, group)) = (Accounts::load(), text.split_once(':').unwrap_or((text, "")));
    let named = || accounts.find(user).map(|account| (account.uid, account.gid)).unwrap_or_default();
    let (uid, gid) = user.parse().map_or_else(|_| named(), |id| (id, id));
    (uid, accounts.find(&format!("root:{group}")).map_or(gid, |account| account.gid))
}

fn create(entry: &mut Entry<impl Read>, path: &Path) -> io::Result<()> {
    let header = entry.header();
    let node = |kind| {
        let (major, minor) = (header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0));
        Ok(rustix::fs::mknodat(CWD, path, kind, Mode::empty(), rustix::fs::makedev(major, minor))?)
    };
    match header.entry_type() {
        EntryType::Directory => fs::create_dir(path),
        EntryType::Symlink => symlink(entry.link_name()?.unwrap_or_default(), path),
        EntryType::Fifo => node(FileType::Fifo),
        EntryType::Char => node(FileType::CharacterDevice),
        EntryType::Block => node(FileType::BlockDevice),
        _ => {
            let mut file = io::BufWriter::with_capacity(128 << 10, File::create_new(path)?);
            io::copy(entry, &mut file).and_then(|_| io::Write::flush(&mut file))
        }
    }
}

fn set_time(path: &Path, seconds: u64) -> Result<()> {
    let time = Timespec { tv_sec: seconds as i64, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).at(path)
}
