//! A checksum for each page of a bare layer's file, kept in a file beside it, since LSMT has none of its own.
//!
//! That file is `AENVSUMS`, a version, the CRC32C of the table, the layer's ID, and the table: a CRC32C for
//! each page. A page whose entry is zero or missing has no checksum yet, so the file can be used while it
//! is being filled.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::error::check_range;
use crate::source::{field, u32_at};
use crate::{Error, PAGE, Source, page_crc};

const MAGIC: &[u8; 8] = b"AENVSUMS";
const VERSION: u32 = 1;
const HEADER_BYTES: u64 = 32;
const ENTRY_BYTES: u64 = 4;
/// How much of a layer, or of a table, is read at once.
const CHUNK: u64 = 1 << 20;

/// One for each page of `parts`, and never zero.
fn checksums(parts: &[&[u8]]) -> Vec<u32> {
    let pages = Vec::from_iter(parts.iter().flat_map(|part| part.chunks(PAGE as usize)));
    page_crc::of_each(&pages).into_iter().map(|crc| crc.max(1)).collect()
}

/// The open file of a layer's checksums.
pub struct Checksums(pub File);

impl Checksums {
    /// The path of the checksums of the layer at `layer`.
    pub fn beside(layer: &Path) -> PathBuf {
        layer.with_extension("sums")
    }

    /// Fills the file from the layer that has this ID.
    pub fn compute(&self, id: [u8; 16], layer: &dyn Source) -> Result<(), Error> {
        let header = |table_crc: u32| {
            self.0.write_all_at(
                &[&MAGIC[..], &VERSION.to_le_bytes(), &table_crc.to_le_bytes(), &id].concat(),
                0,
            )
        };
        header(0)?;
        let size = layer.size()?;
        let (mut buffer, mut table_crc) = (vec![0; CHUNK.min(size) as usize], 0);
        for at in (0..size).step_by(CHUNK as usize) {
            let chunk = &mut buffer[..CHUNK.min(size - at) as usize];
            layer.read_into(chunk, at)?;
            let entries: Vec<u8> = checksums(&[chunk]).into_iter().flat_map(u32::to_le_bytes).collect();
            self.0.write_all_at(&entries, HEADER_BYTES + at / PAGE * ENTRY_BYTES)?;
            table_crc = crc32c::crc32c_append(table_crc, &entries);
        }
        self.0.set_len(HEADER_BYTES + size.div_ceil(PAGE) * ENTRY_BYTES)?;
        Ok(header(table_crc.max(1))?)
    }

    /// Whether the file has been filled to its end, and is itself undamaged.
    pub fn is_whole(&self) -> Result<bool, Error> {
        let size = self.0.size()?;
        if size < HEADER_BYTES {
            return Ok(false);
        }
        let (mut header, mut table_crc) = ([0; HEADER_BYTES as usize], 0);
        self.0.read_into(&mut header, 0)?;
        for at in (HEADER_BYTES..size).step_by(CHUNK as usize) {
            let mut entries = vec![0; CHUNK.min(size - at) as usize];
            self.0.read_into(&mut entries, at)?;
            table_crc = crc32c::crc32c_append(table_crc, &entries);
        }
        Ok(header.starts_with(MAGIC)
            && u32_at(&header, 8) == VERSION
            && u32_at(&header, 12) == table_crc.max(1))
    }

    /// The ID of their layer.
    pub fn layer_id(&self) -> io::Result<[u8; 16]> {
        let mut header = [0; HEADER_BYTES as usize];
        self.0.read_exact_at(&mut header, 0).map(|()| field(&header, 16))
    }

    /// Checks `bytes`, which were read from the start of a page up to the end of one, or of the layer.
    pub fn check(&self, bytes: &[u8], offset: u64) -> Result<(), Error> {
        self.check_parts(&[bytes], offset)
    }

    /// The same for bytes that lie apart. Each part but the last is whole pages.
    pub fn check_parts(&self, parts: &[&[u8]], offset: u64) -> Result<(), Error> {
        let found = checksums(parts);
        let mut entries = vec![0; found.len() * ENTRY_BYTES as usize];
        let known = self.0.read_at(&mut entries, HEADER_BYTES + offset / PAGE * ENTRY_BYTES)?;
        let expected = entries[..known].as_chunks().0.iter().copied().map(u32::from_le_bytes);
        match expected.zip(found).position(|(expected, found)| expected != 0 && expected != found) {
            Some(page) => Err(Error::Damaged(offset + page as u64 * PAGE)),
            None => Ok(()),
        }
    }
}

