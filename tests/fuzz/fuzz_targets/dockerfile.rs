//! Dockerfiles, and the variables in them.
#![no_main]

aenv_fuzz::target!(aenv_build::fuzz::DOCKERFILES);
