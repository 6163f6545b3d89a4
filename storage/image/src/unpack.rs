//! Applying an OCI layer to a file system.
//!
//! Paths and links are resolved inside the image's own tables. None is ever given to the host.

use std::fs::File;
use std::io::Read;

use aenv_overlaybd::Stack;
use tar::EntryType;

use crate::error::{Result, invalid};
use crate::ext4::{Attributes, Child, Content, FileSystem, FileType, ROOT_INODE};
use crate::tar::{Member, Reader, clean_path};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const MAX_LINKS_FOLLOWED: u32 = 40;

/// Writes to `out` the layer that applies the tar stream `changes` to the files in `below`.
///
/// `below` holds earlier results of this function. All together may take `max_bytes` of a disk.
pub fn apply_layer(below: &Stack, changes: impl Read, out: &File, max_bytes: u64) -> Result<()> {
    let (mut files, mut reader) = (FileSystem::open(below, out, max_bytes)?, Reader::new(changes));
    while let Some(member) = reader.next()? {
        apply(&mut files, &member, &mut reader).map_err(|error| error.within(member.name()))?;
    }
    files.commit()
}

fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter().rposition(|byte| *byte == b'/').map_or((b"", path), |at| (&path[..at], &path[at + 1..]))
}

fn apply(files: &mut FileSystem, member: &Member, contents: &mut dyn Read) -> Result<()> {
    let ((parent, name), attributes) = (split(&member.path), &member.attributes);
    if name.is_empty() {
        return if member.kind.is_dir() { files.describe(ROOT_INODE, attributes) } else { Ok(()) };
    }
    if let Some(hidden) = name.strip_prefix(WHITEOUT) {
        let Some(parent) = walk(files, parent, false)? else { return Ok(()) };
        return hide(files, parent, (name != OPAQUE).then_some(hidden));
    }
    let parent = walk(files, parent, true)?.ok_or_else(|| invalid("it is under what is not a directory"))?;
    let (major, minor) = member.device;
    let content = match member.kind {
        EntryType::Regular => Content::File(member.size, contents),
        EntryType::Directory => match files.directory(parent)?.children.get_mut(name) {
            Some(Child { inode, kind: FileType::Directory, is_fresh }) => {
                *is_fresh = true;
                let inode = *inode;
                return files.describe(inode, attributes);
            }
            _ => Content::Directory,
        },
        EntryType::Symlink => {
            let attributes = Attributes { mode: 0o777, ..attributes.clone() };
            return files.create(parent, name, Content::Symlink(&member.target), &attributes).map(drop);
        }
        EntryType::Link => {
            let missing =
                || invalid(format!("it links to /{}, which is missing", member.target.escape_ascii()));
            let target = clean_path(&member.target);
            let directory = walk(files, split(&target).0, false)?.ok_or_else(missing)?;
            let file = *files.directory(directory)?.children.get(split(&target).1).ok_or_else(missing)?;
            return files.link(parent, name, file);
        }
        EntryType::Char => Content::Special(FileType::CharDevice, major, minor),
        EntryType::Block => Content::Special(FileType::BlockDevice, major, minor),
        EntryType::Fifo => Content::Special(FileType::Fifo, 0, 0),
        other => return Err(invalid(format!("its type, {:?}, is not a file's", other.as_byte() as char))),
    };
    files.create(parent, name, content, attributes).map(drop)
}

/// The directory at `path`. With `will_add`, it and those above it are made if they are missing, and
/// count as this layer's.
fn walk(files: &mut FileSystem, path: &[u8], will_add: bool) -> Result<Option<u32>> {
    let names = |path: &[u8]| path.rsplit(|byte| *byte == b'/').map(<[u8]>::to_vec).collect::<Vec<_>>();
    let (mut here, mut ahead, mut links) = (ROOT_INODE, names(path), 0);
    while let Some(name) = ahead.pop() {
        let directory = files.directory(here)?;
        here = match (&name[..], directory.children.get_mut(&name)) {
            (b"" | b".", _) => here,
            (b"..", _) => directory.parent,
            (_, Some(Child { inode, kind: FileType::Directory, is_fresh })) => {
                *is_fresh |= will_add;
                *inode
            }
            (_, Some(&mut Child { inode, kind: FileType::Symlink, .. })) => {
                links += 1;
                if links > MAX_LINKS_FOLLOWED {
                    return Err(invalid(format!(
                        "its path has too many symbolic links: over {MAX_LINKS_FOLLOWED}"
                    )));
                }
                let target = files.target(inode)?;
                ahead.extend(names(&target));
                if target.starts_with(b"/") { ROOT_INODE } else { here }
            }
            (_, None) if will_add => files.create(
                here,
                &name,
                Content::Directory,
                &Attributes { mode: 0o755, ..Default::default() },
            )?,
            _ => return Ok(None),
        };
    }
    Ok(Some(here))
}

/// Removes what lower layers have at `name`, or at every name. This layer's own files stay, wherever in
/// the archive the whiteout stands.
fn hide(files: &mut FileSystem, parent: u32, name: Option<&[u8]>) -> Result<()> {
    let mut pending = vec![(parent, name)];
    while let Some((parent, name)) = pending.pop() {
        let directory = files.directory(parent)?;
        // Or many whiteouts of one directory would each go through all its files.
        if directory.is_opaque {
            continue;
        }
        directory.is_opaque = name.is_none();
        let children = &directory.children;
        let chosen: Vec<_> = match name {
            Some(name) => Vec::from_iter(children.get(name).map(|child| (name.to_vec(), *child))),
            None => children.clone().into_iter().collect(),
        };
        for (name, child) in chosen {
            if !child.is_fresh {
                files.remove(parent, &name)?;
            } else if child.kind == FileType::Directory {
                pending.push((child.inode, None));
            }
        }
    }
    Ok(())
}
