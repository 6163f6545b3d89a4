//! Reading any range of a ZFile. Each block is checked whenever it is read.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use zstd::zstd_safe::{DCtx, get_error_name};

use super::record::{MAGIC, RECORD_BYTES, Record};
use super::{Algorithm, BLOCK_CRC_SEED, Options, crc};
use crate::error::check_range;
use crate::source::u32_at;
use crate::{Error, Source};

/// How many blocks one read of the underlying file fetches at most.
const BATCH: usize = 64;
/// Each takes eight bytes of memory. In upstream's smallest blocks, so many hold 256 GiB.
const MAX_BLOCKS: u64 = 64 << 20;

thread_local! {
    static ZSTD: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// The uncompressed contents of a ZFile.
pub struct ZFile {
    source: Arc<dyn Source>,
    options: Options,
    size: u64,
    /// Where each block begins, and where the last one ends.
    starts: Vec<u64>,
}

impl ZFile {
    /// Whether `source` begins like a ZFile.
    pub fn is_in(source: &dyn Source) -> Result<bool, Error> {
        let mut magic = [0; MAGIC.len()];
        if source.size()? >= magic.len() as u64 {
            source.read_into(&mut magic, 0)?;
        }
        Ok(&magic == MAGIC)
    }

    /// Reads and validates the table of blocks.
    pub fn open(source: Arc<dyn Source>) -> Result<Self, Error> {
        let record = read_record(&*source)?;
        let starts = read_table(&*source, &record)?;
        Ok(Self { source, options: record.options, size: record.size, starts })
    }

    /// How the file is compressed.
    pub fn options(&self) -> Options {
        self.options
    }

    fn decompress(&self, mut stored: &[u8], out: &mut [u8]) -> Result<(), String> {
        if self.options.checksums {
            let (compressed, stated) = stored.split_last_chunk().ok_or("it is too short")?;
            if crc(BLOCK_CRC_SEED, compressed) != u32::from_le_bytes(*stated) {
                return Err("it fails its checksum".into());
            }
            stored = compressed;
        }
        let len = match self.options.algorithm {
            Algorithm::Lz4 => {
                lz4_flex::block::decompress_into(stored, out).map_err(|error| error.to_string())?
            }
            Algorithm::Zstd => {
                ZSTD.with_borrow_mut(|zstd| zstd.decompress(out, stored)).map_err(get_error_name)?
            }
        };
        if len != out.len() {
            return Err(format!("it holds {len} bytes instead of {}", out.len()));
        }
        Ok(())
    }

    /// Where the blocks are that hold `range`.
    fn stored(&self, range: &Range<u64>) -> Range<u64> {
        let block_size = u64::from(self.options.block_size);
        let [start, end] = [range.start, range.end].map(|at| at.min(self.size));
        self.starts[(start / block_size) as usize]..self.starts[end.div_ceil(block_size) as usize]
    }

    fn read_blocks(&self, mut buf: &mut [u8], mut offset: u64) -> Result<(), Error> {
        check_range(offset, buf.len() as u64, self.size)?;
        let block_size = u64::from(self.options.block_size);
        let end_block = (offset + buf.len() as u64).div_ceil(block_size) as usize;
        let (mut stored, mut partial) = (Vec::new(), Vec::new());
        while !buf.is_empty() {
            let first = (offset / block_size) as usize;
            let starts = &self.starts[first..=end_block.min(first + BATCH)];
            stored.resize((starts[starts.len() - 1] - starts[0]) as usize, 0);
            self.source.read_into(&mut stored, starts[0])?;
            for (block, bounds) in (first as u64..).zip(starts.windows(2)) {
                let stored = &stored[(bounds[0] - starts[0]) as usize..(bounds[1] - starts[0]) as usize];
                let corrupt = |problem| Error::CorruptBlock { block, problem };
                let len = block_size.min(self.size - block * block_size) as usize;
                let skip = (offset % block_size) as usize;
                let (out, rest) = buf.split_at_mut(buf.len().min(len - skip));
                if out.len() == len {
                    self.decompress(stored, out).map_err(corrupt)?;
                } else {
                    partial.resize(len, 0);
                    self.decompress(stored, &mut partial).map_err(corrupt)?;
                    out.copy_from_slice(&partial[skip..skip + out.len()]);
                }
                offset += out.len() as u64;
                buf = rest;
            }
        }
        Ok(())
    }
}

impl Source for ZFile {
    fn size(&self) -> Result<u64, Error> {
        Ok(self.size)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        match self.read_blocks(buf, offset) {
            Err(Error::CorruptBlock { .. }) if self.distrust(offset..offset + buf.len() as u64) => {
                self.read_blocks(buf, offset)
            }
            outcome => outcome,
        }
    }

    fn prefetch(&self, ranges: &[Range<u64>]) {
        self.source.prefetch(&ranges.iter().map(|range| self.stored(range)).collect::<Vec<_>>());
    }

    fn distrust(&self, range: Range<u64>) -> bool {
        self.source.distrust(self.stored(&range))
    }
}

fn read_record(source: &dyn Source) -> Result<Record, Error> {
    let stored_size = source.size()?;
    let truncated = || Error::Truncated(format!("its {stored_size} bytes do not end in a ZFile trailer"));
    if stored_size < 2 * RECORD_BYTES {
        return Err(truncated());
    }
    let mut bytes = [0; _];
    source.read_into(&mut bytes, 0)?;
    if !bytes.starts_with(MAGIC) {
        return Err(Error::NotALayer("ZFile"));
    }
    let from_header = Record::is_final(&bytes);
    if !from_header {
        source.read_into(&mut bytes, stored_size - RECORD_BYTES)?;
        if !bytes.starts_with(MAGIC) {
            return Err(truncated());
        }
    }
    let record = Record::decode(bytes)?;
    let Record { table_offset, blocks, size, .. } = record;
    if blocks != size.div_ceil(record.options.block_size.into()) {
        return Err(Error::Corrupt(format!("{blocks} ZFile blocks cannot hold {size} bytes")));
    }
    if table_offset.saturating_add(blocks * 4) > stored_size - RECORD_BYTES {
        return Err(match from_header {
            true => truncated(),
            false => Error::Corrupt(format!("a table of {blocks} ZFile blocks lies outside the file")),
        });
    }
    if blocks > MAX_BLOCKS {
        return Err(Error::TooMany { what: "ZFile blocks", count: blocks, limit: MAX_BLOCKS });
    }
    Ok(record)
}

/// Grows with what was read and found plausible, not with what the record claims.
fn read_table(source: &dyn Source, record: &Record) -> Result<Vec<u64>, Error> {
    let longest = 2 * record.options.block_size;
    let (mut starts, mut end, mut table_crc) = (vec![RECORD_BYTES], RECORD_BYTES, 0);
    let mut buffer = vec![0; 64 << 10];
    let table_bytes = record.blocks * 4;
    for done in (0..table_bytes).step_by(buffer.len()) {
        let len = buffer.len().min((table_bytes - done) as usize);
        source.read_into(&mut buffer[..len], record.table_offset + done)?;
        table_crc = crc(table_crc, &buffer[..len]);
        for stored in buffer[..len].chunks_exact(4).map(|entry| u32_at(entry, 0)) {
            end += u64::from(stored);
            if stored == 0 || stored > longest || end > record.table_offset {
                let block = starts.len() - 1;
                return Err(Error::Corrupt(format!("the ZFile table gives block {block} {stored} bytes")));
            }
            starts.push(end);
        }
    }
    if record.table_crc.is_some_and(|stated| stated != table_crc) {
        return Err(Error::Corrupt("the ZFile table fails its checksum".into()));
    }
    Ok(starts)
}
