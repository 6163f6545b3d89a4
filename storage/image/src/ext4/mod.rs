//! An ext4 file system that is edited a layer at a time, with no kernel involved.
//!
//! A layer holds the blocks that its edits changed, and nothing else, so images with the same lower
//! layers share them whole. Only layers that this module wrote are ever read back. One last, small layer
//! gives the stack its size and a journal.

mod blocks;
mod directory;
mod groups;
mod inode;
mod layout;
mod xattr;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;

use aenv_overlaybd::Stack;

use self::blocks::Blocks;
pub(crate) use self::directory::Child;
use self::directory::Directory;
use self::groups::Groups;
pub use self::inode::Attributes;
pub(crate) use self::inode::FileType;
use self::inode::{ENTRIES_IN_BLOCK, ENTRIES_IN_INODE, Extent, INLINE_TARGET_BYTES, Inode};
pub(crate) use self::layout::ROOT_INODE;
use self::layout::*;
use crate::error::{Result, invalid};

/// The size of the largest disk.
pub const MAX_DISK_BYTES: u64 = bytes_of(MAX_GROUPS * GROUP_BLOCKS);
/// The size that layers state until the last gives the real one. It is no disk's, which is how
/// compaction knows to leave them alone.
pub const UNSIZED_BYTES: u64 = 2 * MAX_DISK_BYTES;
const JOURNAL_BLOCKS: Range<u32> = 1024..16384;
const MAX_LINKS: u16 = 65000;
/// Bounds the memory of the directories that one layer goes through. Hard links take no inodes.
const MAX_NAMES: usize = 8 << 20;
const CHUNK_BLOCKS: usize = 64;

/// How large a disk is to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskSize {
    /// So many bytes.
    Exactly(u64),
    /// As many as its contents need, with so many to spare.
    Spare(u64),
}

/// What a new file is.
pub(crate) enum Content<'a> {
    File(u64, &'a mut dyn Read),
    Directory,
    Symlink(&'a [u8]),
    /// A device with its major and minor number, or a FIFO.
    Special(FileType, u32, u32),
}

pub(crate) struct FileSystem<'a> {
    disk: Blocks<'a>,
    groups: Groups,
    /// Those that have changed.
    inodes: BTreeMap<u32, Inode>,
    /// Those that have been looked at.
    directories: BTreeMap<u32, Directory>,
    /// How many names have been read into those, or added.
    names: usize,
    buffer: Vec<u8>,
}

impl<'a> FileSystem<'a> {
    /// Edits what `below` holds, which may be nothing yet, into the layer `out`.
    pub fn open(below: &'a Stack, out: &'a File, max_bytes: u64) -> Result<Self> {
        let disk = Blocks::new(below, out)?;
        let groups = Groups::read(&disk, (max_bytes.min(MAX_DISK_BYTES) / bytes_of(1)) as u32)?;
        let (inodes, directories) = Default::default();
        let mut this =
            Self { disk, groups, inodes, directories, names: 0, buffer: vec![0; CHUNK_BLOCKS * BLOCK_BYTES] };
        if below.virtual_size() == 0 {
            this.inodes.insert(ROOT_INODE, Inode::new(FileType::Directory));
            this.add_directory(ROOT_INODE, ROOT_INODE);
            this.describe(ROOT_INODE, &Attributes { mode: 0o755, ..Default::default() })?;
        }
        Ok(this)
    }

    fn inode(&self, number: u32) -> Result<Inode> {
        if let Some(inode) = self.inodes.get(&number) {
            return Ok(inode.clone());
        }
        if !(1..=MAX_GROUPS * GROUP_INODES).contains(&number) {
            return Err(invalid("a directory in a converted layer is damaged"));
        }
        let (block, at) = inode_place(number);
        let mut inode = Inode::FREE;
        inode.0.copy_from_slice(&self.disk.read(block)?[at..at + INODE_BYTES]);
        Ok(inode)
    }

