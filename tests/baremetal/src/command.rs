//! The guest's commands, and their bytes on the serial port.

use crate::protocol::{code, fold, stamp};

/// Test pages, counted from [`crate::protocol::FIRST_PAGE_ADDRESS`].
#[derive(Clone, Copy, Debug)]
pub struct Pages {
    /// The first of them.
    pub first: u64,
    /// How many there are.
    pub count: u64,
    /// The distance from one to the next.
    pub stride: u64,
}

impl Pages {
    /// Consecutive pages.
    pub const fn run(first: u64, count: u64) -> Self {
        Self { first, count, stride: 1 }
    }

    /// The pages' numbers.
    pub fn iter(self) -> impl Iterator<Item = u64> {
        (0..self.count).map(move |n| self.first + n * self.stride)
    }

    /// What [`Command::Sum`] answers after a [`Command::Write`] of these pages with `seed`.
    pub fn sum_after_write(self, seed: u64) -> u64 {
        self.iter().map(|page| stamp(seed, page)).fold(0, fold)
    }
}

/// What the guest can be asked. Where nothing else is said, it answers 0 on success.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Command {
    /// Answers how many pings it has had, this one included.
    Ping,
    /// Stamps pages with a seed.
    Write(Pages, u64),
    /// Answers the folded stamps of pages.
    Sum(Pages),
    /// Answers how many of `samples` random pages lack the stamp of `seed`.
    Verify { pages: Pages, seed: u64, samples: u64, sampler: u64 },
    /// Answers, then rewrites the pages without pause. The next [`Self::Ping`] stops it, and answers how
    /// often a page was not as the guest had left it.
    Churn(Pages),
    /// Puts a value in a floating-point register, and answers the one that was there.
    SwapRegister(u64),
    /// Reads disk blocks into test pages.
    DiskRead { block: u64, count: u64, page: u64 },
    /// Writes test pages to disk blocks.
    DiskWrite { block: u64, count: u64, page: u64 },
    /// Zeroes disk blocks.
    DiskZero { block: u64, count: u64 },
    /// Reads or writes the disk from `block` on, in requests of `count` blocks that all use test pages from 0.
    DiskStream { writes: bool, block: u64, count: u64, requests: u64 },
    /// Sends or receives so many frames, in test pages from 0, and answers their bytes.
    Network { sends: bool, frames: u64 },
    /// Answers the stamp of test page `512 * n`, as read through an entry of its page tables. Only the first such
    /// command sets that entry.
    Alias(u64),
    /// Answers its time-stamp counter.
    Clock,
    /// Reports test pages as free.
    Free { page: u64, count: u64 },
    /// Answers a word from the random number device.
    Random,
    /// Answers the first half of the VM generation ID.
    Generation,
    /// Turns the machine off.
    PowerOff,
    /// Triple-faults.
    Crash,
}

impl Command {
    fn numbers(self) -> Vec<u64> {
        let on = |code, p: Pages, rest: &[u64]| [&[code, p.first, p.count, p.stride], rest].concat();
        match self {
            Self::Ping => vec![code::PING],
            Self::Write(pages, seed) => on(code::WRITE, pages, &[seed]),
            Self::Sum(pages) => on(code::SUM, pages, &[]),
            Self::Verify { pages, seed, samples, sampler } => {
                on(code::VERIFY, pages, &[seed, samples, sampler])
            }
            Self::Churn(pages) => on(code::CHURN, pages, &[]),
            Self::SwapRegister(value) => vec![code::SWAP_REGISTER, value],
            Self::DiskRead { block, count, page } => vec![code::DISK, 0, block, count, page, 1],
            Self::DiskWrite { block, count, page } => vec![code::DISK, 1, block, count, page, 1],
            Self::DiskZero { block, count } => vec![code::DISK, 13, block, count, 0, 1],
            Self::DiskStream { writes, block, count, requests } => {
                vec![code::DISK, writes.into(), block, count, 0, requests]
            }
            Self::Network { sends, frames } => vec![code::NETWORK, sends.into(), frames, 0],
            Self::Alias(huge_page) => vec![code::ALIAS, huge_page],
            Self::Clock => vec![code::CLOCK],
            Self::Free { page, count } => vec![code::FREE, page, count],
            Self::Random => vec![code::RANDOM],
            Self::Generation => vec![code::GENERATION],
            Self::PowerOff => vec![code::POWER_OFF],
            Self::Crash => vec![code::CRASH],
        }
    }

    /// The path at which the guest's HTTP port carries it out, and answers in decimal.
    pub fn path(self) -> String {
        format!("/{}", Vec::from_iter(self.numbers().iter().map(u64::to_string)).join(","))
    }

    /// The bytes to send to the serial port, in one write.
    pub fn encode(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for mut number in self.numbers() {
            while number >= 0x80 {
                bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            bytes.push(number as u8);
        }
        bytes
    }
}

/// Puts an answer together from its bytes.
#[derive(Default)]
pub struct Decoder {
    number: u64,
    shift: u32,
}

impl Decoder {
    /// Takes the next byte, and returns the answer if that was its last.
    pub fn push(&mut self, byte: u8) -> Option<u64> {
        self.number |= u64::from(byte & 0x7F).unbounded_shl(self.shift);
        self.shift += 7;
        (byte < 0x80).then(|| std::mem::take(self).number)
    }
}
