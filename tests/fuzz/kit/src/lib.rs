//! What fuzzing harnesses share.
//!
//! A [`Harness`] runs under libFuzzer, and as a seeded test. It reads its input either as the thing to parse,
//! whose checksums it repairs first, or as a script of [`Choices`]. It panics when a property does not hold.
#![allow(clippy::unwrap_used)]

mod choices;
#[cfg(feature = "driver")]
mod driver;
mod meter;
mod mutation;

use std::fs::File;
use std::os::unix::fs::FileExt;

pub use self::choices::Choices;
pub use self::meter::{allocating_at_most, with_peak_bytes};
pub use self::mutation::Random;

/// One parser, with its properties.
#[derive(Clone, Copy)]
pub struct Harness {
    /// Valid inputs. A harness that reads a script has none: any bytes will do.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Says whether the input got past the parser's checks, to the code behind them.
    pub run: fn(&[u8]) -> bool,
}

impl Harness {
    /// A harness that reads a script.
    pub const fn scripted(run: fn(&[u8]) -> bool) -> Self {
        Self { seeds: Vec::new, run }
    }

    /// The inputs from which mutation starts.
    pub fn corpus(&self) -> Vec<Vec<u8>> {
        let (seeds, mut random) = ((self.seeds)(), Random::default());
        if seeds.is_empty() { (1..=64).map(|size| random.bytes(12 * size)).collect() } else { seeds }
    }

    /// Runs the seeds, and always the same `cases` mutations of them. Fails if too few get anywhere.
    pub fn check(&self, cases: usize) {
        let run = |input: &[u8]| {
            std::panic::catch_unwind(|| (self.run)(input))
                .unwrap_or_else(|_| panic!("the input was b\"{}\"", input.escape_ascii()))
        };
        for seed in (self.seeds)() {
            assert!(run(&seed), "a valid input was refused: b\"{}\"", seed.escape_ascii());
        }
        let (corpus, mut random) = (self.corpus(), Random::default());
        let deep = (0..cases).filter(|_| run(&random.mutation_of(&corpus))).count();
        assert!(20 * deep >= cases, "only {deep} of {cases} inputs got past the checks");
    }
}

/// The body of a test named `seeded_TARGET`: checks each harness with its number of cases. In a program that
/// `make fuzz` has built, it hands them all to libFuzzer instead.
pub fn target(harnesses: &[(Harness, usize)]) {
    #[cfg(feature = "driver")]
    driver::fuzz_if_asked(harnesses.iter().map(|(harness, _)| *harness).collect());
    harnesses.iter().for_each(|(harness, cases)| harness.check(*cases));
}

/// A file in memory that holds `bytes`.
pub fn file_of(bytes: &[u8]) -> File {
    let file = File::from(rustix::fs::memfd_create("fuzz", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(bytes, 0).unwrap();
    file
}

/// All that a file holds.
pub fn bytes_of(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

/// Seeds from texts.
pub fn texts(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "got past the checks")]
    fn a_harness_that_stops_at_its_first_check_fails() {
        Harness { seeds: || texts(&["a magic number"]), run: |input| input == b"a magic number" }.check(200);
    }

    #[test]
    #[should_panic(expected = "were allocated")]
    fn memory_is_counted_even_if_it_is_freed_again() {
        allocating_at_most(1000, || drop(std::hint::black_box(vec![0u8; 1001])));
    }
}