    /// The blocks of an inode's contents, in order, and those of its map.
    fn blocks_of(&mut self, inode: &Inode) -> Result<[Vec<Range<u32>>; 2]> {
        match inode.has_extents().then(|| inode::decode_node(inode.map())) {
            None => Ok(Default::default()),
            Some((true, contents)) => Ok([contents, Vec::new()]),
            Some((false, leaves)) => {
                let mut contents = Vec::new();
                for leaf in &leaves {
                    contents.extend(inode::decode_node(&self.disk.read_back(leaf.start)?).1);
                }
                Ok([contents, leaves])
            }
        }
    }

    fn free_contents(&mut self, inode: &mut Inode) -> Result<()> {
        for blocks in self.blocks_of(inode)?.into_iter().flatten() {
            inode.count_blocks(-(blocks.len() as i32));
            self.groups.free_blocks(blocks);
        }
        Ok(())
    }

    fn write_contents(&mut self, inode: &mut Inode, size: u64, contents: &mut dyn Read) -> Result<()> {
        let (mut extents, mut done) = (Vec::new(), 0);
        while done < size {
            let blocks = self.groups.take_blocks((size - done).div_ceil(bytes_of(1)))?;
            inode.count_blocks(blocks.len() as i32);
            extents.push(Extent { logical: (done / bytes_of(1)) as u32, blocks: blocks.clone() });
            for first in blocks.clone().step_by(CHUNK_BLOCKS) {
                let chunk = &mut self.buffer[..CHUNK_BLOCKS.min((blocks.end - first) as usize) * BLOCK_BYTES];
                let len = (size - done).min(chunk.len() as u64);
                contents.read_exact(&mut chunk[..len as usize])?;
                chunk[len as usize..].fill(0);
                self.disk.write(first, chunk)?;
                done += len;
            }
        }
        inode.set_size(size);
        if extents.len() <= ENTRIES_IN_INODE {
            inode.set_extents(0, &extents);
            return Ok(());
        }
        if extents.len() > ENTRIES_IN_INODE * ENTRIES_IN_BLOCK {
            return Err(invalid("it is larger than 160 GiB"));
        }
        let mut leaves = Vec::new();
        for entries in extents.chunks(ENTRIES_IN_BLOCK) {
            let blocks = self.groups.take_blocks(1)?;
            self.disk.write(blocks.start, &inode::encode_node(0, ENTRIES_IN_BLOCK, entries))?;
            leaves.push(Extent { logical: entries[0].logical, blocks });
        }
        inode.count_blocks(leaves.len() as i32);
        inode.set_extents(1, &leaves);
        Ok(())
    }

    fn add_directory(&mut self, number: u32, parent: u32) {
        self.directories.insert(number, Directory { parent, is_changed: true, ..Default::default() });
    }

    pub fn directory(&mut self, number: u32) -> Result<&mut Directory> {
        let mut read = Directory::default();
        if !self.directories.contains_key(&number) {
            let [contents, _] = self.blocks_of(&self.inode(number)?)?;
            for block in contents.into_iter().flatten() {
                read.decode(&self.disk.read(block)?)?;
            }
            self.names += read.children.len();
        }
        if self.names > MAX_NAMES {
            return Err(invalid(format!("the layer's directories have more than {MAX_NAMES} names")));
        }
        Ok(self.directories.entry(number).or_insert(read))
    }

    /// A symbolic link's target.
    pub fn target(&mut self, number: u32) -> Result<Vec<u8>> {
        let inode = self.inode(number)?;
        let mut target = match self.blocks_of(&inode)?[0].first() {
            Some(blocks) => self.disk.read_back(blocks.start)?.to_vec(),
            None => inode.map().to_vec(),
        };
        target.truncate(inode.size() as usize);
        Ok(target)
    }

    /// Replaces all of a file's attributes.
    pub fn describe(&mut self, number: u32, attributes: &Attributes) -> Result<()> {
        let mut inode = self.inode(number)?;
        inode.describe(attributes);
        inode.xattr_block().inspect(|old| self.groups.free_blocks(*old..old.saturating_add(1)));
        inode.set_xattr_block(None);
        if let Some(block) = xattr::encode(&attributes.xattrs)? {
            let place = self.groups.take_blocks(1)?.start;
            self.disk.write(place, &block)?;
            inode.set_xattr_block(Some(place));
        }
        self.inodes.insert(number, inode);
        Ok(())
    }

