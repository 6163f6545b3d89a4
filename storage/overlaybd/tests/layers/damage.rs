//! Damaged files give errors that name the cause.

use aenv_overlaybd::zfile::{self, Algorithm, Options};
use aenv_overlaybd::{Error, Layer, LayerWriter, Source, Stack};
use proptest::prelude::*;

use crate::{contents, file_of, pattern, scratch};

const INDEX: usize = 4096 + 2 * 8192;
const TRAILER: usize = INDEX + 4096;

fn plain() -> Vec<u8> {
    let file = scratch();
    let mut writer = LayerWriter::new(&file, 1 << 16).unwrap();
    writer.write(0, &pattern(1, 8192)).unwrap();
    writer.write(32768, &pattern(2, 8192)).unwrap();
    writer.seal().unwrap();
    contents(&file)
}

fn compressed(algorithm: Algorithm, checksums: bool) -> Vec<u8> {
    let file = scratch();
    zfile::compress(&file_of(&plain()), &file, Options { algorithm, block_size: 4096, checksums }).unwrap();
    contents(&file)
}

fn in_tar(payload: &[u8]) -> Vec<u8> {
    let mut header = [0; 512];
    header[124..135].copy_from_slice(format!("{:011o}", payload.len()).as_bytes());
    header[148..156].fill(b' ');
    header[257..265].copy_from_slice(b"ustar\x0000");
    let sum: u32 = header.iter().map(|&byte| u32::from(byte)).sum();
    header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    [&header, payload, &[0; 1024]].concat()
}

fn read(bytes: &[u8]) -> Result<Vec<u8>, Error> {
    let stack = Stack::new(vec![Layer::open(file_of(bytes))?])?;
    let mut disk = vec![0; stack.virtual_size().min(1 << 20) as usize];
    stack.read_into(&mut disk, 0)?;
    Ok(disk)
}

fn with_word(mut bytes: Vec<u8>, at: usize, word: u64) -> Vec<u8> {
    bytes[at..at + 8].copy_from_slice(&word.to_le_bytes());
    bytes
}

#[test]
fn truncation_is_named_in_every_wrapping() {
    let zstd = compressed(Algorithm::Zstd, true);
    for whole in [plain(), in_tar(&plain()), in_tar(&zstd), zstd] {
        assert!(read(&whole).unwrap() == read(&plain()).unwrap());
        for len in [0, 100, 600, whole.len() / 2, whole.len() - 1025] {
            assert!(matches!(read(&whole[..len]), Err(Error::Truncated(_))), "cut to {len}");
        }
    }
}

#[test]
fn a_corrupt_index_or_trailer_is_named() {
    for (at, word, message) in [
        (0, 0, "not an OverlayBD layer"),
        (INDEX + 16, 8 | 16 << 50, "entry 1 is out of order"),
        (INDEX + 16, 64, "entry 1 is empty"),
        (INDEX + 16, 127 | 16 << 50, "entry 1 reaches past the virtual size"),
        (INDEX + 8, 0, "entry 0 points outside"),
        (INDEX + 8, (1 << 55) - 1, "entry 0 points outside"),
        (TRAILER + 32, u64::MAX, "lies outside the file"),
        (TRAILER + 40, 257, "lies outside the file"),
        (TRAILER + 40, u64::MAX, "index entries are more than the 1000000 allowed"),
        (TRAILER + 48, u64::MAX, "cannot be addressed"),
        (TRAILER + 132, 2, "version 2 is newer"),
    ] {
        let error = read(&with_word(plain(), at, word)).unwrap_err().to_string();
        assert!(error.contains(message), "{error:?} lacks {message:?}");
    }
}

#[test]
fn a_corrupt_block_fails_only_the_reads_that_need_it() {
    for algorithm in [Algorithm::Lz4, Algorithm::Zstd] {
        let mut bytes = compressed(algorithm, true);
        let table = u64::from_le_bytes(bytes[40..48].try_into().unwrap()) as usize;
        let first_block = u32::from_le_bytes(bytes[table..table + 4].try_into().unwrap()) as usize;
        bytes[512 + first_block + 20] ^= 1;
        let stack = Stack::new(vec![Layer::open(file_of(&bytes)).unwrap()]).unwrap();
        assert!(matches!(stack.read_into(&mut [0; 16], 0), Err(Error::CorruptBlock { block: 1, .. })));
        stack.read_into(&mut [0; 4096], 4096).unwrap();
    }
}

