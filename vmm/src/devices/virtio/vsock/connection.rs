//! One vsock connection, joined to a stream of the host.
//!
//! Back-pressure holds both ways. The stream is read only into buffers that the guest has offered
//! and has credit for. What the guest sends is kept only as far as the credit given to it.

use std::collections::VecDeque;
use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use vm_memory::ByteValued;

use super::packet::*;
use crate::devices::virtio::buffers::vectored;
use crate::devices::virtio::{Buffers, Fault, Queue};
use crate::memory::GuestMemory;

/// The credit that the guest gets.
const BUFFER_BYTES: u32 = 256 << 10;
/// The most that one connection delivers before the next has its turn.
const TURN_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The request has yet to be sent.
    New,
    Requested,
    Open,
    /// The guest has to be told that the connection is over.
    Resetting,
    /// The guest knows that it is over; only `backlog` remains to be written.
    Closed,
}

/// What came of a connection's turn at the receive queue.
#[derive(PartialEq, Eq)]
pub enum Turn {
    Sent,
    NothingToSend,
    NoBuffers,
}

pub struct Connection {
    ports: Ports,
    stream: UnixStream,
    stage: Stage,
    /// The stream may have something to read; cleared when a read finds nothing.
    readable: bool,
    /// The host has closed its end altogether.
    hung_up: bool,
    /// What each side has said that it will no longer do.
    host_shutdown: u32,
    guest_shutdown: u32,
    /// From the guest, for a stream that was full.
    backlog: VecDeque<u8>,
    sent: u32,
    guest_buffer_bytes: u32,
    guest_forwarded: u32,
    forwarded: u32,
    /// `forwarded` as the guest last heard it.
    announced: u32,
    credit_requested: bool,
}

impl Connection {
    /// `stream` must be non-blocking.
    pub fn new(ports: Ports, stream: UnixStream) -> Self {
        Self {
            ports,
            stream,
            stage: Stage::New,
            readable: true,
            hung_up: false,
            host_shutdown: 0,
            guest_shutdown: 0,
            backlog: VecDeque::new(),
            sent: 0,
            guest_buffer_bytes: 0,
            guest_forwarded: 0,
            forwarded: 0,
            announced: 0,
            credit_requested: false,
        }
    }

    pub fn ports(&self) -> Ports {
        self.ports
    }

    pub fn stream(&self) -> &UnixStream {
        &self.stream
    }

