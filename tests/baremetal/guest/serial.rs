//! The serial port, and sleeping until it has input.

use core::arch::asm;

const DATA: u16 = 0x3F8;
const INTERRUPT_ENABLE: u16 = DATA + 1;
const LINE_STATUS: u16 = DATA + 5;

pub fn write_port(port: u16, value: u8) {
    // SAFETY: no port writes to memory.
    unsafe { asm!("out dx, al", in("dx") port, in("al") value) };
}

fn read_port(port: u16) -> u8 {
    let value;
    // SAFETY: no port writes to memory.
    unsafe { asm!("in al, dx", in("dx") port, out("al") value) };
    value
}

pub fn set_up() {
    // The interrupt controller: vectors from 0x20, no acknowledgement needed, its own line and vsock's alone.
    write_port(0x20, 0x11);
    for word in [0x20, 0x04, 0x03, !(1 << 4 | 1 << 7)] {
        write_port(0x21, word);
    }
    write_port(INTERRUPT_ENABLE, 1);
}

pub fn has_input() -> bool {
    read_port(LINE_STATUS) & 1 != 0
}

/// Until the next interrupt, or one that has come since the last sleep.
pub fn sleep() {
    // SAFETY: ring 0 does the halting, and changes only these two registers.
    unsafe { asm!("hlt", out("rax") _, out("rdx") _) };
}

/// A command arrives whole, so its later bytes need no waiting.
pub fn receive() -> u64 {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = read_port(DATA);
        number |= u64::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            break;
        }
    }
    number
}

pub fn send(mut number: u64) {
    while number >= 0x80 {
        write_port(DATA, number as u8 | 0x80);
        number >>= 7;
    }
    write_port(DATA, number as u8);
}
