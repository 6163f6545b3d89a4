//! What a guest reads at a virtio device's address.
//!
//! No virtio register changes by being read, so the registers lie in memory that the guest has mapped
//! read-only, and only writes reach the VMM. That saves an exit from the guest at every interrupt.

use std::sync::atomic::{AtomicU32, Ordering};

use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_CONFIG, VIRTIO_MMIO_INTERRUPT_STATUS};

use crate::layout::VIRTIO_STRIDE;

const WORDS: usize = VIRTIO_STRIDE as usize / 4;
/// Whole pages' worth, and more than a guest can have devices.
const WINDOWS: usize = 24;

/// One device's registers.
#[repr(transparent)]
pub struct Window([AtomicU32; WORDS]);

/// The windows of all slots, as the guest sees them.
#[repr(C, align(4096))]
pub struct Windows([Window; WINDOWS]);

impl Windows {
    /// They are never freed, since KVM refers to them.
    pub fn leak() -> &'static Self {
        Box::leak(Box::new(Self([const { Window([const { AtomicU32::new(0) }; WORDS]) }; WINDOWS])))
    }

    pub fn of_slot(&self, slot: u8) -> &Window {
        &self.0[usize::from(slot)]
    }
}

impl Window {
    pub fn register(&self, register: u32) -> &AtomicU32 {
        &self.0[register as usize / 4]
    }

    pub fn interrupt_status(&self) -> &AtomicU32 {
        self.register(VIRTIO_MMIO_INTERRUPT_STATUS)
    }

    pub fn show(&self, register: u32, value: u32) {
        self.register(register).store(value, Ordering::SeqCst);
    }

    pub fn show_config(&self, config: &[u8]) {
        for (register, bytes) in (VIRTIO_MMIO_CONFIG..).step_by(4).zip(config.chunks(4)) {
            self.show(register, bytes.iter().rfold(0, |word, byte| word << 8 | u32::from(*byte)));
        }
    }
}
