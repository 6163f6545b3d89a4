//! The VMM's control protocol.
#![no_main]

aenv_fuzz::target!(aenv_fuzz::control::REQUESTS, aenv_fuzz::control::REPLIES);