#[test]
fn absurd_counts_are_refused() {
    // Without the flag for digests, as in old files, nothing but plausibility guards the fields.
    let legacy = with_word(compressed(Algorithm::Lz4, true), 32, 0x0B);
    assert!(read(&legacy).is_ok());
    assert!(matches!(read(&with_word(legacy.clone(), 48, u64::MAX)), Err(Error::Corrupt(_))));
    assert!(matches!(
        read(&with_word(with_word(legacy, 48, 1 << 50), 56, 1 << 62)),
        Err(Error::Truncated(_))
    ));
    let layer = Layer::open(file_of(&plain())).unwrap();
    assert!(matches!(Stack::new(vec![layer; 256]), Err(Error::TooMany { what: "layers", .. })));
}

/// A file of 100 GB, as a registry may pretend to have: a start, an end, and plausible filling.
struct Pretended(Vec<u8>, Vec<u8>);

impl Source for Pretended {
    fn size(&self) -> Result<u64, Error> {
        Ok(100_000_000_000)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        let end = self.size()? - self.1.len() as u64;
        for (at, byte) in (offset..).zip(buf) {
            let given = at.checked_sub(end).map_or(self.0.get(at as usize), |at| self.1.get(at as usize));
            *byte = given.copied().unwrap_or(u8::from(at % 4 == 0));
        }
        Ok(())
    }
}

#[test]
fn an_index_or_a_table_of_a_billion_entries_is_refused_unread() {
    aenv_test_support::cap::capped(32, || {
        const BILLION: u64 = 1_000_000_000;
        let lsmt = with_word(plain(), TRAILER + 40, BILLION);
        let lsmt = Pretended(lsmt[..4096].into(), lsmt[TRAILER..].into());
        let fields = [(32, 0x0B), (40, 50 * BILLION), (48, BILLION), (56, BILLION * 4096)];
        let header = compressed(Algorithm::Lz4, true)[..512].into();
        let zfile = fields.into_iter().fold(header, |header, (at, word)| with_word(header, at, word));
        for (layer, expected) in [
            (lsmt, "1000000000 index entries are more than the 1000000 allowed"),
            (Pretended(zfile, Vec::new()), "1000000000 ZFile blocks are more than the 67108864 allowed"),
        ] {
            assert_eq!(Layer::open(layer).err().unwrap().to_string(), expected);
        }
    });
}

proptest! {
    #[test]
    fn checksums_let_no_damage_through(at: prop::sample::Index, flip in 1..=255u8) {
        let mut bytes = compressed(Algorithm::Zstd, true);
        *at.get_mut(&mut bytes) ^= flip;
        if let Ok(disk) = read(&bytes) {
            prop_assert!(disk == read(&plain()).unwrap());
        }
    }

    #[test]
    fn damage_without_checksums_is_an_error_or_a_disk_but_no_panic(
        lz4: bool,
        words in prop::collection::vec((any::<prop::sample::Index>(), any::<u64>(), 0..64u32), 1..4),
    ) {
        let algorithm = if lz4 { Algorithm::Lz4 } else { Algorithm::Zstd };
        let (mut lsmt, mut zfile) = (plain(), with_word(compressed(algorithm, false), 32, 0x0B));
        for (at, word, shift) in words {
            let fields = [INDEX, INDEX + 8, INDEX + 16, INDEX + 24, TRAILER + 32, TRAILER + 40, TRAILER + 48];
            lsmt = with_word(lsmt, *at.get(&fields), word >> shift);
            let anywhere = at.index(zfile.len() - 8);
            zfile = with_word(zfile, if shift % 2 == 0 { anywhere } else { 40 + 8 * at.index(6) }, word >> shift);
        }
        for bytes in [lsmt, zfile] {
            prop_assert!(!matches!(read(&bytes), Err(Error::Io(_))), "damage was blamed on the file system");
        }
    }
}