    pub fn is_known_to_guest(&self) -> bool {
        !matches!(self.stage, Stage::New | Stage::Closed)
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn is_finished(&self) -> bool {
        self.stage == Stage::Closed && !self.has_backlog()
    }

    pub fn on_stream_event(&mut self, hung_up: bool) {
        self.readable = true;
        self.hung_up |= hung_up;
        self.flush();
    }

    pub fn on_packet(
        &mut self,
        header: &Header,
        mut payload: Buffers,
        memory: &GuestMemory,
    ) -> Result<(), Fault> {
        self.guest_buffer_bytes = header.buffer_bytes.into();
        self.guest_forwarded = header.forwarded.into();
        match (u16::from(header.op), self.stage) {
            (OP_RESET, _) => self.stage = Stage::Closed,
            (_, Stage::Resetting | Stage::Closed) => {}
            (OP_RESPONSE, Stage::Requested) => self.stage = Stage::Open,
            (OP_DATA, Stage::Open) => match payload.take(u32::from(header.len) as usize) {
                Ok(data) if self.backlog.len() + data.len() <= BUFFER_BYTES as usize => {
                    self.forward(data, memory)?
                }
                _ => self.stage = Stage::Resetting,
            },
            (OP_SHUTDOWN, Stage::Open) => {
                self.guest_shutdown |= u32::from(header.flags) & (WILL_NOT_RECEIVE | WILL_NOT_SEND);
                if self.guest_shutdown == WILL_NOT_RECEIVE | WILL_NOT_SEND {
                    self.stage = Stage::Resetting;
                } else if self.guest_shutdown == WILL_NOT_RECEIVE {
                    let _ = self.stream.shutdown(Shutdown::Read);
                }
                self.flush();
            }
            (OP_CREDIT_UPDATE, _) => {}
            (OP_CREDIT_REQUEST, _) => self.credit_requested = true,
            _ => self.stage = Stage::Resetting,
        }
        Ok(())
    }

    fn forward(&mut self, mut data: Buffers, memory: &GuestMemory) -> Result<(), Fault> {
        if self.backlog.is_empty() && data.len() > 0 {
            let written = vectored::write(&self.stream, memory, &data)?;
            data.take(self.count_written(written))?;
        }
        if self.stage == Stage::Open && data.len() > 0 {
            let mut rest = vec![0; data.len()];
            data.read(memory, &mut rest)?;
            self.backlog.extend(&rest);
        }
        Ok(())
    }

    fn flush(&mut self) {
        while !self.backlog.is_empty() {
            let written = self.stream.write(self.backlog.as_slices().0);
            match self.count_written(written) {
                0 => return,
                count => drop(self.backlog.drain(..count)),
            }
        }
        self.backlog.shrink_to_fit();
        if self.guest_shutdown & WILL_NOT_SEND != 0 {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    /// Accounts for a write to the stream. A stream that is broken takes the connection with it.
    fn count_written(&mut self, written: std::io::Result<usize>) -> usize {
        if written.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
            self.backlog.clear();
            if self.stage != Stage::Closed {
                self.stage = Stage::Resetting;
            }
        }
        let count = written.unwrap_or(0);
        self.forwarded = self.forwarded.wrapping_add(count as u32);
        count
    }

    fn guest_credit(&self) -> usize {
        self.guest_buffer_bytes.saturating_sub(self.sent.wrapping_sub(self.guest_forwarded)) as usize
    }

    fn header(&mut self, op: u16) -> Header {
        (self.announced, self.credit_requested) = (self.forwarded, false);
        Header {
            buffer_bytes: BUFFER_BYTES.into(),
            forwarded: self.forwarded.into(),
            ..Header::to_guest(self.ports, op)
        }
    }

    /// Sends the guest the next thing that it should get.
    pub fn take_turn(&mut self, queue: &mut Queue) -> Result<Turn, Fault> {
        let is_at_end =
            self.host_shutdown & WILL_NOT_SEND != 0 || self.guest_shutdown & WILL_NOT_RECEIVE != 0;
        let owes_credit =
            self.credit_requested || self.forwarded.wrapping_sub(self.announced) >= BUFFER_BYTES / 4;
        let (op, next_stage) = match self.stage {
            Stage::New => (OP_REQUEST, Stage::Requested),
            Stage::Resetting => (OP_RESET, Stage::Closed),
            // A caller that has given up must not hold a place for as long as the guest stays silent.
            Stage::Requested if self.hung_up => (OP_RESET, Stage::Closed),
            Stage::Open if is_at_end && self.hung_up => (OP_RESET, Stage::Closed),
            Stage::Open if owes_credit => (OP_CREDIT_UPDATE, Stage::Open),
            Stage::Open if self.readable && !is_at_end && self.guest_credit() > 0 => {
                return self.deliver(queue);
            }
            _ => return Ok(Turn::NothingToSend),
        };
        let Some(mut chain) = queue.pop()? else { return Ok(Turn::NoBuffers) };
        chain.writable.write(queue.memory(), self.header(op).as_slice())?;
        queue.complete(chain.head, HEADER_BYTES)?;
        self.stage = next_stage;
        Ok(Turn::Sent)
    }

    /// Reads the stream straight into the guest's buffers, several packets' worth in one call.
    fn deliver(&mut self, queue: &mut Queue) -> Result<Turn, Fault> {
        let mut room = self.guest_credit().min(TURN_BYTES);
        let mut packets = Vec::new();
        while room > 0
            && let Some(mut chain) = queue.pop()?
        {
            let header_place = chain.writable.take(HEADER_BYTES)?;
            let data = chain.writable.take(chain.writable.len().clamp(1, room))?;
            room -= data.len();
            packets.push((chain.head, header_place, data));
        }
        if packets.is_empty() {
            return Ok(Turn::NoBuffers);
        }
        let mut unplaced = match vectored::read(&self.stream, queue.memory(), packets.iter().map(|p| &p.2))? {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.readable = false;
                queue.put_back(packets.len());
                return Ok(Turn::NothingToSend);
            }
            read => read.unwrap_or(0),
        };
        let mut unused = packets.len();
        for (head, mut header_place, mut data) in packets {
            let data = data.take(data.len().min(unplaced))?;
            data.mark_written(queue.memory())?;
            let header = if data.len() == 0 {
                self.host_shutdown =
                    if self.hung_up { WILL_NOT_SEND | WILL_NOT_RECEIVE } else { WILL_NOT_SEND };
                Header { flags: self.host_shutdown.into(), ..self.header(OP_SHUTDOWN) }
            } else {
                Header { len: (data.len() as u32).into(), ..self.header(OP_DATA) }
            };
            header_place.write(queue.memory(), header.as_slice())?;
            queue.complete(head, HEADER_BYTES + data.len())?;
            self.sent = self.sent.wrapping_add(data.len() as u32);
            (unplaced, unused) = (unplaced - data.len(), unused - 1);
            if unplaced == 0 {
                break;
            }
        }
        queue.put_back(unused);
        Ok(Turn::Sent)
    }
}
