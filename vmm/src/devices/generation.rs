//! The VM generation ID: 16 random bytes that change at every restore, so that a kernel knows that
//! it may be one of many copies, and reseeds its random generator.

use vm_memory::{Bytes, GuestAddress};

use super::interrupt::Line;
use crate::error::{Context, Error};
use crate::layout;
use crate::memory::Ram;

pub struct Generation(Line);

impl Generation {
    pub(super) fn new(line: Line) -> Self {
        Self(line)
    }

    pub fn renew(&self, ram: &Ram) -> Result<(), Error> {
        let mut id = [0; 16];
        super::virtio::rng::fill(&mut id).context("draw a VM generation ID")?;
        let written = ram.guest().write_slice(&id, GuestAddress(layout::GENERATION_ID));
        written.map_err(std::io::Error::other).context("store the VM generation ID")
    }

    pub fn announce(&self) {
        self.0.pulse();
    }
}
