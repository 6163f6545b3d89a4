//! Running libFuzzer from inside a test, so that a harness can stay among the tests of the crate that it tests.
//!
//! An input's first byte says which of a target's harnesses gets the rest.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::sync::OnceLock;

use crate::Harness;

static HARNESSES: OnceLock<Vec<Harness>> = OnceLock::new();

type Callback = unsafe extern "C" fn(*const u8, usize) -> c_int;

unsafe extern "C" {
    fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> c_int;
    fn LLVMFuzzerRunDriver(argc: *mut c_int, argv: *mut *const *const c_char, callback: Callback) -> c_int;
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some(((which, input), harnesses)) = input.split_first().zip(HARNESSES.get()) {
        (harnesses[usize::from(*which) % harnesses.len()].run)(input);
    }
});

/// If `AENV_FUZZ` holds libFuzzer's arguments, one a line, runs it and ends the process. If the first of them is a
/// directory, the harnesses' first inputs are put there.
pub fn fuzz_if_asked(harnesses: Vec<Harness>) {
    let Ok(arguments) = std::env::var("AENV_FUZZ") else { return };
    let corpus = Path::new(arguments.lines().next().unwrap());
    for (which, harness) in (0..).zip(HARNESSES.get_or_init(|| harnesses)).filter(|_| corpus.is_dir()) {
        for (number, seed) in harness.corpus().iter().enumerate() {
            std::fs::write(corpus.join(format!("seed-{which}-{number}")), [&[which], &seed[..]].concat())
                .unwrap();
        }
    }
    let arguments =
        Vec::from_iter(["fuzz"].into_iter().chain(arguments.lines()).map(|word| CString::new(word).unwrap()));
    let pointers = Vec::from_iter(arguments.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]));
    let (mut argc, mut argv) = (arguments.len() as c_int, pointers.as_ptr());
    // SAFETY: `argv` is `argc` strings and a null, which outlive the call; the callback is the one that libFuzzer's
    // own `main` passes.
    std::process::exit(unsafe { LLVMFuzzerRunDriver(&raw mut argc, &raw mut argv, LLVMFuzzerTestOneInput) });
}