/// A bare layer that gives only bytes which have passed their checksums.
pub struct Checked<S> {
    layer: S,
    size: u64,
    checksums: Checksums,
}

impl<S: Source> Checked<S> {
    /// Joins a layer and its checksums.
    pub fn new(layer: S, checksums: Checksums) -> Result<Self, Error> {
        Ok(Self { size: layer.size()?, layer, checksums })
    }

    /// Its checksums.
    pub fn checksums(&self) -> &Checksums {
        &self.checksums
    }

    /// Reads all of it, and gives the offset of each page that fails.
    pub fn damaged_pages(&self) -> Result<Vec<u64>, Error> {
        let (mut buffer, mut damaged, mut at) = (vec![0; CHUNK as usize], Vec::new(), 0);
        while at < self.size {
            let chunk = &mut buffer[..CHUNK.min(self.size - at) as usize];
            at = match self.read_into(chunk, at) {
                Err(Error::Damaged(page)) => {
                    damaged.push(page);
                    page + PAGE
                }
                outcome => outcome.map(|()| at + CHUNK)?,
            };
        }
        Ok(damaged)
    }
}

impl<S: Source> Source for Checked<S> {
    fn size(&self) -> Result<u64, Error> {
        Ok(self.size)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        check_range(offset, buf.len() as u64, self.size)?;
        let end = offset + buf.len() as u64;
        let pages = offset - offset % PAGE..end.next_multiple_of(PAGE).min(self.size);
        if pages == (offset..end) {
            return self.layer.read_into(buf, offset).and_then(|()| self.checksums.check(buf, offset));
        }
        let mut whole = vec![0; (pages.end - pages.start) as usize];
        self.read_into(&mut whole, pages.start)?;
        buf.copy_from_slice(&whole[(offset - pages.start) as usize..][..buf.len()]);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SIZE: usize = 5 * PAGE as usize + 512;

    fn checked() -> (Checked<File>, Vec<u8>) {
        let (layer, checksums) = (tempfile::tempfile().unwrap(), Checksums(tempfile::tempfile().unwrap()));
        let bytes = Vec::from_iter((0..SIZE).map(|at| (at % 251) as u8));
        layer.write_all_at(&bytes, 0).unwrap();
        assert!(!checksums.is_whole().unwrap() && checksums.check(&bytes, 0).is_ok());
        checksums.compute([7; 16], &layer).unwrap();
        (Checked::new(layer, checksums).unwrap(), bytes)
    }

    proptest! {
        #[test]
        fn a_read_fails_exactly_if_it_touches_a_damaged_page(at in 0..SIZE, start in 0..SIZE, len in 1..SIZE) {
            let ((checked, bytes), page) = (checked(), at as u64 / PAGE);
            checked.layer.write_all_at(&[!bytes[at]], at as u64).unwrap();
            let end = (start + len).min(SIZE);
            let mut read = vec![0; end - start];
            let outcome = checked.read_into(&mut read, start as u64);
            if (start as u64 / PAGE..(end as u64).div_ceil(PAGE)).contains(&page) {
                prop_assert!(matches!(outcome, Err(Error::Damaged(found)) if found == page * PAGE));
            } else {
                prop_assert!(outcome.is_ok() && read == bytes[start..end]);
            }
            prop_assert_eq!(checked.damaged_pages().unwrap(), [page * PAGE]);
        }
    }

    #[test]
    fn a_pages_checksum_is_its_crc32c() {
        let (_, bytes) = checked();
        assert_eq!(checksums(&[&bytes]), Vec::from_iter(bytes.chunks(PAGE as usize).map(crc32c::crc32c)));
    }

    #[test]
    fn damage_to_the_checksums_is_told_from_damage_to_the_layer() {
        let (Checked { checksums, .. }, _) = checked();
        assert!(checksums.is_whole().unwrap() && checksums.layer_id().unwrap() == [7; 16]);
        checksums.0.write_all_at(b"oops", HEADER_BYTES + ENTRY_BYTES).unwrap();
        assert!(!checksums.is_whole().unwrap());
    }
}
