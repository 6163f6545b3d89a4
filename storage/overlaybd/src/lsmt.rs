//! The bytes of an LSMT file: header, data, index, trailer.
//!
//! Writing allocates nothing, so that a forked child of a threaded process may do it, and moves whole
//! aligned pages, so that it works on an `O_DIRECT` file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::Extent;
use crate::source::{put, u32_at, u64_at};

/// The unit of the index: every offset and length in a layer is a multiple of it.
pub const SECTOR: u64 = 512;
/// The alignment of the data that this crate writes.
pub const PAGE: u64 = 4096;
/// Where a layer's data begins, after its header.
pub const DATA_START: u64 = 4096;
/// The most index entries, padding included, that upstream accepts in a layer.
pub const MAX_ENTRIES: u64 = 1_000_000;
/// The most layers that upstream accepts in a stack.
pub const MAX_LAYERS: usize = 255;

pub(crate) const RECORD_BYTES: usize = 4096;
pub(crate) const ENTRY_BYTES: usize = 16;
/// The index is padded to whole pages.
pub(crate) const ENTRIES_PER_PAGE: u64 = PAGE / ENTRY_BYTES as u64;
/// The longest run of whole pages that an entry's 14 bits of length hold.
pub(crate) const MAX_ENTRY_LEN: u64 = 16_376 * SECTOR;
pub(crate) const VERSION: u8 = 1;

const MAGIC: &[u8; 24] = b"LSMT\0\x01\x02\0\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";
const FIELDS_BYTES: u32 = 390;
const FLAG_HEADER: u32 = 1;
const FLAG_DATA: u32 = 2;
const FLAG_SEALED: u32 = 4;
const OFFSET_BITS: u32 = 50;
const PADDING_OFFSET: u64 = (1 << OFFSET_BITS) - 1;
const ZEROED: u64 = 1 << 55;

/// The largest disk that an entry can address.
pub(crate) const MAX_VIRTUAL_SIZE: u64 = PADDING_OFFSET * SECTOR;

#[repr(align(4096))]
pub(crate) struct Aligned<const N: usize>(pub [u8; N]);

/// A header or a trailer; they share one layout.
pub(crate) struct Record {
    flags: u32,
    pub index_offset: u64,
    pub entries: u64,
    pub virtual_size: u64,
    pub version: u8,
}

impl Record {
    pub fn decode(bytes: &[u8; RECORD_BYTES]) -> Option<Self> {
        bytes.starts_with(MAGIC).then(|| Self {
            flags: u32_at(bytes, 28),
            index_offset: u64_at(bytes, 32),
            entries: u64_at(bytes, 40),
            virtual_size: u64_at(bytes, 48),
            version: bytes[132],
        })
    }

    pub fn is_sealed_trailer(&self) -> bool {
        self.flags & (FLAG_HEADER | FLAG_DATA | FLAG_SEALED) == FLAG_DATA | FLAG_SEALED
    }

    fn write(&self, file: &File, at: u64) -> io::Result<()> {
        let mut page = Aligned([0; RECORD_BYTES]);
        put(&mut page.0, 0, MAGIC);
        put(&mut page.0, 24, &FIELDS_BYTES.to_le_bytes());
        put(&mut page.0, 28, &self.flags.to_le_bytes());
        put(&mut page.0, 32, &self.index_offset.to_le_bytes());
        put(&mut page.0, 40, &self.entries.to_le_bytes());
        put(&mut page.0, 48, &self.virtual_size.to_le_bytes());
        put(&mut page.0, 132, &[self.version, 1]);
        file.write_all_at(&page.0, at)
    }
}

/// An entry's extent, or `None` for padding. No value can overflow: the fields are too narrow.
pub(crate) fn decode_entry(bytes: &[u8]) -> Option<Extent> {
    let (range, target) = (u64_at(bytes, 0), u64_at(bytes, 8));
    (range & PADDING_OFFSET != PADDING_OFFSET).then(|| Extent {
        offset: (range & PADDING_OFFSET) * SECTOR,
        len: (range >> OFFSET_BITS) * SECTOR,
        data: (target & ZEROED == 0).then(|| (target & (ZEROED - 1)) * SECTOR),
    })
}

/// Writes the header of a layer that [`write_index`] will seal.
pub fn write_header(file: &File, virtual_size: u64) -> io::Result<()> {
    let flags = FLAG_HEADER | FLAG_DATA | FLAG_SEALED;
    Record { flags, index_offset: 0, entries: 0, virtual_size, version: VERSION }.write(file, 0)
}

/// Seals a layer whose data ends at `data_end`: appends the index and the trailer, and cuts the file there.
///
/// `extents` are sorted, disjoint and made of whole sectors. One too long for an entry is split.
pub fn write_index(
    file: &File,
    virtual_size: u64,
    data_end: u64,
    extents: impl Iterator<Item = Extent>,
) -> io::Result<()> {
    let index_offset = data_end.max(DATA_START).next_multiple_of(PAGE);
    let mut index = IndexWriter { buffer: Aligned([0; _]), file, filled: 0, at: index_offset, entries: 0 };
    for extent in extents {
        if (extent.offset | extent.len | extent.data.unwrap_or(0)) % SECTOR != 0 {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        for skip in (0..extent.len).step_by(MAX_ENTRY_LEN as usize) {
            let sectors = (extent.len - skip).min(MAX_ENTRY_LEN) / SECTOR;
            // Upstream wants even a zeroed entry to point into the data.
            let target = extent.data.map_or(ZEROED | (DATA_START / SECTOR), |at| (at + skip) / SECTOR);
            index.push(((extent.offset + skip) / SECTOR) | (sectors << OFFSET_BITS), target)?;
        }
    }
    while !index.entries.is_multiple_of(ENTRIES_PER_PAGE) {
        index.push(PADDING_OFFSET, 0)?;
    }
    index.flush()?;
    let flags = FLAG_DATA | FLAG_SEALED;
    Record { flags, index_offset, entries: index.entries, virtual_size, version: VERSION }
        .write(file, index.at)?;
    file.set_len(index.at + RECORD_BYTES as u64)
}

struct IndexWriter<'a> {
    buffer: Aligned<{ 32 << 10 }>,
    file: &'a File,
    filled: usize,
    at: u64,
    entries: u64,
}

impl IndexWriter<'_> {
    fn push(&mut self, range: u64, target: u64) -> io::Result<()> {
        if self.filled == self.buffer.0.len() {
            self.flush()?;
        }
        put(&mut self.buffer.0, self.filled, &range.to_le_bytes());
        put(&mut self.buffer.0, self.filled + 8, &target.to_le_bytes());
        self.filled += ENTRY_BYTES;
        self.entries += 1;
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.buffer.0[..self.filled], self.at)?;
        self.at += self.filled as u64;
        self.filled = 0;
        Ok(())
    }
}
