//! Just enough of ext4 to tell which inode has a block, and which directory names an inode.
//!
//! The bytes may be anything. Whatever is not understood is an error, and no read is larger than [`MAX_READ_BYTES`].

use std::fs::File;
use std::io::{self, Result};
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub const ROOT: u32 = 2;

const SUPERBLOCK_BYTES: usize = 1024;
const MAX_READ_BYTES: u64 = 4 << 20;
/// An inode's extents and the blocks of their tree.
const MAX_EXTENTS: usize = 1 << 20;
const MAX_GROUPS: u64 = 1 << 16;
const FILE_TYPES: u32 = 0x2;
const WIDE_DESCRIPTORS: u32 = 0x80;
/// With those two: needs_recovery, extent, flex_bg, metadata_csum_seed and large_dir.
const KNOWN_INCOMPATIBLE: u32 = FILE_TYPES | WIDE_DESCRIPTORS | 0x4 | 0x40 | 0x200 | 0x2000 | 0x4000;
const BIGALLOC: u32 = 0x200;
const INODE_UNINIT: u16 = 1;
const BLOCK_UNINIT: u16 = 2;
const HAS_EXTENTS: u32 = 0x8_0000;
/// What the kernel changes in a superblock as it works: free counts, times, the state, the last mount point, orphans,
/// bytes written, the record of errors, the overhead, the high bytes of times, and the checksum.
const VOLATILE: [Range<usize>; 11] = [
    0x0C..0x14,
    0x2C..0x36,
    0x3A..0x3C,
    0x88..0xC8,
    0xE8..0xEC,
    0x158..0x15C,
    0x178..0x180,
    0x194..0x200,
    0x248..0x24C,
    0x274..0x27C,
    0x3FC..0x400,
];

pub fn unknown(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

/// Zero beyond the end.
fn u16_at(bytes: &[u8], at: usize) -> u16 {
    bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |field| u16::from_le_bytes(*field))
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |field| u32::from_le_bytes(*field))
}

pub struct Group {
    pub block_bitmap: u64,
    pub inode_bitmap: u64,
    pub inode_table: u64,
    pub has_inodes: bool,
    has_block_bitmap: bool,
}

#[derive(PartialEq)]
pub struct Inode(Vec<u8>);

impl Inode {
    pub fn links(&self) -> usize {
        u16_at(&self.0, 0x1A).into()
    }

    pub fn is_directory(&self) -> bool {
        self.links() > 0 && u16_at(&self.0, 0) >> 12 == 4
    }

    fn size(&self) -> u64 {
        u64::from(u32_at(&self.0, 0x6C)) << 32 | u64::from(u32_at(&self.0, 4))
    }

    fn has_extents(&self) -> bool {
        u32_at(&self.0, 0x20) & HAS_EXTENTS != 0
    }

    /// Whether it has blocks that [`Ext4::blocks`] does not find, as ext2's files do.
    pub fn has_block_map(&self) -> bool {
        let is_short_link = u16_at(&self.0, 0) >> 12 == 0xA && self.size() < 60;
        !self.has_extents() && self.size() > 0 && !is_short_link
    }
}

struct Extent {
    /// Its place in the file; none for a block of the tree, and for blocks that were never written.
    position: Option<u64>,
    blocks: Range<u64>,
}

/// An entry of a directory.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub name: Vec<u8>,
    pub inode: u32,
    pub is_directory: bool,
}

impl Name {
    pub fn is_dots(&self) -> bool {
        matches!(&self.name[..], b"." | b"..")
    }
}

pub struct Ext4<'a> {
    disk: &'a File,
    /// Without its volatile fields.
    superblock: Vec<u8>,
    pub block_bytes: u64,
    pub inode_bytes: u64,
    pub group_inodes: u32,
    pub groups: Vec<Group>,
    /// The first block after the table of groups.
    pub header_end: u64,
    first_block: u64,
    group_blocks: u64,
}