    /// Makes a file, in place of whatever has its name.
    pub fn create(
        &mut self,
        parent: u32,
        name: &[u8],
        content: Content,
        attributes: &Attributes,
    ) -> Result<u32> {
        let kind = match content {
            Content::File(..) => FileType::File,
            Content::Directory => FileType::Directory,
            Content::Symlink(_) => FileType::Symlink,
            Content::Special(kind, ..) => kind,
        };
        let (number, mut inode) = (self.groups.take_inode(kind == FileType::Directory)?, Inode::new(kind));
        match content {
            Content::File(size, contents) => self.write_contents(&mut inode, size, contents)?,
            Content::Directory => self.add_directory(number, parent),
            Content::Symlink(target) if !(1..BLOCK_BYTES).contains(&target.len()) || target.contains(&0) => {
                return Err(invalid("its target is empty, too long, or has a NUL in it"));
            }
            Content::Symlink(target) if target.len() < INLINE_TARGET_BYTES => {
                inode.set_map(target);
                inode.set_size(target.len() as u64);
            }
            Content::Symlink(mut target) => {
                self.write_contents(&mut inode, target.len() as u64, &mut target)?
            }
            Content::Special(_, major, minor) => inode.set_device(major, minor),
        }
        self.inodes.insert(number, inode);
        self.describe(number, attributes)?;
        self.name(parent, name, Child { inode: number, kind, is_fresh: true })?;
        Ok(number)
    }

    /// Gives a file another name, in place of whatever has that.
    pub fn link(&mut self, parent: u32, name: &[u8], file: Child) -> Result<()> {
        let mut inode = self.inode(file.inode)?;
        if file.kind == FileType::Directory || inode.links() >= MAX_LINKS {
            return Err(invalid(format!("it is a hard link to a directory, or one of over {MAX_LINKS}")));
        }
        inode.set_links(inode.links() + 1);
        self.inodes.insert(file.inode, inode);
        self.name(parent, name, Child { is_fresh: true, ..file })
    }

    fn name(&mut self, parent: u32, name: &[u8], child: Child) -> Result<()> {
        if name.len() > u8::MAX.into() || name.contains(&0) {
            return Err(invalid("a name in it is longer than 255 bytes, or has a NUL in it"));
        }
        self.remove(parent, name)?;
        self.names += 1;
        let directory = self.directory(parent)?;
        directory.children.insert(name.into(), child);
        directory.is_changed = true;
        Ok(())
    }

    /// Removes a name, if it is there, and all that is under it.
    pub fn remove(&mut self, parent: u32, name: &[u8]) -> Result<()> {
        let directory = self.directory(parent)?;
        let mut doomed = Vec::from_iter(directory.children.remove(name));
        directory.is_changed |= !doomed.is_empty();
        while let Some(Child { inode: number, kind, .. }) = doomed.pop() {
            let (mut inode, is_directory) = (self.inode(number)?, kind == FileType::Directory);
            if is_directory {
                doomed.extend(self.directory(number)?.children.values().copied());
                self.directories.remove(&number);
            } else if inode.links() > 1 {
                inode.set_links(inode.links() - 1);
                self.inodes.insert(number, inode);
                continue;
            }
            self.free_contents(&mut inode)?;
            inode.xattr_block().inspect(|block| self.groups.free_blocks(*block..block.saturating_add(1)));
            self.groups.mark_inode(number, is_directory, false);
            self.inodes.insert(number, Inode::FREE);
        }
        Ok(())
    }

    fn write_directories(&mut self) -> Result<()> {
        // e2fsck insists on it.
        match self.directory(ROOT_INODE)?.children.get(&b"lost+found"[..]) {
            Some(Child { kind: FileType::Directory, .. }) => {}
            Some(_) => return Err(invalid("/lost+found: on ext4 it has to be a directory")),
            None => {
                let private = Attributes { mode: 0o700, ..Default::default() };
                self.create(ROOT_INODE, b"lost+found", Content::Directory, &private)?;
            }
        }
        for (number, directory) in std::mem::take(&mut self.directories) {
            if !directory.is_changed {
                continue;
            }
            let (mut inode, blocks) = (self.inode(number)?, directory.encode(number)?);
            self.free_contents(&mut inode)?;
            self.write_contents(&mut inode, bytes_of(blocks.len() as u32), &mut blocks.as_flattened())?;
            inode.set_indexed(blocks.len() > 1);
            let links =
                2 + directory.children.values().filter(|child| child.kind == FileType::Directory).count();
            inode.set_links(if links > MAX_LINKS.into() { 1 } else { links as u16 });
            self.inodes.insert(number, inode);
        }
        Ok(())
    }

