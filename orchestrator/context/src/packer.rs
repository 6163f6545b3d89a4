//! Writing files to a tar archive with all that a COPY keeps of them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

/// Linux's limit, for the list of a file's attributes and for each value.
const MAX_XATTR_BYTES: usize = 64 << 10;
/// The others describe the machine that a file is on, as SELinux's labels and macOS's marks do.
const KEPT_XATTRS: [&str; 4] = ["user.", "trusted.", "security.capability", "system.posix_acl_"];

/// Appends a link with its target as it is written, which the `tar` crate would tidy.
pub fn append_link(
    archive: &mut Builder<impl Write>,
    mut header: Header,
    name: &Path,
    target: &Path,
) -> io::Result<()> {
    match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
        Ok(()) => archive.append_data(&mut header, name, io::empty()),
        Err(_) => archive.append_link(&mut header, name, target),
    }
}

/// Appends files with their hard links and extended attributes. Sockets are left out.
pub struct Packer {
    /// The name under which each file with several names came first, by its device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
    buffer: Vec<u8>,
}

impl Default for Packer {
    fn default() -> Self {
        Self { first_names: HashMap::new(), buffer: vec![0; MAX_XATTR_BYTES] }
    }
}

impl Packer {
    /// Appends what is at `path` as `name`. A link is not followed, nor a directory entered.
    pub fn append(&mut self, archive: &mut Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
        let (metadata, mut header) = (fs::symlink_metadata(path)?, Header::new_gnu());
        let kind = metadata.file_type();
        if kind.is_socket() {
            return Ok(());
        }
        header.set_metadata(&metadata);
        header.set_size(0);
        if kind.is_file() && metadata.nlink() > 1 {
            let first =
                self.first_names.entry((metadata.dev(), metadata.ino())).or_insert_with(|| name.into());
            if first != name {
                header.set_entry_type(EntryType::Link);
                return append_link(archive, header, name, first);
            }
        }
        let xattrs = self.xattrs(path);
        archive.append_pax_extensions(xattrs.iter().map(|(key, value)| (&**key, &**value)))?;
        if kind.is_symlink() {
            return append_link(archive, header, name, &fs::read_link(path)?);
        }
        if kind.is_file() {
            // Exactly as many bytes as the header says, even if the file changes meanwhile.
            header.set_size(metadata.len());
            let contents = File::open(path)?.chain(io::repeat(0)).take(metadata.len());
            return archive.append_data(&mut header, name, contents);
        }
        header.set_device_major(rustix::fs::major(metadata.rdev() as _))?;
        header.set_device_minor(rustix::fs::minor(metadata.rdev() as _))?;
        archive.append_data(&mut header, name, io::empty())
    }

    /// As PAX records. A file system may have no attributes at all.
    fn xattrs(&mut self, path: &Path) -> Vec<(String, Vec<u8>)> {
        let length = rustix::fs::llistxattr(path, &mut self.buffer[..]).unwrap_or(0);
        let names = String::from_utf8_lossy(&self.buffer[..length]).into_owned();
        let kept = names.split('\0').filter(|name| KEPT_XATTRS.iter().any(|start| name.starts_with(start)));
        let mut records = Vec::from_iter(kept.filter_map(|name| {
            let length = rustix::fs::lgetxattr(path, name, &mut self.buffer[..]).ok()?;
            Some((format!("SCHILY.xattr.{name}"), self.buffer[..length].to_vec()))
        }));
        records.sort();
        records
    }
}
