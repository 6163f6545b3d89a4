//! virtio-vsock: joins streams that the server hands in to ports of the guest.
//!
//! Only the host opens connections; the guest's first attempt is passed on as the sign that it has
//! booted, and every attempt is refused. A capture leaves connections alone. In a restored guest,
//! whose streams are gone, each is reset by name: the transport-wide reset event would race with
//! the first new connection.

mod connection;
mod packet;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use aenv_vmm_protocol::{Reply, side_channel};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use vm_memory::ByteValued;
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};

use self::connection::{Connection, Turn};
use self::packet::*;
use super::{Device, Fault, Queue};
use crate::notice::Notices;

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const MOST_CONNECTIONS: usize = 4096;
/// Past this, a guest that provokes resets without taking them goes unanswered.
const MOST_PENDING_RESETS: usize = 2 * MOST_CONNECTIONS;
const FIRST_HOST_PORT: u32 = 1 << 16;

/// What the device needs that a confined VMM could not make.
pub struct VsockWiring {
    dials: OwnedFd,
    /// Watches the streams, each under its host port.
    streams: Epoll,
    notices: Notices,
}

impl VsockWiring {
    pub fn new(dials: OwnedFd, notices: Notices) -> io::Result<Self> {
        Ok(Self { dials, streams: Epoll::new()?, notices })
    }
}

#[derive(Serialize, Deserialize)]
pub struct VsockState {
    /// Goes on counting, so that a new connection is never taken for one from before the capture.
    next_host_port: u32,
    /// Connections that the guest may believe open.
    to_reset: Vec<Ports>,
}

pub struct Vsock {
    wiring: VsockWiring,
    next_host_port: u32,
    /// By host port.
    connections: BTreeMap<u32, Connection>,
    /// Connections that may have something for the guest, in turn; and the same as a set.
    turns: VecDeque<u32>,
    in_line: BTreeSet<u32>,
    resets: VecDeque<Ports>,
    has_booted: bool,
}

impl Vsock {
    pub fn new(wiring: VsockWiring, saved: Option<&VsockState>) -> Self {
        let (connections, turns, in_line, resets, has_booted) = Default::default();
        let mut vsock =
            Self { wiring, next_host_port: FIRST_HOST_PORT, connections, turns, in_line, resets, has_booted };
        saved.inspect(|saved| vsock.load(saved));
        vsock
    }

    /// The device must have no connections.
    pub fn load(&mut self, saved: &VsockState) {
        (self.next_host_port, self.has_booted) = (saved.next_host_port, true);
        self.resets = saved.to_reset.iter().copied().collect();
    }

    pub fn save(&self) -> VsockState {
        let open = self.connections.values().filter(|connection| connection.is_known_to_guest());
        let to_reset = self.resets.iter().copied().chain(open.map(Connection::ports)).collect();
        VsockState { next_host_port: self.next_host_port, to_reset }
    }

    fn line_up(&mut self, host_port: u32) {
        if self.in_line.insert(host_port) {
            self.turns.push_back(host_port);
        }
    }

    /// A stream that cannot be taken on is closed, which its caller reads as a refusal.
    fn accept_dials(&mut self) {
        while let Ok((guest_port, stream)) = side_channel::accept(&self.wiring.dials) {
            let Some(stream) = stream.filter(|_| self.connections.len() < MOST_CONNECTIONS) else { continue };
            let host_port = self.free_host_port();
            let interest =
                EpollEvent::new(EventSet::IN | EventSet::OUT | EventSet::EDGE_TRIGGERED, host_port.into());
            if self.wiring.streams.ctl(ControlOperation::Add, stream.as_raw_fd(), interest).is_ok() {
                self.connections
                    .insert(host_port, Connection::new((host_port, guest_port as u32), stream.into()));
                self.line_up(host_port);
            }
        }
    }

    fn free_host_port(&mut self) -> u32 {
        loop {
            // The highest number means "any port".
            let port = self.next_host_port.min(u32::MAX - 1);
            self.next_host_port = if port == u32::MAX - 1 { FIRST_HOST_PORT } else { port + 1 };
            if !self.connections.contains_key(&port) {
                return port;
            }
        }
    }

