//! A file as the Filesystem service describes it, and the metadata that clients attach to it.
//!
//! A link has the type and mode of its target. `isSymlink` is never sent: with it the SDKs report a
//! link to a directory as no directory, and `symlinkTarget` tells links apart already.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use rustix::buffer::{SpareCapacity, spare_capacity};
use rustix::fs::{FileType, XattrFlags};
use serde::Serialize;

use crate::accounts::Accounts;
use crate::error::{AtPath, Result};

const ATTRIBUTE_PREFIX: &str = "user.e2b.";
/// All of a file's attributes share one block of ext4.
const MAX_ATTRIBUTE_BYTES: usize = 4096;
/// The end of the year 9999, past which RFC 3339 has no dates.
pub const LAST_TIME: Duration = Duration::from_secs(253_402_300_799);

pub type Metadata = BTreeMap<String, String>;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    name: String,
    r#type: &'static str,
    path: String,
    /// proto3's JSON writes 64-bit numbers as strings.
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    metadata: Metadata,
}

impl Entry {
    pub fn of(path: &Path, accounts: &Accounts) -> Result<Self> {
        let own = fs::symlink_metadata(path).at(path)?;
        let target = own.is_symlink().then(|| {
            fs::canonicalize(path)
                .unwrap_or_else(|_| path.with_file_name(fs::read_link(path).unwrap_or_default()))
        });
        let followed = target.as_ref().and_then(|target| fs::metadata(target).ok());
        let described = followed.as_ref().unwrap_or(&own);
        let modified = own.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let modified = UNIX_EPOCH + modified.unwrap_or_default().min(LAST_TIME);
        Ok(Self {
            name: name_of(path),
            r#type: match FileType::from_raw_mode(described.mode()) {
                FileType::Directory => "FILE_TYPE_DIRECTORY",
                FileType::Symlink => "FILE_TYPE_SYMLINK",
                _ => "FILE_TYPE_FILE",
            },
            path: path.to_string_lossy().into(),
            size: own.len().to_string(),
            mode: described.mode() & 0o777,
            permissions: permissions(own.mode()),
            owner: accounts.user_name(own.uid()),
            group: accounts.group_name(own.gid()),
            modified_time: humantime::format_rfc3339_nanos(modified).to_string(),
            symlink_target: target.map(|target| target.to_string_lossy().into()),
            metadata: read_metadata(path),
        })
    }
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into()
}

/// With the type letters of Go's `fs.FileMode`, as envd sends them.
fn permissions(mode: u32) -> String {
    let kind = match FileType::from_raw_mode(mode) {
        FileType::Directory => "d",
        FileType::Symlink => "L",
        FileType::Fifo => "p",
        FileType::Socket => "S",
        FileType::BlockDevice => "D",
        FileType::CharacterDevice => "Dc",
        FileType::RegularFile | FileType::Unknown => "-",
    };
    let bits = "rwxrwxrwx"
        .chars()
        .enumerate()
        .map(|(index, letter)| if mode & (0o400 >> index) != 0 { letter } else { '-' });
    kind.chars().chain(bits).collect()
}

/// Nothing, where the file system has no attributes.
fn attribute_bytes(read: impl Fn(SpareCapacity<'_, u8>) -> rustix::io::Result<usize>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(MAX_ATTRIBUTE_BYTES);
    read(spare_capacity(&mut bytes)).map(|_| bytes).unwrap_or_default()
}

fn our_attributes(list: &[u8]) -> impl Iterator<Item = &str> {
    let names = list.split(|byte| *byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter(|name| name.starts_with(ATTRIBUTE_PREFIX))
}

fn read_metadata(path: &Path) -> Metadata {
    let list = attribute_bytes(|buffer| rustix::fs::listxattr(path, buffer));
    let pair = |name: &str| {
        let value = attribute_bytes(|buffer| rustix::fs::getxattr(path, name, buffer));
        (name[ATTRIBUTE_PREFIX.len()..].to_owned(), String::from_utf8_lossy(&value).into_owned())
    };
    our_attributes(&list).map(pair).collect()
}

pub fn replace_metadata(file: &File, metadata: &Metadata) -> rustix::io::Result<()> {
    for name in our_attributes(&attribute_bytes(|buffer| rustix::fs::flistxattr(file, buffer))) {
        rustix::fs::fremovexattr(file, name)?;
    }
    for (key, value) in metadata {
        rustix::fs::fsetxattr(
            file,
            format!("{ATTRIBUTE_PREFIX}{key}"),
            value.as_bytes(),
            XattrFlags::empty(),
        )?;
    }
    Ok(())
}
