//! From the blocks in which two disks may differ to the paths at which they may.
//!
//! A file that both disks have can differ only if its inode or one of its blocks does. Any other change is a changed
//! entry of a directory. Both are judged by the *old* disk's tables, so nothing on the new disk can hide a change. The
//! old disk must be a sound file system: its bitmap is believed when it says that a block is free, and a file's count of
//! links when it says that all names are found.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Result;
use std::ops::Range;
use std::path::PathBuf;

use rangemap::RangeSet;

use crate::ext4::{Ext4, Inode, Name, unknown};
use crate::names::{Names, join};

const BLOCKS_AT_ONCE: usize = 256;

/// How much may differ at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// Only what it names. If that is a directory on both disks, its contents are other candidates or the same.
    Itself,
    /// Everything under it too.
    Everything,
}

/// Absolute paths, outside of which two disks have the same files.
pub type Candidates = BTreeMap<PathBuf, Depth>;

/// The candidates of two disks that are the same outside the bytes `changed`. After an error, any path may differ.
pub fn candidates(old: &File, new: &File, changed: &[Range<u64>]) -> Result<Candidates> {
    let (old, new) = (Ext4::open(old)?, Ext4::open(new)?);
    if !old.has_layout_of(&new) {
        return Err(unknown("the file systems are laid out differently"));
    }
    let blocks =
        changed.iter().map(|bytes| bytes.start / old.block_bytes..bytes.end.div_ceil(old.block_bytes));
    let changed = RangeSet::from_iter(blocks.filter(|blocks| !blocks.is_empty()));
    let mut inodes = changed_inodes(&old, &new, &changed)?;
    let stray = stray_blocks(&old, &new, &changed, &inodes)?;
    if !stray.is_empty() {
        add_owners(&old, &stray, &mut inodes)?;
    }

    let files = inodes.iter().filter(|(_, inode)| !inode.is_directory());
    let mut names = Names::new(&old, files.map(|(number, inode)| (*number, inode.links())).collect());
    let mut candidates = Candidates::new();
    for (&number, before) in inodes.iter().filter(|(_, inode)| inode.is_directory()) {
        let (path, after) = (names.path(number)?, new.inode(number)?);
        let Ok([before, after]) = changed_entries((&old, before), (&new, &after), &changed) else {
            // The kernel will say what it makes of this one.
            candidates.insert(path, Depth::Everything);
            continue;
        };
        before.iter().for_each(|entry| names.note(number, &entry.name, entry.inode));
        for entry in before.symmetric_difference(&after).filter(|entry| !entry.is_dots()) {
            candidates.insert(join(&path, &entry.name)?, Depth::Everything);
        }
        candidates.entry(path).or_insert(Depth::Itself);
    }
    for path in names.into_paths()? {
        candidates.entry(path).or_insert(Depth::Itself);
    }
    Ok(candidates)
}

fn in_pieces(blocks: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = blocks.end;
    blocks.step_by(BLOCKS_AT_ONCE).map(move |start| start..end.min(start + BLOCKS_AT_ONCE as u64))
}

/// The numbers of the inodes in these blocks of a group's table, which count from the table's start.
fn inodes_in(system: &Ext4, group: usize, blocks: Range<u64>) -> Range<u32> {
    let (count, per_block) = (u64::from(system.group_inodes), system.block_bytes / system.inode_bytes);
    let number = |block: u64| (group as u64 * count + (block * per_block).min(count) + 1) as u32;
    number(blocks.start)..number(blocks.end)
}

/// The old disk's files whose inodes differ on the new.
fn changed_inodes(old: &Ext4, new: &Ext4, changed: &RangeSet<u64>) -> Result<BTreeMap<u32, Inode>> {
    let mut inodes = BTreeMap::new();
    for (number, group) in old.groups.iter().enumerate() {
        let table = group.inode_table..group.inode_table + old.table_blocks();
        for blocks in changed.overlapping(&table) {
            let within = blocks.start.max(table.start) - table.start..blocks.end.min(table.end) - table.start;
            for numbers in in_pieces(within).map(|blocks| inodes_in(old, number, blocks)) {
                for ((number, before), (_, after)) in old.inodes(numbers.clone())?.zip(new.inodes(numbers)?) {
                    if before.links() > 0 && before != after && old.is_ordinary(number) {
                        inodes.insert(number, before);
                    }
                }
            }
        }
    }
    Ok(inodes)
}

/// The blocks that differ, and that the old disk uses for something other than its own tables and these inodes. They
/// were written through a mapping, within one tick of the clock, or past the file system.
fn stray_blocks(
    old: &Ext4,
    new: &Ext4,
    changed: &RangeSet<u64>,
    inodes: &BTreeMap<u32, Inode>,
) -> Result<RangeSet<u64>> {
    let mut rest = changed.clone();
    rest.remove(0..old.header_end);
    for group in &old.groups {
        rest.remove(group.block_bitmap..group.block_bitmap + 1);
        rest.remove(group.inode_bitmap..group.inode_bitmap + 1);
        rest.remove(group.inode_table..group.inode_table + old.table_blocks());
    }
    let hidden = old.hidden_inodes().map(|number| old.inode(number)).collect::<Result<Vec<_>>>()?;
    for inode in inodes.values().chain(&hidden) {
        old.blocks(inode)?.for_each(|blocks| rest.remove(blocks));
    }
    let (mut used, mut stray) = (RangeSet::new(), RangeSet::new());
    for blocks in rest {
        old.allocated(blocks, |block| used.insert(block..block + 1))?;
    }
    for blocks in used.into_iter().flat_map(in_pieces) {
        let (before, after, size) =
            (old.read(blocks.clone())?, new.read(blocks.clone())?, old.block_bytes as usize);
        let pairs = blocks.zip(before.chunks(size).zip(after.chunks(size)));
        stray.extend(pairs.filter(|(_, (before, after))| before != after).map(|(block, _)| block..block + 1));
    }
    Ok(stray)
}

/// Reads every inode, since nothing leads from a block to its file.
fn add_owners(old: &Ext4, blocks: &RangeSet<u64>, inodes: &mut BTreeMap<u32, Inode>) -> Result<()> {
    for group in (0..old.groups.len()).filter(|group| old.groups[*group].has_inodes) {
        for numbers in in_pieces(0..old.table_blocks()).map(|blocks| inodes_in(old, group, blocks)) {
            let used =
                old.inodes(numbers)?.filter(|(number, inode)| inode.links() > 0 && old.is_ordinary(*number));
            for (number, inode) in used {
                if inode.has_block_map() || old.blocks(&inode)?.any(|own| blocks.overlaps(&own)) {
                    inodes.insert(number, inode);
                }
            }
        }
    }
    Ok(())
}

/// What each disk has in the blocks of a directory that are not the same on both.
fn changed_entries(
    (old, before): (&Ext4, &Inode),
    (new, after): (&Ext4, &Inode),
    changed: &RangeSet<u64>,
) -> Result<[BTreeSet<Name>; 2]> {
    let mut before = old.directory_blocks(before)?;
    let mut after = if after.is_directory() { new.directory_blocks(after)? } else { Vec::new() };
    let unchanged = BTreeSet::from_iter(before.iter().filter(|(_, block)| !changed.contains(block)).copied());
    let kept = BTreeSet::from_iter(after.extract_if(.., |block| unchanged.contains(block)));
    before.retain(|block| !kept.contains(block));
    Ok([old.list(&before)?, new.list(&after)?].map(BTreeSet::from_iter))
}
