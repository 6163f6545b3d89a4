//! Random access to bytes, so that each wrapping of a layer can be read through the one around it.

use std::fs::File;
use std::io::{ErrorKind, Seek, SeekFrom};
use std::ops::{Deref, Range};
use std::os::unix::fs::FileExt;

use crate::Error;
use crate::error::check_range;

/// The zeros before and after a layer on a block device. They keep what a guest wrote further from both
/// ends than `blkid` looks.
pub const MARGIN: u64 = 8 << 20;

/// Bytes that can be read at any offset, from any thread.
pub trait Source: Send + Sync {
    /// How many bytes there are.
    fn size(&self) -> Result<u64, Error>;
    /// Fills all of `buf` from `offset`.
    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error>;

    /// Says that `ranges` will soon be read. A remote source begins to fetch them, and does not wait.
    fn prefetch(&self, _ranges: &[Range<u64>]) {}

    /// Says that `range` was read wrong. True if that was a copy, so that another read may do better.
    fn distrust(&self, _range: Range<u64>) -> bool {
        false
    }
}

/// A range of another source.
pub struct Window<S> {
    /// The other source.
    pub whole: S,
    /// Where the range begins.
    pub start: u64,
    /// Its length.
    pub size: u64,
}

impl<S: Deref<Target: Source> + Send + Sync> Window<S> {
    /// What lies between the [`MARGIN`]s of a device.
    pub fn within_margins(device: S) -> Result<Self, Error> {
        Ok(Self { size: device.size()?.saturating_sub(2 * MARGIN), start: MARGIN, whole: device })
    }

    fn shifted(&self, range: &Range<u64>) -> Range<u64> {
        self.start + range.start.min(self.size)..self.start + range.end.min(self.size)
    }
}

impl<S: Deref<Target: Source> + Send + Sync> Source for Window<S> {
    fn size(&self) -> Result<u64, Error> {
        Ok(self.size)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        check_range(offset, buf.len() as u64, self.size)?;
        self.whole.read_into(buf, self.start + offset)
    }

    fn prefetch(&self, ranges: &[Range<u64>]) {
        self.whole.prefetch(&ranges.iter().map(|range| self.shifted(range)).collect::<Vec<_>>());
    }

    fn distrust(&self, range: Range<u64>) -> bool {
        self.whole.distrust(self.shifted(&range))
    }
}

impl Source for File {
    fn size(&self) -> Result<u64, Error> {
        // Unlike the metadata, this also knows the size of a block device.
        Ok((&mut &*self).seek(SeekFrom::End(0))?)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        let len = buf.len();
        self.read_exact_at(buf, offset).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => {
                Error::Truncated(format!("the file ends within the {len} bytes at offset {offset}"))
            }
            _ => error.into(),
        })
    }
}

/// The `N` bytes at a fixed offset of a record.
pub(crate) fn field<const N: usize>(record: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| record[at + i])
}

pub(crate) fn u32_at(record: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(field(record, at))
}

pub(crate) fn u64_at(record: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(field(record, at))
}

pub(crate) fn put(record: &mut [u8], at: usize, bytes: &[u8]) {
    record[at..at + bytes.len()].copy_from_slice(bytes);
}
