//! Checking what was read from a sealed layer, before the guest is told that it has arrived.
//!
//! A read that fails its checksum is tried again for a while, since the server may repair the layer in place.

use std::fs::File;
use std::time::{Duration, Instant};

use aenv_overlaybd::{Checked, Checksums, Error, PAGE, Source};
use aenv_vmm_protocol::Reply;

use super::files::LowerFiles;
use crate::devices::virtio::Buffers;
use crate::memory::GuestMemory;
use crate::notice::Notices;

const REPAIR_TIMEOUT: Duration = Duration::from_secs(30);
const CHUNK: usize = 64 << 10;

pub enum Verdict {
    Sound,
    /// Ask again later.
    Suspect,
    Damaged,
}

/// One sealed layer that has checksums.
pub struct Verifier {
    layer: Checked<File>,
    damaged_since: Option<Instant>,
}

impl Verifier {
    pub fn new(LowerFiles { layer, checksums }: LowerFiles) -> Result<Option<Self>, Error> {
        let layer = checksums.map(|checksums| Checked::new(layer, Checksums(checksums))).transpose()?;
        Ok(layer.map(|layer| Self { layer, damaged_since: None }))
    }

    /// Judges the bytes from `offset` of the layer that are in `buffers`.
    pub fn judge(
        &mut self,
        offset: u64,
        buffers: &Buffers,
        memory: &GuestMemory,
        notices: &Notices,
    ) -> Verdict {
        if self.matches(offset, buffers, memory) {
            return Verdict::Sound;
        }
        // They may not be whole pages of the layer, and the guest may have changed them itself.
        let Err(error) = self.read_again(offset, buffers.clone(), memory) else {
            self.damaged_since = None;
            return Verdict::Sound;
        };
        let since = self.damaged_since.get_or_insert_with(|| {
            let id = self.layer.checksums().layer_id().unwrap_or_default();
            eprintln!("aenv-vmm: layer {:032x}: {error}", u128::from_le_bytes(id));
            notices.post(Reply::Damaged(id));
            Instant::now()
        });
        if since.elapsed() < REPAIR_TIMEOUT { Verdict::Suspect } else { Verdict::Damaged }
    }

    #[allow(unsafe_code)]
    fn matches(&self, offset: u64, buffers: &Buffers, memory: &GuestMemory) -> bool {
        // SAFETY: guest memory stays mapped. The bytes only go into a checksum, so a guest that changes them
        // meanwhile changes nothing but the verdict on its own read.
        let bytes =
            |part: libc::iovec| unsafe { std::slice::from_raw_parts(part.iov_base.cast(), part.iov_len) };
        let Ok(parts) = buffers.iovecs(memory) else { return false };
        let parts: Vec<&[u8]> = parts.into_iter().map(bytes).collect();
        parts.iter().fold(offset, |all, part| all | part.len() as u64).is_multiple_of(PAGE)
            && self.layer.checksums().check_parts(&parts, offset).is_ok()
    }

    fn read_again(&self, offset: u64, mut buffers: Buffers, memory: &GuestMemory) -> Result<(), Error> {
        let (len, mut chunk) = (buffers.len(), vec![0; buffers.len().min(CHUNK)]);
        for done in (0..len).step_by(CHUNK) {
            let part = &mut chunk[..CHUNK.min(len - done)];
            self.layer.read_into(part, offset + done as u64)?;
            buffers.write(memory, part).map_err(std::io::Error::other)?;
        }
        Ok(())
    }
}
