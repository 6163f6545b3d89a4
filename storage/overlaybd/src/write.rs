//! Writing a sealed layer from start to end, for imports and compaction.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::error::check_range;
use crate::{DATA_START, Error, Extent, PAGE, SECTOR, Source, write_header, write_index};

const CHUNK: u64 = 1 << 20;

/// Writes a layer from ranges given in ascending order. A page of the disk gets a page of the file.
pub struct LayerWriter<'a> {
    file: &'a File,
    virtual_size: u64,
    extents: Vec<Extent>,
    /// Data that belongs at `flushed` in the file.
    buffer: Vec<u8>,
    flushed: u64,
}

impl<'a> LayerWriter<'a> {
    /// Begins a layer in `file`.
    pub fn new(file: &'a File, virtual_size: u64) -> Result<Self, Error> {
        write_header(file, virtual_size)?;
        Ok(Self { file, virtual_size, extents: Vec::new(), buffer: Vec::new(), flushed: DATA_START })
    }

    /// Adds `data` at `offset` of the disk.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), Error> {
        self.extend(offset, data.len() as u64)?.copy_from_slice(data);
        Ok(())
    }

    /// Adds `len` bytes at `offset` of the disk, taken from `source` at `source_offset`.
    pub fn copy(
        &mut self,
        offset: u64,
        len: u64,
        source: &dyn Source,
        source_offset: u64,
    ) -> Result<(), Error> {
        for done in (0..len).step_by(CHUNK as usize) {
            source.read_into(self.extend(offset + done, CHUNK.min(len - done))?, source_offset + done)?;
        }
        Ok(())
    }

    /// Adds zeros, which take no room and hide lower layers.
    pub fn zero(&mut self, offset: u64, len: u64) -> Result<(), Error> {
        self.add(Extent { offset, len, data: None })
    }

    /// Finishes the layer.
    pub fn seal(mut self) -> Result<(), Error> {
        self.flush()?;
        Ok(write_index(self.file, self.virtual_size, self.flushed, self.extents.into_iter())?)
    }

    /// Adds an extent of data, and returns the room for its bytes.
    fn extend(&mut self, offset: u64, len: u64) -> Result<&mut [u8], Error> {
        if self.buffer.len() as u64 >= CHUNK {
            self.flush()?;
        }
        let end = self.flushed + self.buffer.len() as u64;
        let at = end + offset.wrapping_sub(end) % PAGE;
        self.add(Extent { offset, len, data: Some(at) })?;
        let start = (at - self.flushed) as usize;
        self.buffer.resize(start + len as usize, 0);
        Ok(&mut self.buffer[start..])
    }

    fn add(&mut self, extent: Extent) -> Result<(), Error> {
        check_sectors(extent.offset, extent.len, self.virtual_size)?;
        if self.extents.last().is_some_and(|last| last.end() > extent.offset) {
            let entry = self.extents.len() as u64;
            return Err(Error::CorruptIndex { entry, problem: "would be out of order" });
        }
        extent.append_to(&mut self.extents);
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Error> {
        self.file.write_all_at(&self.buffer, self.flushed)?;
        self.flushed += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }
}

pub(crate) fn check_sectors(offset: u64, len: u64, size: u64) -> Result<(), Error> {
    match [offset, len].into_iter().find(|value| !value.is_multiple_of(SECTOR)) {
        Some(value) => Err(Error::Unaligned(value)),
        None => check_range(offset, len, size),
    }
}

/// Writes a sparse raw image as one sealed layer, leaving out holes and zero pages.
pub fn import_raw(raw: &File, layer: &File) -> Result<(), Error> {
    let size = raw.size()?;
    check_sectors(0, size, size)?;
    let mut writer = LayerWriter::new(layer, size)?;
    let mut buffer = vec![0; CHUNK as usize];
    let mut at = 0;
    while at < size {
        at = match seek(raw, SeekFrom::Data(at)) {
            Ok(data) => data - data % PAGE,
            Err(Errno::NXIO) => break,
            // A block device knows no holes.
            Err(Errno::INVAL) => at,
            Err(error) => return Err(Error::Io(error.into())),
        };
        let chunk = &mut buffer[..CHUNK.min(size - at) as usize];
        raw.read_into(chunk, at)?;
        for page in chunk.chunks(PAGE as usize) {
            if page != &[0; PAGE as usize][..page.len()] {
                writer.write(at, page)?;
            }
            at += page.len() as u64;
        }
    }
    writer.seal()
}
