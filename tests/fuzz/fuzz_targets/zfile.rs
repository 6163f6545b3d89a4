//! Compressed layers.
#![no_main]

aenv_fuzz::target!(aenv_fuzz::zfile::FILES);
