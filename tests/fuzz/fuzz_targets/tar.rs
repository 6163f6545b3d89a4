//! Tar archives.
#![no_main]

aenv_fuzz::target!(aenv_fuzz::tar::ARCHIVES, aenv_fuzz::tar::COMPRESSED, aenv_fuzz::tar::WRAPPERS);
