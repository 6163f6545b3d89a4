//! A block of extended attributes.

use super::layout::{BLOCK_BYTES, Block, Fields, FieldsMut};
use crate::error::{Result, invalid};

const MAGIC: u32 = 0xEA02_0000;
const HEADER_BYTES: usize = 32;
const ENTRY_BYTES: usize = 16;
const PREFIXES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];

/// `None` if there is nothing to keep: no other name space exists in ext4, and SELinux's labels are
/// those of the host that built the image.
pub fn encode(xattrs: &[(Vec<u8>, Vec<u8>)]) -> Result<Option<Block>> {
    let mut entries = Vec::new();
    for (name, value) in xattrs.iter().filter(|(name, _)| name != b"security.selinux") {
        match PREFIXES.iter().find_map(|(index, prefix)| Some((*index, name.strip_prefix(*prefix)?))) {
            Some((index @ (2 | 3), b"")) => entries.push((index, &b""[..], stored_acl(value)?)),
            Some((index @ (1 | 4 | 6), name)) if (1..256).contains(&name.len()) && !name.contains(&0) => {
                entries.push((index, name, value.clone()));
            }
            _ => {}
        }
    }
    if entries.is_empty() {
        return Ok(None);
    }
    entries.sort_by_key(|(index, name, _)| (*index, name.len(), *name));
    entries.dedup_by_key(|(index, name, _)| (*index, *name));

    let mut block = [0; _];
    let (mut at, mut values_at, mut block_hash) = (HEADER_BYTES, BLOCK_BYTES, 0u32);
    for (index, name, value) in entries {
        let (end, padded) =
            (at + (ENTRY_BYTES + name.len()).next_multiple_of(4), value.len().next_multiple_of(4));
        // Four zero bytes end the list.
        if end + 4 + padded > values_at {
            return Err(invalid("its extended attributes take more than 4 KiB"));
        }
        values_at -= padded;
        block.put(values_at, &value);
        let hash = name.iter().fold(0u32, |hash, byte| hash.rotate_left(5) ^ u32::from(*byte));
        let hash = block[values_at..][..padded]
            .chunks(4)
            .fold(hash, |hash, word| hash.rotate_left(16) ^ word.u32_at(0));
        block.put(at, &[name.len() as u8, index]);
        block.put_u16(at + 2, if value.is_empty() { 0 } else { values_at as u16 });
        block.put_u32(at + 8, value.len() as u32);
        block.put_u32(at + 12, hash);
        block.put(at + ENTRY_BYTES, name);
        (at, block_hash) = (end, block_hash.rotate_left(16) ^ hash);
    }
    // One inode refers to it, and it is one block long.
    block.put(0, [MAGIC, 1, 1, block_hash].map(u32::to_le_bytes).as_flattened());
    Ok(Some(block))
}

/// On disk an ACL has another version, and only entries for a named user or group have an ID.
fn stored_acl(value: &[u8]) -> Result<Vec<u8>> {
    let malformed = || invalid("its ACL is malformed");
    let entries = value.strip_prefix(&2u32.to_le_bytes()).filter(|entries| entries.len() % 8 == 0);
    let mut stored = 1u32.to_le_bytes().to_vec();
    for entry in entries.ok_or_else(malformed)?.chunks(8) {
        stored.extend(match entry.u16_at(0) {
            0x02 | 0x08 => entry,
            0x01 | 0x04 | 0x10 | 0x20 => &entry[..4],
            _ => return Err(malformed()),
        });
    }
    Ok(stored)
}
