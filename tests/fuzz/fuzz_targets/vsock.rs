//! The vsock multiplexer.
#![no_main]

aenv_fuzz::target!(aenv_vmm::fuzz::MULTIPLEXER);
