//! The saved state of vCPUs and devices, as snapshots keep it.
//!
//! Eight bytes of magic, the format version and the CRC-32C of the rest (both little-endian u32),
//! then CBOR with named fields. Snapshots outlive releases: a field may be added only with a
//! default, and any other change needs a new version whose reader still reads the old ones.

use serde::{Deserialize, Serialize};

use crate::arch::{PlatformState, VcpuState};
use crate::devices::DevicesState;
use crate::error::Error;

const MAGIC: &[u8; 8] = b"aenv-vm\0";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 16;

#[derive(Serialize, Deserialize)]
pub struct MachineState {
    pub memory_bytes: u64,
    pub platform: PlatformState,
    pub vcpus: Vec<VcpuState>,
    pub devices: DevicesState,
}

impl MachineState {
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &[0; 4]].concat();
        ciborium::into_writer(self, &mut bytes).map_err(|error| Error::CorruptState(error.to_string()))?;
        let checksum = crc32c::crc32c(&bytes[HEADER_BYTES..]);
        bytes[12..HEADER_BYTES].copy_from_slice(&checksum.to_le_bytes());
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let corrupt = |cause: &str| Error::CorruptState(cause.into());
        let (header, body) =
            bytes.split_first_chunk::<HEADER_BYTES>().ok_or_else(|| corrupt("it is cut short"))?;
        let word =
            |at: usize| u32::from_le_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]]);
        if !header.starts_with(MAGIC) {
            return Err(corrupt("it does not begin as machine state does"));
        }
        if word(8) > VERSION {
            return Err(Error::NewerState { found: word(8), known: VERSION });
        }
        if word(12) != crc32c::crc32c(body) {
            return Err(corrupt("its checksum does not match"));
        }
        ciborium::from_reader(body).map_err(|error| corrupt(&error.to_string()))
    }
}
