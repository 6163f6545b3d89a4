//! A ZFile's header and trailer, which share one layout.

use super::{Algorithm, Options, crc};
use crate::Error;
use crate::source::{put, u32_at, u64_at};

pub const RECORD_BYTES: u64 = 512;
pub const MAGIC: &[u8; 24] = b"ZFile\0\x01\0tuji.yyf@Alibaba";

const FIELDS_BYTES: u32 = 96;
const FLAG_HEADER: u64 = 1;
const FLAG_DATA: u64 = 2;
const FLAG_SEALED: u64 = 4;
const FLAG_HEADER_IS_FINAL: u64 = 8;
const FLAG_DIGESTS: u64 = 16;

pub type Bytes = [u8; RECORD_BYTES as usize];

pub struct Record {
    pub table_offset: u64,
    pub blocks: u64,
    pub size: u64,
    /// Old files have none.
    pub table_crc: Option<u32>,
    pub options: Options,
}

impl Record {
    /// Whether a header says all that the trailer would.
    pub fn is_final(header: &Bytes) -> bool {
        u64_at(header, 32) & FLAG_HEADER_IS_FINAL != 0
    }

    pub fn decode(mut bytes: Bytes) -> Result<Self, Error> {
        let has_digests = u64_at(&bytes, 32) & FLAG_DIGESTS != 0;
        let digest = u32_at(&bytes, 28);
        put(&mut bytes, 28, &[0; 4]);
        if has_digests && crc(0, &bytes) != digest {
            return Err(Error::Corrupt("the ZFile header or trailer fails its checksum".into()));
        }
        let algorithm = match bytes[76] {
            1 => Algorithm::Lz4,
            2 => Algorithm::Zstd,
            other => {
                return Err(Error::Unsupported(format!("ZFile algorithm {other}; LZ4 and zstd are read")));
            }
        };
        if bytes[78] != 0 || u32_at(&bytes, 84) != 0 {
            return Err(Error::Unsupported("a ZFile with a dictionary".into()));
        }
        let options = Options { algorithm, block_size: u32_at(&bytes, 72), checksums: bytes[88] != 0 };
        options.check()?;
        Ok(Self {
            table_offset: u64_at(&bytes, 40),
            blocks: u64_at(&bytes, 48),
            size: u64_at(&bytes, 56),
            table_crc: has_digests.then(|| u32_at(&bytes, 64)),
            options,
        })
    }

    pub fn header(&self) -> Bytes {
        self.encode(FLAG_HEADER | FLAG_DATA | FLAG_HEADER_IS_FINAL | FLAG_DIGESTS)
    }

    pub fn trailer(&self) -> Bytes {
        self.encode(FLAG_DATA | FLAG_SEALED | FLAG_DIGESTS)
    }

    fn encode(&self, flags: u64) -> Bytes {
        let mut bytes = [0; _];
        put(&mut bytes, 0, MAGIC);
        put(&mut bytes, 24, &FIELDS_BYTES.to_le_bytes());
        put(&mut bytes, 32, &flags.to_le_bytes());
        put(&mut bytes, 40, &self.table_offset.to_le_bytes());
        put(&mut bytes, 48, &self.blocks.to_le_bytes());
        put(&mut bytes, 56, &self.size.to_le_bytes());
        put(&mut bytes, 64, &self.table_crc.unwrap_or(0).to_le_bytes());
        put(&mut bytes, 72, &self.options.block_size.to_le_bytes());
        bytes[76] = match self.options.algorithm {
            Algorithm::Lz4 => 1,
            Algorithm::Zstd => 2,
        };
        bytes[88] = self.options.checksums.into();
        let digest = crc(0, &bytes);
        put(&mut bytes, 28, &digest.to_le_bytes());
        bytes
    }
}
