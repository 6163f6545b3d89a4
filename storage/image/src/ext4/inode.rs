//! One inode, and the extents that map its blocks.

use std::ops::{Range, RangeInclusive};

use super::layout::{BLOCK_BYTES, Block, Fields, FieldsMut, INODE_BYTES};

const MAP: Range<usize> = 40..100;
const HAS_INDEX: u32 = 0x1000;
const HAS_EXTENTS: u32 = 0x8_0000;
const EXTENT_MAGIC: u16 = 0xF30A;
/// The size of a node's header, and of each of its entries.
const ENTRY_BYTES: usize = 12;
const SECTORS_PER_BLOCK: u32 = 8;
/// From 1901 to 2310. An inode can hold later times, but e2fsck takes some of those for damage.
const TIMES: RangeInclusive<i64> = i32::MIN as i64..=(2 << 32) + i32::MAX as i64;

pub const ENTRIES_IN_INODE: usize = 4;
pub const ENTRIES_IN_BLOCK: usize = BLOCK_BYTES / ENTRY_BYTES - 1;
/// A shorter link's target is kept in its inode.
pub const INLINE_TARGET_BYTES: usize = MAP.end - MAP.start;

/// The values are those of a directory's entries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FileType {
    File = 1,
    Directory = 2,
    CharDevice = 3,
    BlockDevice = 4,
    Fifo = 5,
    Symlink = 7,
}

impl FileType {
    pub fn from_code(code: u8) -> Option<Self> {
        use FileType::*;
        [File, Directory, CharDevice, BlockDevice, Fifo, Symlink].into_iter().find(|kind| *kind as u8 == code)
    }

    fn mode(self) -> u16 {
        match self {
            Self::File => 0o100_000,
            Self::Directory => 0o040_000,
            Self::CharDevice => 0o020_000,
            Self::BlockDevice => 0o060_000,
            Self::Fifo => 0o010_000,
            Self::Symlink => 0o120_000,
        }
    }
}

/// What a file has besides its name and its contents.
#[derive(Clone, Debug, Default)]
pub struct Attributes {
    /// Its permission bits.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was changed: seconds since the Unix epoch, and nanoseconds.
    pub mtime: (i64, u32),
    /// Its extended attributes' names and values.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone)]
pub struct Inode(pub [u8; INODE_BYTES]);

impl Inode {
    pub const FREE: Inode = Inode([0; _]);

    pub fn new(kind: FileType) -> Self {
        let mut inode = Self::FREE;
        inode.0.put_u16(0, kind.mode());
        inode.0.put_u16(128, 32);
        inode.set_links(1);
        inode
    }

    /// Sets all but the extended attributes.
    pub fn describe(&mut self, Attributes { mode, uid, gid, mtime: (seconds, nanos), .. }: &Attributes) {
        self.0.put_u16(0, self.0.u16_at(0) & !0o7777 | (mode & 0o7777) as u16);
        for (low, high, id) in [(2, 120, *uid), (24, 122, *gid)] {
            self.0.put_u16(low, id as u16);
            self.0.put_u16(high, (id >> 16) as u16);
        }
        let seconds = (*seconds).clamp(*TIMES.start(), *TIMES.end());
        // Two more bits carry a time past 2038.
        let epoch = ((seconds - i64::from(seconds as i32)) >> 32) as u32;
        for (at, extra) in [(8, 140), (12, 132), (16, 136), (144, 148)] {
            self.0.put_u32(at, seconds as u32);
            self.0.put_u32(extra, nanos << 2 | epoch);
        }
    }

    pub fn links(&self) -> u16 {
        self.0.u16_at(26)
    }

    pub fn set_links(&mut self, links: u16) {
        self.0.put_u16(26, links);
    }

    pub fn size(&self) -> u64 {
        u64::from(self.0.u32_at(108)) << 32 | u64::from(self.0.u32_at(4))
    }

    pub fn set_size(&mut self, size: u64) {
        self.0.put_u32(4, size as u32);
        self.0.put_u32(108, (size >> 32) as u32);
    }

    pub fn count_blocks(&mut self, change: i32) {
        self.0.put_u32(
            28,
            self.0.u32_at(28).wrapping_add_signed(change.wrapping_mul(SECTORS_PER_BLOCK as i32)),
        );
    }

    pub fn xattr_block(&self) -> Option<u32> {
        Some(self.0.u32_at(104)).filter(|block| *block != 0)
    }

    pub fn set_xattr_block(&mut self, block: Option<u32>) {
        self.count_blocks(i32::from(block.is_some()) - i32::from(self.xattr_block().is_some()));
        self.0.put_u32(104, block.unwrap_or(0));
    }

    pub fn set_indexed(&mut self, is_indexed: bool) {
        self.0.put_u32(32, self.0.u32_at(32) & !HAS_INDEX | if is_indexed { HAS_INDEX } else { 0 });
    }

    /// The root of its extents, a short link's target, or a device's number.
    pub fn map(&self) -> &[u8] {
        &self.0[MAP]
    }

    pub fn set_map(&mut self, bytes: &[u8]) {
        self.0[MAP].fill(0);
        self.0.put(MAP.start, bytes);
    }

    pub fn has_extents(&self) -> bool {
        self.0.u32_at(32) & HAS_EXTENTS != 0
    }

    pub fn set_extents(&mut self, depth: u16, entries: &[Extent]) {
        self.0.put_u32(32, self.0.u32_at(32) | HAS_EXTENTS);
        self.set_map(&encode_node(depth, ENTRIES_IN_INODE, entries)[..MAP.len()]);
    }

    pub fn set_device(&mut self, major: u32, minor: u32) {
        let words = match major.max(minor) {
            0..256 => [major << 8 | minor, 0],
            _ => [0, minor & 0xFF | (major & 0xFFF) << 8 | (minor & !0xFF) << 12],
        };
        self.set_map(words.map(u32::to_le_bytes).as_flattened());
    }
}

/// Blocks of the disk that hold a file's from `logical` on; above the leaves, the one block of a node.
pub struct Extent {
    pub logical: u32,
    pub blocks: Range<u32>,
}

pub fn encode_node(depth: u16, capacity: usize, entries: &[Extent]) -> Block {
    let mut node = [0; _];
    for (at, value) in [(0, EXTENT_MAGIC), (2, entries.len() as u16), (4, capacity as u16), (6, depth)] {
        node.put_u16(at, value);
    }
    for (Extent { logical, blocks }, entry) in entries.iter().zip(node.chunks_mut(ENTRY_BYTES).skip(1)) {
        entry.put_u32(0, *logical);
        if depth == 0 {
            entry.put_u16(4, blocks.len() as u16);
        }
        entry.put_u32(if depth == 0 { 8 } else { 4 }, blocks.start);
    }
    node
}

/// Whether it is a leaf, and the blocks that its entries name.
pub fn decode_node(node: &[u8]) -> (bool, Vec<Range<u32>>) {
    let is_leaf = node.u16_at(6) == 0;
    let entries = node.chunks_exact(ENTRY_BYTES).skip(1).take(node.u16_at(2).into()).map(|entry| {
        let (start, len) = if is_leaf { (entry.u32_at(8), entry.u16_at(4)) } else { (entry.u32_at(4), 1) };
        start..start.saturating_add(len.into())
    });
    (is_leaf, entries.collect())
}
