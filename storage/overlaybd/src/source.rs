//! Random access to bytes, so that each wrapping of a layer can be read through the one around it.

use std::fs::File;
use std::io::{ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use crate::Error;

/// Bytes that can be read at any offset, from any thread.
pub trait Source: Send + Sync {
    /// How many bytes there are.
    fn size(&self) -> Result<u64, Error>;
    /// Fills all of `buf` from `offset`.
    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error>;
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
