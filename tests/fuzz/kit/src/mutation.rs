//! Blind mutation for the seeded tests. It is the same in every run.

/// SplitMix64, from a given seed.
#[derive(Default)]
pub struct Random(pub u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, end: usize) -> usize {
        self.next() as usize % end
    }

    /// Noise.
    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len.next_multiple_of(8)];
        bytes.as_chunks_mut().0.fill_with(|| self.next().to_le_bytes());
        bytes.truncate(len);
        bytes
    }

    /// A few bytes of `input`; padding is mostly passed over.
    fn span(&mut self, input: &[u8]) -> std::ops::Range<usize> {
        let places = [(); 8].map(|()| self.below(input.len() + 1));
        let start = places.into_iter().find(|at| input.get(*at) != Some(&0)).unwrap_or(places[0]);
        let longest = 1 << self.below(6);
        start..(start + 1 + self.below(longest)).min(input.len())
    }

    pub(crate) fn mutation_of(&mut self, corpus: &[Vec<u8>]) -> Vec<u8> {
        let mut input = corpus[self.below(corpus.len())].clone();
        if self.below(3) == 0 {
            // Small changes that spare the names of fields leave most documents well-formed.
            let places = [(); 8].map(|()| self.below(input.len()));
            let at = places.into_iter().find(|at| !input[*at].is_ascii_alphabetic()).unwrap_or(places[0]);
            input[at] ^= 1 << self.below(3);
            return input;
        }
        for _ in 0..=self.below(3) {
            let (span, other) = (self.span(&input), &corpus[self.below(corpus.len())]);
            let borrowed = other[self.span(other)].iter().copied();
            match self.below(8) {
                0..3 => input[span].iter_mut().take(1).for_each(|byte| *byte ^= 1 << self.below(7)),
                3 => input[span].fill([0, 0xFF, b'7', b'9'][self.below(4)]),
                4 => input[span].fill_with(|| self.next() as u8),
                5 => drop(input.drain(span)),
                6 => drop(input.splice(span.start..span.start, borrowed)),
                _ => drop(input.splice(span, borrowed)),
            }
        }
        input
    }
}
