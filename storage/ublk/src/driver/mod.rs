//! The kernel's ublk driver, spoken to through io_uring commands (`linux/ublk_cmd.h`).
#![allow(unsafe_code)]

mod control;
mod module;
mod queue;

use std::io;

pub use control::{Control, probe};
pub use module::load_driver;
pub use queue::Queue;

const QUEUE_DEPTH: u16 = 64;

/// `_IOR('u', number, size)`.
const fn read_op(number: u32, size: usize) -> u32 {
    2 << 30 | (size as u32) << 16 | (b'u' as u32) << 8 | number
}

/// `_IOWR('u', number, size)`.
const fn read_write_op(number: u32, size: usize) -> u32 {
    1 << 30 | read_op(number, size)
}

fn retry_interrupted(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<()> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            other => return other.map(drop),
        }
    }
}
