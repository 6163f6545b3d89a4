//! The serial port. Its output is the VMM's standard output; bytes that do not fit there are dropped,
//! so a slow reader never stalls a vCPU.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};

use serde::{Deserialize, Serialize};
use vm_superio::serial::NoEvents;

use super::interrupt::Line;
use crate::error::Error;

const FIFO_BYTES: usize = 64;
const DATA_REGISTER: u8 = 0;

#[derive(Serialize, Deserialize)]
#[serde(remote = "vm_superio::SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct SerialState(#[serde(with = "Registers")] vm_superio::SerialState);

/// Standard output without the library's buffer and lock.
struct Output;

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::io::write(rustix::stdio::stdout(), bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Serial {
    uart: vm_superio::Serial<Line, NoEvents, Output>,
    input: File,
    /// The last refill stopped for want of room, not of input.
    input_waits: bool,
}

impl Serial {
    pub fn new(line: Line, input: File, saved: Option<&SerialState>) -> Result<Self, Error> {
        let mut serial = Self { uart: vm_superio::Serial::new(line, Output), input, input_waits: false };
        saved.map_or(Ok(()), |saved| serial.load(saved)).map(|()| serial)
    }

    pub fn load(&mut self, saved: &SerialState) -> Result<(), Error> {
        self.uart =
            vm_superio::Serial::from_state(&saved.0, self.uart.interrupt_evt().clone(), NoEvents, Output)
                .map_err(|_| Error::CorruptState("the serial port's buffer is too long".into()))?;
        Ok(())
    }

    pub fn save(&self) -> SerialState {
        SerialState(self.uart.state())
    }

    pub fn input_fd(&self) -> RawFd {
        self.input.as_raw_fd()
    }

    /// Moves waiting input into the receive buffer.
    pub fn refill(&mut self) {
        let mut bytes = [0; FIFO_BYTES];
        let room = self.uart.fifo_capacity().min(FIFO_BYTES);
        let count = self.input.read(&mut bytes[..room]).unwrap_or(0);
        self.input_waits = count == room;
        let _ = self.uart.enqueue_raw_bytes(&bytes[..count]);
    }

    pub fn read(&mut self, register: u8) -> u8 {
        let value = self.uart.read(register);
        if register == DATA_REGISTER && self.input_waits && self.uart.fifo_capacity() == FIFO_BYTES {
            self.refill();
        }
        value
    }

    pub fn write(&mut self, register: u8, value: u8) {
        let _ = self.uart.write(register, value);
    }
}
