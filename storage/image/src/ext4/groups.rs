//! Which blocks and inodes are in use, and the bitmaps, descriptors and superblock that say so.
//!
//! Both are handed out in rising order, and never twice for one layer. Groups with nothing in them are
//! marked uninitialized, so a disk's size costs 32 bytes for each 128 MiB.

use std::ops::Range;

use super::blocks::Blocks;
use super::inode::Inode;
use super::layout::*;
use crate::error::{Result, invalid};

const SUPERBLOCK_OFFSET: usize = 1024;
const INODE_UNINIT: u16 = 1;
const BLOCK_UNINIT: u16 = 2;
const TABLE_ZEROED: u16 = 4;
/// Bounds the memory that a conversion takes.
const MAX_INODES: u32 = 4 << 20;

#[derive(Clone)]
struct Bitmap(Block);

impl Bitmap {
    fn set(&mut self, bits: Range<u32>, is_used: bool) {
        for bit in bits {
            let (byte, mask) = (&mut self.0[bit as usize / 8], 1 << (bit % 8));
            *byte = if is_used { *byte | mask } else { *byte & !mask };
        }
    }

    fn count(&self) -> u32 {
        self.0.iter().map(|byte| byte.count_ones()).sum()
    }

    /// One past the highest bit that is set.
    fn end(&self) -> u32 {
        let last = self.0.iter().rposition(|byte| *byte != 0);
        last.map_or(0, |at| at as u32 * 8 + 8 - self.0[at].leading_zeros())
    }
}

/// Its bitmaps leave out its own metadata and their padding.
#[derive(Clone)]
struct Group {
    blocks: Bitmap,
    inodes: Bitmap,
    directories: u16,
}

const UNUSED: Group = Group { blocks: Bitmap([0; _]), inodes: Bitmap([0; _]), directories: 0 };

pub struct Groups {
    groups: Vec<Group>,
    next_block: u32,
    next_inode: u32,
    max_blocks: u32,
}

impl Groups {
    /// Reads what [`Self::write`] wrote for a disk of [`Self::whole_groups`]; or begins, if nothing did.
    pub fn read(disk: &Blocks, max_blocks: u32) -> Result<Self> {
        let mut this = Self { groups: Vec::new(), next_block: 0, next_inode: FIRST_FREE_INODE, max_blocks };
        let count = disk.read(0)?.u32_at(SUPERBLOCK_OFFSET + 4) / GROUP_BLOCKS;
        for number in 0..count.min(MAX_GROUPS) {
            let at = number as usize * DESCRIPTOR_BYTES;
            let descriptor = &disk.read(1 + (at / BLOCK_BYTES) as u32)?[at % BLOCK_BYTES..];
            let (flags, group) = (descriptor.u16_at(18), this.group(number));
            group.directories = descriptor.u16_at(16);
            if flags & BLOCK_UNINIT == 0 {
                group.blocks = Bitmap(disk.read(block_bitmap(number))?);
                group.blocks.set(0..data_start(number) % GROUP_BLOCKS, false);
            }
            if flags & INODE_UNINIT == 0 {
                group.inodes = Bitmap(disk.read(inode_bitmap(number))?);
                group.inodes.set(GROUP_INODES..GROUP_BLOCKS, false);
            }
            let (blocks, inodes) = (group.blocks.end(), group.inodes.end());
            if blocks > 0 {
                this.next_block = number * GROUP_BLOCKS + blocks;
            }
            if inodes > 0 {
                this.next_inode = number * GROUP_INODES + inodes + 1;
            }
        }
        this.group(0).inodes.set(0..FIRST_FREE_INODE - 1, true);
        this.group(0).directories = this.group(0).directories.max(1);
        Ok(this)
    }

    fn group(&mut self, number: u32) -> &mut Group {
        if self.groups.len() <= number as usize {
            self.groups.resize(number as usize + 1, UNUSED);
        }
        &mut self.groups[number as usize]
    }

    /// Takes up to `wanted` blocks in a row.
    pub fn take_blocks(&mut self, wanted: u64) -> Result<Range<u32>> {
        let number = self.next_block / GROUP_BLOCKS;
        let (base, first) = (number * GROUP_BLOCKS, self.next_block.max(data_start(number)));
        let end = first + wanted.min((base + GROUP_BLOCKS - first).into()) as u32;
        if u64::from(first) + wanted > self.max_blocks.into() {
            return Err(invalid(format!(
                "the image needs more than {} MiB",
                bytes_of(self.max_blocks) >> 20
            )));
        }
        self.group(number).blocks.set(first - base..end - base, true);
        self.next_block = end;
        Ok(first..end)
    }

    pub fn free_blocks(&mut self, blocks: Range<u32>) {
        for block in blocks.take_while(|block| *block < MAX_GROUPS * GROUP_BLOCKS) {
            self.group(block / GROUP_BLOCKS)
                .blocks
                .set(block % GROUP_BLOCKS..block % GROUP_BLOCKS + 1, false);
        }
    }

    pub fn take_inode(&mut self, is_directory: bool) -> Result<u32> {
        let number = self.next_inode;
        if number > MAX_INODES {
            return Err(invalid(format!("the image has more than {MAX_INODES} files")));
        }
        self.next_inode += 1;
        self.mark_inode(number, is_directory, true);
        Ok(number)
    }

    pub fn mark_inode(&mut self, number: u32, is_directory: bool, is_used: bool) {
        let (group, index) = (self.group((number - 1) / GROUP_INODES), (number - 1) % GROUP_INODES);
        group.inodes.set(index..index + 1, is_used);
        if is_directory {
            group.directories = group.directories.saturating_add_signed(if is_used { 1 } else { -1 });
        }
    }

