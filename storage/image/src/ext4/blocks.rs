//! The disk's blocks: read from the layers below, written to one new layer.
//!
//! A block is written at most once, in any order.

use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};

use aenv_overlaybd::{DATA_START, Extent, Source, Stack, write_header, write_index};

use super::layout::{BLOCK_BYTES, Block, bytes_of};
use crate::Result;

pub struct Blocks<'a> {
    below: &'a Stack,
    out: BufWriter<&'a File>,
    written: u64,
    extents: Vec<Extent>,
}

impl<'a> Blocks<'a> {
    pub fn new(below: &'a Stack, file: &'a File) -> Result<Self> {
        let mut out = BufWriter::with_capacity(256 << 10, file);
        out.seek(SeekFrom::Start(DATA_START))?;
        Ok(Self { below, out, written: DATA_START, extents: Vec::new() })
    }

    /// The block as the layers below have it.
    pub fn read(&self, number: u32) -> Result<Block> {
        let mut block = [0; _];
        if self.below.virtual_size() > 0 {
            self.below.read_into(&mut block, bytes_of(number))?;
        }
        Ok(block)
    }

    /// A block that may be this layer's. Until the metadata is written, its extents are in order.
    pub fn read_back(&mut self, number: u32) -> Result<Block> {
        let offset = bytes_of(number);
        let after = self.extents.partition_point(|extent| extent.end() <= offset);
        let Some(extent) = self.extents.get(after).filter(|extent| extent.offset <= offset) else {
            return self.read(number);
        };
        let mut block = [0; _];
        if let Some(at) = extent.data {
            self.out.flush()?;
            self.out.get_ref().read_into(&mut block, at + offset - extent.offset)?;
        }
        Ok(block)
    }

    /// Writes whole blocks. If they are all zeros they take no room.
    pub fn write(&mut self, first: u32, data: &[u8]) -> Result<()> {
        if data.chunks(BLOCK_BYTES).all(|block| block == [0; BLOCK_BYTES]) {
            self.zero(first, (data.len() / BLOCK_BYTES) as u32);
            return Ok(());
        }
        self.out.write_all(data)?;
        self.note(Extent { offset: bytes_of(first), len: data.len() as u64, data: Some(self.written) });
        self.written += data.len() as u64;
        Ok(())
    }

    fn zero(&mut self, first: u32, count: u32) {
        self.note(Extent { offset: bytes_of(first), len: bytes_of(count), data: None });
    }

    /// Writes a block, unless the layers below have the same.
    pub fn update(&mut self, number: u32, block: &Block) -> Result<()> {
        if self.read(number)? == *block { Ok(()) } else { self.write(number, block) }
    }

    fn note(&mut self, next: Extent) {
        match self.extents.last_mut() {
            Some(last) if last.end() == next.offset && last.data.map(|at| at + last.len) == next.data => {
                last.len += next.len;
            }
            _ => self.extents.push(next),
        }
    }

    pub fn seal(mut self, virtual_size: u64) -> Result<()> {
        self.out.flush()?;
        self.extents.sort_unstable_by_key(|extent| extent.offset);
        write_header(self.out.get_ref(), virtual_size)?;
        Ok(write_index(self.out.get_ref(), virtual_size, self.written, self.extents.into_iter())?)
    }
}
