//! The fuzzing harnesses that need only what our crates make public.
//!
//! Any other harness is in a module `fuzz` of the crate that it tests, which only that crate's tests compile.
#![cfg(test)]
#![allow(clippy::unwrap_used)]

mod control;
mod ext4;
mod lsmt;
mod oci;
mod tar;
mod tar_writer;
mod zfile;