    /// The fewest blocks that hold all that was handed out.
    pub fn least_blocks(&self) -> u32 {
        self.next_block.max(data_start((self.next_inode - 2) / GROUP_INODES) + 1)
    }

    pub fn whole_groups(&self) -> u32 {
        self.least_blocks().next_multiple_of(GROUP_BLOCKS)
    }

    /// Describes a file system of `blocks`, or of fewer if its last group would hold no data.
    pub fn write(&self, disk: &mut Blocks, mut blocks: u32, journal: Option<&Inode>) -> Result<()> {
        if blocks <= data_start((blocks - 1) / GROUP_BLOCKS) {
            blocks -= blocks % GROUP_BLOCKS;
        }
        let count = blocks.div_ceil(GROUP_BLOCKS);
        let mut table = vec![0; (count as usize * DESCRIPTOR_BYTES).next_multiple_of(BLOCK_BYTES)];
        let (mut free_blocks, mut free_inodes) = (0, 0);
        for (number, descriptor) in (0..count).zip(table.chunks_mut(DESCRIPTOR_BYTES)) {
            let group = self.groups.get(number as usize).unwrap_or(&UNUSED).clone();
            group.write(disk, number, blocks, descriptor)?;
            free_blocks += u32::from(descriptor.u16_at(12));
            free_inodes += u32::from(descriptor.u16_at(14));
        }
        for (number, block) in (1..).zip(table.as_chunks().0) {
            disk.update(number, block)?;
        }
        disk.update(0, &superblock(blocks, free_blocks, free_inodes, journal))
    }
}

impl Group {
    fn write(
        mut self,
        disk: &mut Blocks,
        number: u32,
        disk_blocks: u32,
        descriptor: &mut [u8],
    ) -> Result<()> {
        let (base, groups) = (number * GROUP_BLOCKS, disk_blocks.div_ceil(GROUP_BLOCKS));
        let (used_inodes, inodes_end) = (self.inodes.count(), self.inodes.end());
        let is_untouched = used_inodes == 0 && self.blocks.end() == 0 && number + 1 < groups;
        self.blocks.set(0..superblock_blocks(number, groups), true);
        self.blocks.set(block_bitmap(number) - base..data_start(number) - base, true);
        self.blocks.set((disk_blocks - base).min(GROUP_BLOCKS)..GROUP_BLOCKS, true);

        let mut flags = TABLE_ZEROED;
        if is_untouched {
            flags |= BLOCK_UNINIT;
        } else {
            disk.update(block_bitmap(number), &self.blocks.0)?;
        }
        if used_inodes == 0 {
            flags |= INODE_UNINIT;
        } else {
            self.inodes.set(GROUP_INODES..GROUP_BLOCKS, true);
            disk.update(inode_bitmap(number), &self.inodes.0)?;
        }
        descriptor.put_u32(0, block_bitmap(number));
        descriptor.put_u32(4, inode_bitmap(number));
        descriptor.put_u32(8, inode_table(number));
        descriptor.put_u16(12, (GROUP_BLOCKS - self.blocks.count()) as u16);
        descriptor.put_u16(14, (GROUP_INODES - used_inodes) as u16);
        descriptor.put_u16(16, self.directories);
        descriptor.put_u16(18, flags);
        descriptor.put_u16(28, (GROUP_INODES - inodes_end) as u16);
        descriptor.put_u16(30, crc16(&[&UUID[..], &number.to_le_bytes(), &descriptor[..30]].concat()));
        Ok(())
    }
}

fn crc16(bytes: &[u8]) -> u16 {
    let shift = |crc: u16, _| if crc & 1 == 1 { (crc >> 1) ^ 0xA001 } else { crc >> 1 };
    bytes.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u16::from(*byte), shift))
}

fn superblock(blocks: u32, free_blocks: u32, free_inodes: u32, journal: Option<&Inode>) -> Block {
    let mut block = [0; _];
    let fields = &mut block[SUPERBLOCK_OFFSET..];
    for (at, value) in [
        (0, blocks.div_ceil(GROUP_BLOCKS) * GROUP_INODES),
        (4, blocks),
        (12, free_blocks),
        (16, free_inodes),
        (24, 2), // blocks of 1024 << 2
        (28, 2), // and clusters
        (32, GROUP_BLOCKS),
        (36, GROUP_BLOCKS),
        (40, GROUP_INODES),
        (52, 0xFFFF_0000), // no check is due after any number of mounts
        (56, 0x0001_EF53), // the magic number; clean
        (60, 1),           // go on after an error
        (76, 1),           // the revision
        (84, FIRST_FREE_INODE),
        (88, INODE_BYTES as u32),
        (92, if journal.is_some() { 0x2C } else { 0x28 }), // ext_attr, dir_index; has_journal
        (96, 0x42),                                        // filetype, extent
        (100, 0x7B), // sparse_super, large_file, huge_file, uninit_bg, dir_nlink, extra_isize
        (252, 1),    // the kernel indexes new directories by half MD4
        (256, 0xC),  // mount with user_xattr and acl
        (348, 0x0020_0020), // inodes have, and want, 32 extra bytes
        (352, 2),    // names are hashed as unsigned bytes
    ] {
        fields.put_u32(at, value);
    }
    fields.put(104, &UUID);
    fields.put(236, &UUID);
    if let Some(journal) = journal {
        fields.put_u32(224, JOURNAL_INODE);
        // A copy of the journal's block map and size follows.
        fields[253] = 1;
        fields.put(268, journal.map());
        fields.put_u32(332, journal.size() as u32);
    }
    block
}
