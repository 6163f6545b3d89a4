//! What the guest and its driver agree on. Both compile this file.
//!
//! Numbers cross the serial port seven bits at a time, lowest first, with the top bit set on all
//! bytes but the last. A command is its code and its arguments, in one write; its answer is one number.

/// The guest's first word after it has booted.
pub const GREETING: u64 = 0x2A;
/// Where test page 0 lies. Later pages skip the hole below 4 GiB.
pub const FIRST_PAGE_ADDRESS: u64 = 16 << 20;

/// The length of each frame that the guest sends.
pub const FRAME_BYTES: u64 = 60_000;
/// The answer to a command for a device that the guest does not have.
pub const NO_DEVICE: u64 = u64::MAX;

/// The codes of the commands, which the driver's `Command` describes.
#[allow(missing_docs)]
pub mod code {
    pub const PING: u64 = 0;
    pub const WRITE: u64 = 1;
    pub const SUM: u64 = 2;
    pub const VERIFY: u64 = 3;
    pub const CHURN: u64 = 4;
    pub const SWAP_REGISTER: u64 = 5;
    pub const DISK: u64 = 6;
    pub const FREE: u64 = 7;
    pub const RANDOM: u64 = 8;
    pub const GENERATION: u64 = 9;
    pub const POWER_OFF: u64 = 10;
    pub const CRASH: u64 = 11;
    pub const NETWORK: u64 = 12;
    pub const ALIAS: u64 = 13;
    pub const CLOCK: u64 = 14;
}

/// The word that a write with `seed` leaves at both ends of `page`. Seed 0 leaves zeros.
pub fn stamp(seed: u64, page: u64) -> u64 {
    if seed == 0 { 0 } else { mix(seed << 32 ^ page) | 1 }
}

/// Adds a page's word to a sum that depends on the order of the pages.
pub fn fold(sum: u64, word: u64) -> u64 {
    mix(sum).wrapping_add(word)
}

/// Scrambles a word, one to one.
pub fn mix(word: u64) -> u64 {
    let word = (word ^ word >> 31).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    word ^ word >> 29
}
