//! ZFile: any range reads as it was written; a damaged block is noticed; and damage under repaired checksums
//! gives an error, or the same bytes however they are asked for.

use std::sync::Arc;

use aenv_fuzz_kit::{Choices, Harness, Random, allocating_at_most, bytes_of, file_of};
use aenv_overlaybd::zfile::{Algorithm, Options, ZFile, compress};
use aenv_overlaybd::{Layer, Source};

use crate::lsmt::{check_index, read, write_layer};

/// Compresses some bytes or a layer, then damages the file.
pub const FILES: Harness = Harness::scripted(files);

const RECORD_BYTES: usize = 512;
const BLOCK_CRC_SEED: u32 = 100_007;

fn crc(seed: u32, bytes: &[u8]) -> [u8; 4] {
    (!crc32c::crc32c_append(!seed, bytes)).to_le_bytes()
}

fn field(file: &[u8], at: usize) -> usize {
    usize::from_le_bytes(*file[at..].first_chunk().unwrap())
}

/// Makes each checksum fit what the record at `at` says now.
fn repair(file: &mut [u8], at: usize) {
    let (table, blocks) = (field(file, at + 40), field(file, at + 48));
    if let Some(table) = file.get(table..table.saturating_add(blocks.saturating_mul(4))).map(<[u8]>::to_vec) {
        let (mut end, has_checksums) = (RECORD_BYTES, file[at + 88] != 0);
        for len in table.as_chunks().0.iter().filter(|_| has_checksums) {
            let start = end;
            end += u32::from_le_bytes(*len) as usize;
            if let Some((block, stated)) = file.get_mut(start..end).and_then(<[u8]>::split_last_chunk_mut) {
                *stated = crc(BLOCK_CRC_SEED, block);
            }
        }
        file[at + 64..][..4].copy_from_slice(&crc(0, &table));
    }
    let record = &mut file[at..at + RECORD_BYTES];
    record[28..32].fill(0);
    let digest = crc(0, record);
    record[28..32].copy_from_slice(&digest);
}

fn contents(choices: &mut Choices) -> Vec<u8> {
    if choices.one_in(4) {
        return write_layer(choices, &mut [0; 8192]);
    }
    let mut contents = Vec::new();
    for _ in 0..choices.below(6) {
        let pattern = Random(choices.below(4) as u64).bytes(choices.pick(&[1, 7, 64, 600]));
        contents.extend_from_slice(&pattern.repeat(choices.below(2048).div_ceil(pattern.len())));
    }
    contents
}

fn open(file: &[u8]) -> Option<ZFile> {
    let source = Arc::new(file_of(file));
    allocating_at_most((65 << 10) + 8 * file.len(), || ZFile::open(source).ok())
}

/// Its first megabyte.
fn try_read(zfile: &ZFile) -> Option<Vec<u8>> {
    let mut bytes = vec![0; zfile.size().unwrap().min(1 << 20) as usize];
    zfile.read_into(&mut bytes, 0).ok().map(|()| bytes)
}

fn check_ranges(choices: &mut Choices, zfile: &ZFile, expected: &[u8]) {
    for _ in 0..3 {
        let offset = choices.below(expected.len() + 1);
        let len = choices.below(expected.len() - offset + 1);
        assert!(read(zfile, offset as u64, len as u64) == expected[offset..][..len]);
        zfile.prefetch(&[0..len as u64, offset as u64..u64::MAX]);
    }
    assert!(zfile.read_into(&mut [0], zfile.size().unwrap()).is_err());
}

fn files(script: &[u8]) -> bool {
    let choices = &mut Choices(script);
    let options = Options {
        algorithm: choices.pick(&[Algorithm::Lz4, Algorithm::Zstd]),
        block_size: 512 << choices.below(8),
        checksums: !choices.one_in(4),
    };
    let (contents, out) = (contents(choices), file_of(&[]));
    compress(&file_of(&contents), &out, options).unwrap();
    let mut file = bytes_of(&out);
    check_ranges(choices, &open(&file).unwrap(), &contents);

    let table = field(&file, 40);
    if options.checksums && !contents.is_empty() {
        let mut flipped = file.clone();
        flipped[RECORD_BYTES + choices.below(table - RECORD_BYTES)] ^= 1 << choices.below(8);
        assert!(try_read(&open(&flipped).unwrap()).is_none());
    }

    // As upstream's writer may leave it, with only the trailer saying all.
    file[32] &= choices.pick(&[!0, !8]);
    let landmarks = [24, 64, RECORD_BYTES, choices.below(table), table, file.len() - RECORD_BYTES + 24];
    choices.damage(&mut file, &landmarks);
    if let Some(trailer) = file.len().checked_sub(RECORD_BYTES) {
        repair(&mut file, trailer);
        repair(&mut file, 0);
    }
    Layer::open(file_of(&file)).iter().for_each(check_index);
    let Some(zfile) = open(&file) else { return false };
    if let Some(whole) = allocating_at_most((2 << 20) + file.len(), || try_read(&zfile)) {
        check_ranges(choices, &zfile, &whole);
    }
    true
}

#[test]
fn seeded_zfile() {
    aenv_fuzz_kit::target(&[(FILES, 300)]);
}
