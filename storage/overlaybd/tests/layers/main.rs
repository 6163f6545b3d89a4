//! The crate as its users see it.
#![allow(clippy::unwrap_used)]

mod damage;
mod model;
mod upstream;
mod writing;

use std::fs::File;
use std::os::unix::fs::FileExt;

use aenv_overlaybd::Source;

fn scratch() -> File {
    tempfile::tempfile().unwrap()
}

fn file_of(bytes: &[u8]) -> File {
    let file = scratch();
    file.write_all_at(bytes, 0).unwrap();
    file
}

fn contents(source: &dyn Source) -> Vec<u8> {
    let mut bytes = vec![0xEE; source.size().unwrap() as usize];
    source.read_into(&mut bytes, 0).unwrap();
    bytes
}

/// Bytes that differ from sector to sector and from seed to seed.
fn pattern(seed: u64, len: u64) -> Vec<u8> {
    (0..len).map(|i| ((seed << 32 | (i / 16)).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8).collect()
}
