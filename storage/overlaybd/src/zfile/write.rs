//! Writing a ZFile.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use super::record::{RECORD_BYTES, Record};
use super::{Algorithm, BLOCK_CRC_SEED, Options, crc};
use crate::{Error, Source};

/// A multiple of every block size.
const CHUNK: usize = 1 << 20;

/// Replaces the contents of `file` with `source`, compressed.
pub fn compress(source: &dyn Source, file: &File, options: Options) -> Result<(), Error> {
    options.check()?;
    file.set_len(0)?;
    let size = source.size()?;
    let mut out = BufWriter::with_capacity(CHUNK, file);
    out.seek(SeekFrom::Start(RECORD_BYTES))?;
    let mut zstd = zstd::bulk::Compressor::new(zstd::DEFAULT_COMPRESSION_LEVEL)?;
    let mut chunk = vec![0; CHUNK];
    let mut compressed = vec![0; 2 * options.block_size as usize];
    let (mut table, mut table_offset) = (Vec::new(), RECORD_BYTES);
    for at in (0..size).step_by(CHUNK) {
        let chunk = &mut chunk[..(size - at).min(CHUNK as u64) as usize];
        source.read_into(chunk, at)?;
        for block in chunk.chunks(options.block_size as usize) {
            let mut len = match options.algorithm {
                Algorithm::Lz4 => {
                    lz4_flex::block::compress_into(block, &mut compressed).map_err(io::Error::other)?
                }
                Algorithm::Zstd => zstd.compress_to_buffer(block, compressed.as_mut_slice())?,
            };
            out.write_all(&compressed[..len])?;
            if options.checksums {
                out.write_all(&crc(BLOCK_CRC_SEED, &compressed[..len]).to_le_bytes())?;
                len += 4;
            }
            table.extend_from_slice(&(len as u32).to_le_bytes());
            table_offset += len as u64;
        }
    }
    let blocks = table.len() as u64 / 4;
    let record = Record { table_offset, blocks, size, table_crc: Some(crc(0, &table)), options };
    out.write_all(&table)?;
    out.write_all(&record.trailer())?;
    out.flush()?;
    Ok(file.write_all_at(&record.header(), 0)?)
}
