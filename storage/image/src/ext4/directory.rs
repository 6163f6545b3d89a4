//! A directory's blocks. One that takes more than a block gets a hash index.

use std::collections::BTreeMap;

use super::inode::FileType;
use super::layout::{BLOCK_BYTES, Block, Fields, FieldsMut};
use crate::error::{Result, invalid};

const HEADER_BYTES: usize = 8;
/// Where the index begins in its root, after `.`, `..` and its description; and in its other nodes.
const ROOT_INDEX: usize = 32;
const NODE_INDEX: usize = 8;

#[derive(Clone, Copy)]
pub struct Child {
    pub inode: u32,
    pub kind: FileType,
    /// Whether the layer that is being applied has it, or something under it.
    pub is_fresh: bool,
}

#[derive(Default)]
pub struct Directory {
    pub parent: u32,
    pub children: BTreeMap<Vec<u8>, Child>,
    pub is_changed: bool,
    /// Whether a whiteout has removed all that lower layers had under it.
    pub is_opaque: bool,
}

type Record<'a> = (&'a [u8], u32, FileType);

fn record_bytes((name, ..): &Record) -> usize {
    (HEADER_BYTES + name.len()).next_multiple_of(4)
}

impl Directory {
    /// Takes in a block's entries. To this, an index looks like empty space.
    pub fn decode(&mut self, block: &Block) -> Result<()> {
        let damaged = || invalid("a directory in a converted layer is damaged");
        let mut rest = &block[..];
        while rest.len() >= HEADER_BYTES {
            let record = rest.split_off(..HEADER_BYTES.max(rest.u16_at(4).into())).ok_or_else(damaged)?;
            let name = record[HEADER_BYTES..].get(..record[6].into()).ok_or_else(damaged)?;
            match (record.u32_at(0), name) {
                (0, _) | (_, b".") => {}
                (parent, b"..") => self.parent = parent,
                (inode, name) => {
                    let kind = FileType::from_code(record[7]).ok_or_else(damaged)?;
                    self.children.insert(name.into(), Child { inode, kind, is_fresh: false });
                }
            }
        }
        Ok(())
    }

    pub fn encode(&self, own_inode: u32) -> Result<Vec<Block>> {
        let dots = [(&b"."[..], own_inode, FileType::Directory), (b"..", self.parent, FileType::Directory)];
        let mut records: Vec<Record> =
            self.children.iter().map(|(name, child)| (&name[..], child.inode, child.kind)).collect();
        if dots.iter().chain(&records).map(record_bytes).sum::<usize>() <= BLOCK_BYTES {
            return Ok(vec![block_of(&[&dots[..], &records].concat())]);
        }

        records.sort_by_cached_key(|(name, ..)| hash(name));
        let (mut blocks, mut index) = (vec![block_of(&dots)], Vec::new());
        let (mut rest, mut last_hash) = (&records[..], None);
        while let Some((first, ..)) = rest.first() {
            let mut used = 0;
            let fitting = rest.iter().take_while(|record| {
                used += record_bytes(record);
                used <= BLOCK_BYTES
            });
            let leaf;
            (leaf, rest) = rest.split_at(fitting.count());
            // The lowest bit says that the leaf before has names of this hash too.
            index.push((hash(first) | u32::from(last_hash == Some(hash(first))), blocks.len() as u32));
            last_hash = leaf.last().map(|(name, ..)| hash(name));
            blocks.push(block_of(leaf));
        }
        let is_deep = index.len() > capacity(ROOT_INDEX);
        if is_deep {
            for entries in std::mem::take(&mut index).chunks(capacity(NODE_INDEX)) {
                let mut node = block_of(&[]);
                put_index(&mut node, NODE_INDEX, entries);
                index.push((entries[0].0, blocks.len() as u32));
                blocks.push(node);
            }
        }
        if index.len() > capacity(ROOT_INDEX) {
            return Err(invalid("a directory has more entries than ext4 can hold"));
        }
        // The hash's version, the description's length, and the levels below the root.
        blocks[0].put(ROOT_INDEX - 4, &[0, 8, is_deep.into()]);
        put_index(&mut blocks[0], ROOT_INDEX, &index);
        Ok(blocks)
    }
}

/// The last record reaches to the end of the block.
fn block_of(records: &[Record]) -> Block {
    let (mut block, mut at, mut last) = ([0; _], 0, 0);
    for record @ (name, inode, kind) in records {
        block.put_u32(at, *inode);
        block.put_u16(at + 4, record_bytes(record) as u16);
        block.put(at + 6, &[name.len() as u8, *kind as u8]);
        block.put(at + HEADER_BYTES, name);
        (last, at) = (at, at + record_bytes(record));
    }
    block.put_u16(last + 4, (BLOCK_BYTES - last) as u16);
    block
}

fn capacity(at: usize) -> usize {
    (BLOCK_BYTES - at) / 8
}

/// The first entry has the node's capacity and count in place of a hash.
fn put_index(block: &mut Block, at: usize, entries: &[(u32, u32)]) {
    for (place, (hash, child)) in (at..).step_by(8).zip(entries) {
        block.put(place, [*hash, *child].map(u32::to_le_bytes).as_flattened());
    }
    block.put_u16(at, capacity(at) as u16);
    block.put_u16(at + 2, entries.len() as u16);
}

/// ext4's "legacy" hash, the simplest that it knows.
fn hash(name: &[u8]) -> u32 {
    let (hash, _) = name.iter().fold((0x12A3_FE2Du32, 0x37AB_E8F9u32), |(current, previous), byte| {
        let next = previous.wrapping_add(current ^ (u32::from(*byte) * 7_152_373));
        (if next >> 31 == 1 { next - 0x7FFF_FFFF } else { next }, current)
    });
    hash << 1
}
