//! The fuzz targets, and those of their harnesses that need only what our crates make public.
//!
//! Any other harness is in a module `fuzz` of the crate that it tests, which only tests and the feature `fuzz`
//! compile.
#![allow(clippy::unwrap_used)]

pub mod control;
pub mod ext4;
pub mod lsmt;
pub mod oci;
pub mod tar;
pub mod zfile;

use std::path::Path;

use aenv_fuzz_kit::Harness;

/// Makes a fuzz target of harnesses. An input's first byte says which of them gets the rest.
#[macro_export]
macro_rules! target {
    ($($harness:expr),+ $(,)?) => {
        const HARNESSES: &[aenv_fuzz_kit::Harness] = &[$($harness),+];

        libfuzzer_sys::fuzz_target!(init: $crate::prepare(HARNESSES), |input: &[u8]| {
            if let Some((which, input)) = input.split_first() {
                (HARNESSES[usize::from(*which) % HARNESSES.len()].run)(input);
            }
        });
    };
}

/// Readies the process, and writes the harnesses' first inputs to `AENV_FUZZ_CORPUS`.
#[allow(unsafe_code)]
pub fn prepare(harnesses: &[Harness]) {
    // Rust does this before `main`, but libFuzzer brings a `main` of its own.
    // SAFETY: ignoring a signal installs no code.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let Some(corpus) = std::env::var_os("AENV_FUZZ_CORPUS") else { return };
    for (which, harness) in (0..).zip(harnesses) {
        for (number, seed) in harness.corpus().iter().enumerate() {
            let path = Path::new(&corpus).join(format!("seed-{which}-{number}"));
            std::fs::write(path, [&[which], &seed[..]].concat()).unwrap();
        }
    }
}