    fn seal(mut self, blocks: u32, virtual_size: u64) -> Result<()> {
        let mut inodes = self.inodes.iter().map(|(number, inode)| (inode_place(*number), inode)).peekable();
        while let Some(&((number, _), _)) = inodes.peek() {
            let mut block = self.disk.read(number)?;
            while let Some(((_, at), inode)) = inodes.next_if(|((next, _), _)| *next == number) {
                block.put(at, &inode.0);
            }
            self.disk.write(number, &block)?;
        }
        self.groups.write(&mut self.disk, blocks, self.inodes.get(&JOURNAL_INODE))?;
        self.disk.seal(virtual_size)
    }

    /// Finishes a layer that others will lie on.
    pub fn commit(mut self) -> Result<()> {
        self.write_directories()?;
        let blocks = self.groups.whole_groups();
        self.seal(blocks, UNSIZED_BYTES)
    }

    /// Finishes the last layer.
    pub fn finish(mut self, size: DiskSize) -> Result<()> {
        self.write_directories()?;
        let bytes = match size {
            DiskSize::Exactly(bytes) => bytes,
            DiskSize::Spare(bytes) => {
                // Inode tables take a 64th of what is added.
                let used = bytes_of(self.groups.least_blocks() + JOURNAL_BLOCKS.end + GROUP_BLOCKS / 16);
                used.saturating_add(bytes)
                    .saturating_add(bytes / 60)
                    .min(UNSIZED_BYTES)
                    .next_multiple_of(1 << 20)
            }
        };
        if bytes > MAX_DISK_BYTES || bytes % bytes_of(1) != 0 {
            return Err(invalid(format!("a disk has at most {} GiB, in whole blocks", MAX_DISK_BYTES >> 30)));
        }
        let blocks = (bytes / bytes_of(1)) as u32;
        self.add_journal((blocks / 32).clamp(JOURNAL_BLOCKS.start, JOURNAL_BLOCKS.end))?;
        if self.groups.least_blocks() > blocks {
            let needed = bytes_of(self.groups.least_blocks()).div_ceil(1 << 20);
            return Err(invalid(format!(
                "a disk of {} MiB is too small: it takes about {needed} MiB",
                bytes >> 20
            )));
        }
        self.seal(blocks, bytes)
    }

    fn add_journal(&mut self, blocks: u32) -> Result<()> {
        // Its magic number and version; its block size, length, first block of the log and first transaction.
        let mut header = [0xC03B_3998, 4, 0, BLOCK_BYTES as u32, blocks, 1, 1].map(u32::to_be_bytes).concat();
        header.resize(48, 0);
        header.extend([&UUID[..], &1u32.to_be_bytes()].concat());
        let mut inode = Inode::new(FileType::File);
        inode.describe(&Attributes { mode: 0o600, ..Default::default() });
        self.write_contents(&mut inode, bytes_of(blocks), &mut header.as_slice().chain(io::repeat(0)))?;
        self.inodes.insert(JOURNAL_INODE, inode);
        Ok(())
    }
}

/// Writes to `out` the layer that makes a disk of the layers from [`apply_layer`](crate::apply_layer).
pub fn finish_disk(below: &Stack, size: DiskSize, out: &File) -> Result<()> {
    FileSystem::open(below, out, MAX_DISK_BYTES)?.finish(size)
}

/// Writes to `out` the one layer of an empty disk, to whose root all may write.
pub fn empty_disk(bytes: u64, out: &File) -> Result<()> {
    let nothing = Stack::new(Vec::new())?;
    let mut files = FileSystem::open(&nothing, out, MAX_DISK_BYTES)?;
    files.describe(ROOT_INODE, &Attributes { mode: 0o777, ..Default::default() })?;
    files.finish(DiskSize::Exactly(bytes))
}