impl<'a> Ext4<'a> {
    pub fn open(disk: &'a File) -> Result<Self> {
        let mut superblock = vec![0; SUPERBLOCK_BYTES];
        disk.read_exact_at(&mut superblock, SUPERBLOCK_BYTES as u64)?;
        let field = |at| u64::from(u32_at(&superblock, at));
        let (incompatible, block_bytes) = (u32_at(&superblock, 0x60), 1024u64 << field(0x18).min(3));
        let (first_block, group_blocks, group_inodes) = (field(0x14), field(0x20), field(0x28));
        let is_wide = incompatible & WIDE_DESCRIPTORS != 0;
        let descriptor_bytes = if is_wide { u16_at(&superblock, 0xFE).into() } else { 32u64 };
        let inode_bytes = u64::from(u16_at(&superblock, 0x58));
        let count = field(0).checked_div(group_inodes).unwrap_or(0);
        let is_known = u16_at(&superblock, 0x38) == 0xEF53
            && incompatible & !KNOWN_INCOMPATIBLE == 0
            && incompatible & FILE_TYPES != 0
            && u32_at(&superblock, 0x64) & BIGALLOC == 0
            && block_bytes <= 4096
            && inode_bytes.is_power_of_two()
            && (128..=block_bytes).contains(&inode_bytes)
            && [32, 64].contains(&descriptor_bytes)
            && [group_blocks, group_inodes].iter().all(|count| (1..=8 * block_bytes).contains(count))
            && (1..=MAX_GROUPS).contains(&count);
        if !is_known {
            return Err(unknown("its superblock has unknown features or sizes"));
        }
        let mut table = vec![0; (count * descriptor_bytes) as usize];
        disk.read_exact_at(&mut table, (first_block + 1) * block_bytes)?;
        let group = |bytes: &[u8]| {
            let block = |at| u64::from(u16_at(bytes, at + 0x20)) << 32 | u64::from(u32_at(bytes, at));
            let [has_inodes, has_block_bitmap] =
                [INODE_UNINIT, BLOCK_UNINIT].map(|flag| u16_at(bytes, 0x12) & flag == 0);
            Group {
                block_bitmap: block(0),
                inode_bitmap: block(4),
                inode_table: block(8),
                has_inodes,
                has_block_bitmap,
            }
        };
        VOLATILE.into_iter().for_each(|range| superblock[range].fill(0));
        // needs_recovery and orphan_present.
        superblock[0x60] &= !4;
        superblock[0x66] &= !1;
        Ok(Ext4 {
            disk,
            superblock,
            block_bytes,
            inode_bytes,
            group_inodes: group_inodes as u32,
            groups: table.chunks(descriptor_bytes as usize).map(group).collect(),
            header_end: first_block + 1 + (table.len() as u64).div_ceil(block_bytes),
            first_block,
            group_blocks,
        })
    }

    /// Whether the kernel would make the same of the same blocks.
    pub fn has_layout_of(&self, other: &Ext4) -> bool {
        let tables = |groups: &[Group]| Vec::from_iter(groups.iter().map(|group| group.inode_table));
        self.superblock == other.superblock && tables(&self.groups) == tables(&other.groups)
    }

    /// The journal's inode, and that of the file of orphans.
    pub fn hidden_inodes(&self) -> impl Iterator<Item = u32> {
        [0xE0, 0x280].into_iter().map(|at| u32_at(&self.superblock, at)).filter(|inode| *inode != 0)
    }

    /// Whether a directory could name it.
    pub fn is_ordinary(&self, inode: u32) -> bool {
        inode == ROOT
            || inode >= u32_at(&self.superblock, 0x54) && !self.hidden_inodes().any(|own| own == inode)
    }

    pub fn table_blocks(&self) -> u64 {
        (u64::from(self.group_inodes) * self.inode_bytes).div_ceil(self.block_bytes)
    }