    fn poll_streams(&mut self, queue: &mut Queue) -> io::Result<()> {
        let mut events = [EpollEvent::default(); 64];
        let count = if self.connections.is_empty() { 0 } else { self.wiring.streams.wait(0, &mut events)? };
        for event in &events[..count] {
            let host_port = event.data() as u32;
            if let Some(connection) = self.connections.get_mut(&host_port) {
                connection.on_stream_event(event.event_set().intersects(EventSet::HANG_UP | EventSet::ERROR));
                self.line_up(host_port);
            }
        }
        if count == events.len() {
            queue.request_turn();
        }
        Ok(())
    }

    fn take_packets(&mut self, queue: &mut Queue) -> Result<(), Fault> {
        while let Some(mut chain) = queue.pop()? {
            let mut header = Header::default();
            chain.readable.read(queue.memory(), header.as_mut_slice())?;
            let ports: Ports = (header.destination_port.into(), header.source_port.into());
            let is_ours =
                u64::from(header.destination_cid) == HOST_CID && u16::from(header.kind) == TYPE_STREAM;
            let connection = self.connections.get_mut(&ports.0);
            match connection.filter(|connection| is_ours && connection.ports() == ports) {
                Some(connection) => {
                    connection.on_packet(&header, chain.readable, queue.memory())?;
                    self.line_up(ports.0);
                }
                None => self.refuse(ports, header.op.into()),
            }
            queue.complete(chain.head, 0)?;
        }
        Ok(())
    }

    fn refuse(&mut self, ports: Ports, op: u16) {
        if op == OP_REQUEST && !std::mem::replace(&mut self.has_booted, true) {
            self.wiring.notices.post(Reply::GuestBooted);
        }
        if op != OP_RESET && self.resets.len() < MOST_PENDING_RESETS {
            self.resets.push_back(ports);
        }
    }

    fn give_packets(&mut self, queue: &mut Queue) -> Result<(), Fault> {
        while let Some(&ports) = self.resets.front() {
            let Some(mut chain) = queue.pop()? else { return Ok(()) };
            chain.writable.write(queue.memory(), Header::to_guest(ports, OP_RESET).as_slice())?;
            queue.complete(chain.head, HEADER_BYTES)?;
            self.resets.pop_front();
        }
        while let Some(&host_port) = self.turns.front() {
            let Some(connection) = self.connections.get_mut(&host_port) else { break };
            match connection.take_turn(queue)? {
                Turn::NoBuffers => break,
                Turn::Sent => self.turns.rotate_left(1),
                Turn::NothingToSend => {
                    if connection.is_finished() {
                        // Closing is not enough: a writer that is being forked may hold the stream too.
                        let stream = connection.stream().as_raw_fd();
                        self.wiring.streams.ctl(ControlOperation::Delete, stream, EpollEvent::default())?;
                        self.connections.remove(&host_port);
                    }
                    self.turns.pop_front();
                    self.in_line.remove(&host_port);
                }
            }
        }
        Ok(())
    }
}

impl Device for Vsock {
    fn kind(&self) -> u32 {
        VIRTIO_ID_VSOCK
    }

    fn features(&self) -> u64 {
        0
    }

    fn queue_sizes(&self) -> &'static [u16] {
        &[256, 256, 16]
    }

    fn config(&self) -> Vec<u8> {
        GUEST_CID.to_le_bytes().to_vec()
    }

    fn wake_sources(&self) -> Vec<RawFd> {
        vec![self.wiring.dials.as_raw_fd(), self.wiring.streams.as_raw_fd()]
    }

    fn serve(&mut self, queues: &mut [Queue], _: u64) -> Result<(), Fault> {
        self.accept_dials();
        self.poll_streams(&mut queues[RECEIVE])?;
        self.take_packets(&mut queues[TRANSMIT])?;
        self.give_packets(&mut queues[RECEIVE])
    }

    fn drain(&mut self, _: &mut [Queue]) -> Result<(), Fault> {
        Ok(())
    }

    fn reset(&mut self) {
        self.connections.clear();
        self.turns.clear();
        self.in_line.clear();
        self.resets.clear();
    }

    fn drop_input(&mut self) {
        while side_channel::accept(&self.wiring.dials).is_ok() {}
    }
}
