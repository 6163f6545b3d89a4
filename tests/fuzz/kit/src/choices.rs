//! An input read as a script. Past its end every choice is the first, so the first should be the plainest.

/// What is left of a script.
pub struct Choices<'a>(pub &'a [u8]);

impl<'a> Choices<'a> {
    /// Whether the script goes on.
    pub fn remain(&self) -> bool {
        !self.0.is_empty()
    }

    /// The script's own next bytes, at most `most` of them.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.split_off(..len).unwrap()
    }

    fn unsigned(&mut self, bytes: u32) -> u64 {
        (0..bytes)
            .fold(0, |number, at| number | u64::from(*self.0.split_off_first().unwrap_or(&0)) << (8 * at))
    }

    /// A number less than `end`.
    pub fn below(&mut self, end: usize) -> usize {
        self.unsigned((usize::BITS - (end - 1).leading_zeros()).div_ceil(8)) as usize % end
    }

    /// True once in so many times.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    /// One of `options`.
    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    /// Any number, but often a small one, or one beside a power of two.
    pub fn number(&mut self) -> u64 {
        match self.below(4) {
            0 => self.unsigned(1),
            1 => self.unsigned(2),
            2 => 1u64.unbounded_shl(self.below(65) as u32).wrapping_add_signed(self.pick(&[0, -1, 1])),
            _ => self.unsigned(8),
        }
    }

    /// As a rule `usual`, and now and then any number.
    pub fn mostly(&mut self, usual: u64) -> u64 {
        if self.one_in(32) { self.number() } else { usual }
    }

    /// Changes a few little-endian fields of a file, each within 256 bytes after one of its `landmarks`;
    /// seldom, the file's length too.
    pub fn damage(&mut self, file: &mut Vec<u8>, landmarks: &[usize]) {
        for _ in 0..=self.below(4) {
            let reach = self.pick(&[32, 96, 256]);
            let at = (self.pick(landmarks) + self.below(reach)).min(file.len());
            let end = (at + self.pick(&[1, 2, 4, 8])).min(file.len());
            let old = Choices(&file[at..end]).unsigned(8);
            let new = match self.below(3) {
                0 => old.wrapping_add(self.unsigned(1) as i8 as u64),
                1 => old ^ 1 << self.below(64),
                _ => self.number(),
            };
            file[at..end].copy_from_slice(&new.to_le_bytes()[..end - at]);
        }
        if self.one_in(16) {
            let start = self.below(file.len() + 1);
            file.drain(start..(start + self.below(1 << 16)).min(file.len()));
        }
    }
}
