//! Where things lie on the disk. Nothing here depends on the disk's size, so one stack of layers serves
//! at every size.
//!
//! A group is: room for a superblock and the largest table of descriptors, if it is one that may have
//! them; its two bitmaps; its inodes; data.

pub const BLOCK_BYTES: usize = 4096;
pub const GROUP_BLOCKS: u32 = 32768;
pub const GROUP_INODES: u32 = 8192;
pub const INODE_BYTES: usize = 256;
pub const DESCRIPTOR_BYTES: usize = 32;
pub const MAX_GROUPS: u32 = 8192;
pub const INODES_PER_BLOCK: u32 = (BLOCK_BYTES / INODE_BYTES) as u32;

pub const ROOT_INODE: u32 = 2;
pub const JOURNAL_INODE: u32 = 8;
pub const FIRST_FREE_INODE: u32 = 11;

/// The same for every disk, so that an image converts to the same bytes on every node.
pub const UUID: [u8; 16] = *b"aenv image disk\x01";

pub type Block = [u8; BLOCK_BYTES];

pub const fn bytes_of(blocks: u32) -> u64 {
    blocks as u64 * BLOCK_BYTES as u64
}

/// The blocks that the superblock and the descriptors of `groups` groups take at the start of `group`.
pub fn superblock_blocks(group: u32, groups: u32) -> u32 {
    let has_one = group == 0 || [3u32, 5, 7].into_iter().any(|base| base.pow(group.ilog(base)) == group);
    if has_one { 1 + groups.div_ceil((BLOCK_BYTES / DESCRIPTOR_BYTES) as u32) } else { 0 }
}

pub fn block_bitmap(group: u32) -> u32 {
    group * GROUP_BLOCKS + superblock_blocks(group, MAX_GROUPS)
}

pub fn inode_bitmap(group: u32) -> u32 {
    block_bitmap(group) + 1
}

pub fn inode_table(group: u32) -> u32 {
    block_bitmap(group) + 2
}

pub fn data_start(group: u32) -> u32 {
    inode_table(group) + GROUP_INODES / INODES_PER_BLOCK
}

/// An inode's block, and its offset in that.
pub fn inode_place(number: u32) -> (u32, usize) {
    let (group, index) = ((number - 1) / GROUP_INODES, (number - 1) % GROUP_INODES);
    (inode_table(group) + index / INODES_PER_BLOCK, (index % INODES_PER_BLOCK) as usize * INODE_BYTES)
}

/// Little-endian fields at fixed offsets of a record.
pub trait Fields: AsRef<[u8]> {
    fn u16_at(&self, at: usize) -> u16 {
        u16::from_le_bytes(std::array::from_fn(|i| self.as_ref()[at + i]))
    }

    fn u32_at(&self, at: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|i| self.as_ref()[at + i]))
    }
}

/// The same, for writing.
pub trait FieldsMut: AsMut<[u8]> {
    fn put(&mut self, at: usize, bytes: &[u8]) {
        self.as_mut()[at..at + bytes.len()].copy_from_slice(bytes);
    }

    fn put_u16(&mut self, at: usize, value: u16) {
        self.put(at, &value.to_le_bytes());
    }

    fn put_u32(&mut self, at: usize, value: u32) {
        self.put(at, &value.to_le_bytes());
    }
}

impl<T: AsRef<[u8]> + ?Sized> Fields for T {}
impl<T: AsMut<[u8]> + ?Sized> FieldsMut for T {}
