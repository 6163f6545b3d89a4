//! Each virtio device's registers and queues.
#![no_main]

use aenv_vmm::fuzz::{BALLOON, BLOCK, NET, RNG, VSOCK};

aenv_fuzz::target!(BLOCK, NET, VSOCK, BALLOON, RNG);
