//! A VMM's saved state.
#![no_main]

aenv_fuzz::target!(aenv_vmm::fuzz::SAVED_STATE);
