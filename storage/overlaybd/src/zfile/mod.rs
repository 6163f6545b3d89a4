//! ZFile: a file compressed in independent blocks, so that any part can be read alone.
//!
//! The layout is a header, the blocks, a table of their stored lengths, and a trailer.

mod read;
mod record;
mod write;

pub use read::ZFile;
pub use write::compress;

/// How a block is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// A raw LZ4 block.
    Lz4,
    /// A zstd frame.
    Zstd,
}

impl std::fmt::Display for Algorithm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        })
    }
}

/// How a file is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// The algorithm of every block.
    pub algorithm: Algorithm,
    /// The size of a block before compression: a power of two, up to 64 KiB.
    pub block_size: u32,
    /// Whether a CRC32C follows each block.
    pub checksums: bool,
}

impl Options {
    fn check(&self) -> Result<(), crate::Error> {
        if !self.block_size.is_power_of_two() || !(512..=64 << 10).contains(&self.block_size) {
            return Err(crate::Error::Unsupported(format!("a ZFile block size of {}", self.block_size)));
        }
        Ok(())
    }
}

const BLOCK_CRC_SEED: u32 = 100_007;

/// Upstream's CRC32C, which omits the usual inversions before and after.
fn crc(seed: u32, data: &[u8]) -> u32 {
    !crc32c::crc32c_append(!seed, data)
}

#[cfg(test)]
mod tests {
    #[test]
    fn crc_matches_upstreams_check_values() {
        assert_eq!(super::crc(0, b"123456789"), 0x58E3_FA20);
        assert_eq!(super::crc(super::BLOCK_CRC_SEED, b"123456789"), 0x3C9B_D4E0);
    }
}