    fn read_bytes(&self, at: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len.min(MAX_READ_BYTES) as usize];
        self.disk.read_exact_at(&mut bytes, at)?;
        if len > MAX_READ_BYTES { Err(unknown("a table is too large")) } else { Ok(bytes) }
    }

    pub fn read(&self, blocks: Range<u64>) -> Result<Vec<u8>> {
        self.read_bytes(blocks.start * self.block_bytes, (blocks.end - blocks.start) * self.block_bytes)
    }

    /// Reports those of `blocks` that are allocated.
    pub fn allocated(&self, blocks: Range<u64>, mut found: impl FnMut(u64)) -> Result<()> {
        let mut block = blocks.start.max(self.first_block);
        while block < blocks.end {
            let number = (block - self.first_block) / self.group_blocks;
            let Some(group) = self.groups.get(number as usize) else { break };
            let start = self.first_block + number * self.group_blocks;
            let end = blocks.end.min(start + self.group_blocks);
            if group.has_block_bitmap {
                let bitmap = self.read(group.block_bitmap..group.block_bitmap + 1)?;
                let is_set = |bit: u64| bitmap[bit as usize / 8] >> (bit % 8) & 1 == 1;
                (block..end).filter(|block| is_set(block - start)).for_each(&mut found);
            }
            block = end;
        }
        Ok(())
    }

    /// The inodes with these numbers, which must be of one group.
    pub fn inodes(
        &self,
        numbers: Range<u32>,
    ) -> Result<impl DoubleEndedIterator<Item = (u32, Inode)> + use<>> {
        let index = numbers.start.wrapping_sub(1);
        let group = self.groups.get((index / self.group_inodes) as usize).ok_or(unknown("no such inode"))?;
        let at =
            group.inode_table * self.block_bytes + u64::from(index % self.group_inodes) * self.inode_bytes;
        let (table, size) =
            (self.read_bytes(at, numbers.len() as u64 * self.inode_bytes)?, self.inode_bytes as usize);
        Ok(numbers.enumerate().map(move |(at, number)| (number, Inode(table[at * size..][..size].to_vec()))))
    }

    pub fn inode(&self, number: u32) -> Result<Inode> {
        Ok(self.inodes(number..number.saturating_add(1))?.next().ok_or(unknown("no such inode"))?.1)
    }

    fn extents(&self, inode: &Inode) -> Result<Vec<Extent>> {
        let mut extents = Vec::new();
        if inode.has_extents() {
            self.add_extents(&inode.0[0x28..0x64], 6, &mut extents)?;
        }
        Ok(extents)
    }

    fn add_extents(&self, node: &[u8], depth_above: u16, extents: &mut Vec<Extent>) -> Result<()> {
        let (count, depth) = (u16_at(node, 2).into(), u16_at(node, 6));
        if u16_at(node, 0) != 0xF30A || depth >= depth_above || extents.len() > MAX_EXTENTS {
            return Err(unknown("a tree of extents is damaged"));
        }
        for entry in node.chunks_exact(12).skip(1).take(count) {
            let block = |high, low| u64::from(u16_at(entry, high)) << 32 | u64::from(u32_at(entry, low));
            if depth == 0 {
                let (start, len) = (block(6, 8), u64::from(u16_at(entry, 4)));
                let (is_written, len) = if len > 1 << 15 { (false, len - (1 << 15)) } else { (true, len) };
                let position = is_written.then(|| u32_at(entry, 0).into());
                extents.extend((len > 0).then_some(Extent { position, blocks: start..start + len }));
            } else {
                let child = block(8, 4)..block(8, 4) + 1;
                extents.push(Extent { position: None, blocks: child.clone() });
                self.add_extents(&self.read(child)?, depth, extents)?;
            }
        }
        Ok(())
    }

    /// All that an inode has: data, extents and extended attributes. No range is empty.
    pub fn blocks(&self, inode: &Inode) -> Result<impl Iterator<Item = Range<u64>> + use<>> {
        let attributes = u64::from(u16_at(&inode.0, 0x76)) << 32 | u64::from(u32_at(&inode.0, 0x68));
        let own = self.extents(inode)?.into_iter().map(|extent| extent.blocks);
        Ok(own.chain((attributes != 0).then_some(attributes..attributes + 1)))
    }

    /// Each block of a directory, after its place in that.
    pub fn directory_blocks(&self, inode: &Inode) -> Result<Vec<(u64, u64)>> {
        let (mut blocks, end) = (Vec::new(), inode.size().div_ceil(self.block_bytes));
        for extent in self.extents(inode)? {
            let positions = extent.position.unwrap_or(end)..end;
            blocks.extend(positions.zip(extent.blocks));
            if blocks.len() > MAX_EXTENTS {
                return Err(unknown("a directory is too large"));
            }
        }
        if blocks.is_empty() { Err(unknown("a directory has no extents")) } else { Ok(blocks) }
    }

    /// Reports the entries in these blocks of a directory. An index hides in entries that name no inode.
    pub fn names(&self, blocks: &[(u64, u64)], mut found: impl FnMut(&[u8], u32, bool)) -> Result<()> {
        for run in blocks.chunk_by(|one, next| one.1 + 1 == next.1).flat_map(|run| run.chunks(256)) {
            let bytes = self.read(run[0].1..run[0].1 + run.len() as u64)?;
            for mut rest in bytes.chunks(self.block_bytes as usize) {
                while !rest.is_empty() {
                    let entry =
                        rest.split_off(..usize::from(u16_at(rest, 4))).filter(|entry| entry.len() >= 12);
                    let name = entry.and_then(|entry| entry.get(8..8 + usize::from(entry[6])));
                    let (entry, name) = entry.zip(name).ok_or_else(|| unknown("a directory is damaged"))?;
                    if u32_at(entry, 0) != 0 {
                        found(name, u32_at(entry, 0), entry[7] == 2);
                    }
                }
            }
        }
        Ok(())
    }

    /// The same as a list.
    pub fn list(&self, blocks: &[(u64, u64)]) -> Result<Vec<Name>> {
        let mut names = Vec::new();
        self.names(blocks, |name, inode, is_directory| {
            names.push(Name { name: name.into(), inode, is_directory })
        })?;
        Ok(names)
    }
}
