//! A host and a guest that use several vsock connections at once, in any order and not always by the rules.
//!
//! Each end reads only what the other wrote on the same connection, in order. The guest is never sent more than
//! it has room for. A connection on which nobody broke a rule or closed delivers everything, whatever happened on
//! the others. And once the host has closed them all, the guest hears of it and the device keeps none.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use aenv_fuzz_kit::{Choices, Random};

use super::subjects::Streams;
use crate::devices::virtio::driver::{Driver, FIRST_BUFFER};
use crate::devices::virtio::vsock::Vsock;

pub const FIRST_HOST_PORT: u32 = 1 << 16;
pub const GUEST_PORT: u32 = 80;
const HEADER_BYTES: usize = 44;
const RECEIVE_BUFFERS: usize = 15;
const BUFFER_BYTES: usize = 8192;
const OUTGOING: u64 = 0x2_8000;
const MOST_STEPS: usize = 200;

const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RESET: u16 = 3;
const SHUTDOWN: u16 = 4;
const DATA: u16 = 5;
const CREDIT_UPDATE: u16 = 6;
const CREDIT_REQUEST: u16 = 7;

/// A header as the specification lays it out, apart from the device's own type.
#[derive(Clone, Copy, Default)]
pub struct Packet {
    /// The host's.
    pub port: u32,
    pub op: u16,
    pub len: u32,
    pub flags: u32,
    pub room: u32,
    pub taken: u32,
}

impl Packet {
    /// From the guest.
    pub fn encode(&self) -> Vec<u8> {
        let Self { port, op, len, flags, room, taken } = *self;
        let words = [3, 0, 2, 0, GUEST_PORT, port, len, 1 | u32::from(op) << 16, flags, room, taken];
        words.map(u32::to_le_bytes).concat()
    }

    /// From the host.
    fn decode(header: &[u8]) -> Self {
        let word = |at: usize| u32::from_le_bytes(header.as_chunks().0[at]);
        assert_eq!([0, 1, 2, 3, 5].map(word), [2, 0, 3, 0, GUEST_PORT]);
        Self {
            port: word(4),
            len: word(6),
            op: (word(7) >> 16) as u16,
            flags: word(8),
            room: word(9),
            taken: word(10),
        }
    }
}

/// What one end has written, and how much of it the other has read.
#[derive(Default)]
struct Flow {
    written: Vec<u8>,
    read: usize,
}

impl Flow {
    fn arrives(&mut self, bytes: &[u8]) {
        assert!(self.written[self.read..].starts_with(bytes), "bytes arrived that were not the next ones");
        self.read += bytes.len();
    }

    fn is_delivered(&self) -> bool {
        self.read == self.written.len()
    }
}

#[derive(Default)]
struct Connection {
    stream: Option<UnixStream>,
    inbound: Flow,
    outbound: Flow,
    /// The last packet from each side.
    guest_said: Packet,
    host_said: Packet,
    is_requested: bool,
    is_accepted: bool,
    is_reset: bool,
    /// It has been closed, or a rule was broken on it.
    may_lose_data: bool,
}

impl Connection {
    fn read_stream(&mut self, most: u64) {
        let mut bytes = Vec::new();
        let _ = self.stream.as_ref().map(|stream| stream.take(most).read_to_end(&mut bytes));
        self.outbound.arrives(&bytes);
    }

    /// Dropping is not enough: another test may have forked.
    fn close(&mut self) {
        let _ = self.stream.take().map(|stream| stream.shutdown(Shutdown::Both));
        self.may_lose_data = true;
    }

    fn hear(&mut self, packet: Packet, data: &[u8]) {
        assert_eq!(packet.len as usize, data.len());
        self.inbound.arrives(data);
        let Packet { room, taken, .. } = self.guest_said;
        assert!(
            data.is_empty() || (self.inbound.read as u32).wrapping_sub(taken) <= room,
            "credit was exceeded"
        );
        assert!(packet.taken as usize <= self.outbound.written.len());
        match packet.op {
            REQUEST => self.is_requested = true,
            RESET => self.is_reset = true,
            SHUTDOWN => assert!(self.may_lose_data || self.inbound.is_delivered()),
            op => assert!(matches!(op, DATA | CREDIT_UPDATE)),
        }
        assert!(self.may_lose_data || !self.is_reset, "a sound connection was reset");
        self.host_said = packet;
    }
}

struct World {
    host: Streams,
    driver: Driver<Vsock>,
    connections: Vec<Connection>,
    /// Receive buffers so far.
    offered: usize,
    filled: usize,
}

impl World {
    fn offer_buffers(&mut self, count: usize, len: usize) {
        for _ in 0..count.min(RECEIVE_BUFFERS + self.filled - self.offered) {
            let address = FIRST_BUFFER + (self.offered % RECEIVE_BUFFERS * BUFFER_BYTES) as u64;
            self.driver.offer(0, &[(address, len as u32, true)]);
            self.offered += 1;
        }
    }

    fn serve(&mut self) {
        self.driver.mmio.serve();
        assert_eq!(self.driver.status(), 15);
        for bytes in self.driver.completed(0) {
            let packet = Packet::decode(&bytes);
            self.connections[(packet.port - FIRST_HOST_PORT) as usize].hear(packet, &bytes[HEADER_BYTES..]);
            self.filled += 1;
        }
    }

    /// A packet that acknowledges all that has arrived.
    fn packet(&self, which: usize, op: u16, room: u32) -> Packet {
        let (port, taken) = (FIRST_HOST_PORT + which as u32, self.connections[which].inbound.read as u32);
        Packet { port, op, room, taken, ..Packet::default() }
    }

    fn send(&mut self, packet: Packet, data: &[u8]) {
        let connection = &mut self.connections[(packet.port - FIRST_HOST_PORT) as usize];
        let Connection { outbound, host_said, .. } = connection;
        if packet.op == DATA {
            outbound.written.extend_from_slice(data.get(..packet.len as usize).unwrap_or_default());
        }
        let has_credit = outbound.written.len() <= host_said.taken as usize + host_said.room as usize;
        connection.may_lose_data |= !match packet.op {
            RESPONSE => connection.is_requested && !std::mem::replace(&mut connection.is_accepted, true),
            DATA => connection.is_accepted && has_credit && packet.len as usize <= data.len(),
            op => matches!(op, CREDIT_UPDATE | CREDIT_REQUEST),
        };
        connection.is_reset |= packet.op == RESET;
        connection.guest_said = packet;
        self.driver.put(OUTGOING, &[&packet.encode(), data].concat());
        self.driver.offer(1, &[(OUTGOING, (HEADER_BYTES + data.len()) as u32, false)]);
        self.serve();
    }

    fn accept(&mut self, which: usize, room: u32) {
        if let Connection { is_requested: true, is_accepted: false, .. } = self.connections[which] {
            self.send(self.packet(which, RESPONSE, room), &[]);
        }
    }

    fn dial(&mut self) {
        self.connections.push(Connection { stream: Some(self.host.dial()), ..Connection::default() });
    }

    fn step(&mut self, choices: &mut Choices) {
        let which = self.connections.len() - 1 - choices.below(self.connections.len().min(4));
        let (room, len) = (choices.pick(&[1 << 18, 5000, 1, 0]), choices.pick(&[100, 1, 5000, 65_536]));
        let data = || Random((which + len) as u64).bytes(251).repeat(len.div_ceil(251));
        let connection = &mut self.connections[which];
        match choices.below(32) {
            0..6 => self
                .offer_buffers(1 + choices.below(16), choices.pick(&[BUFFER_BYTES, HEADER_BYTES + 1, 144])),
            6..12 => {
                let data = data();
                let written = connection.stream.as_ref().and_then(|mut stream| stream.write(&data).ok());
                connection.inbound.written.extend_from_slice(&data[..written.unwrap_or(0)]);
            }
            12..15 => connection.read_stream(len as u64),
            15..22 => {
                self.accept(which, room);
                for _ in 0..if self.connections[which].is_accepted { choices.pick(&[1, 1, 4]) } else { 0 } {
                    self.send(Packet { len: len as u32, ..self.packet(which, DATA, room) }, &data()[..len]);
                }
            }
            22..25 => self.accept(which, room),
            25 | 26 => {
                self.send(self.packet(which, choices.pick(&[CREDIT_UPDATE, CREDIT_REQUEST]), room), &[])
            }
            27 => {
                let [len, flags, room, taken] = [(); 4].map(|()| choices.number() as u32);
                let usual = self.packet(which, choices.below(9) as u16, room);
                self.send(Packet { len, flags, taken, ..usual }, &data());
            }
            28 => _ = connection.stream.as_ref().map(|stream| stream.shutdown(Shutdown::Write)),
            29 => connection.close(),
            31 if choices.one_in(4) => {
                let saved = self.driver.mmio.with_device(|vsock| vsock.save());
                self.driver.restore(self.host.restored(Some(&saved)));
                self.connections.iter_mut().for_each(|connection| connection.may_lose_data = true);
            }
            _ => self.dial(),
        }
        self.serve();
    }

    /// Both ends take all that comes, until nothing more does.
    fn settle(&mut self) {
        let progress = |world: &Self| {
            world.filled + world.connections.iter().map(|connection| connection.outbound.read).sum::<usize>()
        };
        let mut before = None;
        while before.replace(progress(self)) != Some(progress(self)) {
            self.offer_buffers(RECEIVE_BUFFERS, BUFFER_BYTES);
            self.serve();
            for which in 0..self.connections.len() {
                self.connections[which].read_stream(u64::MAX);
                if self.connections[which].is_requested && !self.connections[which].is_reset {
                    self.accept(which, 1 << 18);
                    self.send(self.packet(which, CREDIT_UPDATE, 1 << 18), &[]);
                }
            }
        }
    }
}

pub fn run(script: &[u8]) -> bool {
    let (mut host, (ram, window)) = (Streams::default(), super::machine(256 << 10));
    let mut driver = Driver::on(host.restored(None), ram, window);
    driver.bring_up(0, &[]);
    let (mut world, choices) =
        (World { host, driver, connections: vec![], offered: 0, filled: 0 }, &mut Choices(script));
    world.dial();
    world.serve();
    for _ in 0..MOST_STEPS {
        if choices.remain() {
            world.step(choices);
        }
    }
    world.settle();
    for Connection { inbound, outbound, may_lose_data, .. } in &world.connections {
        assert!(*may_lose_data || inbound.is_delivered() && outbound.is_delivered(), "a connection is stuck");
    }
    world.connections.iter_mut().for_each(Connection::close);
    world.settle();
    assert!(world.connections.iter().all(|connection| connection.is_reset || !connection.is_requested));
    let saved = serde_json::to_value(world.driver.mmio.with_device(|vsock| vsock.save())).unwrap();
    assert_eq!(saved["to_reset"], serde_json::json!([]));
    world.connections.iter().any(|connection| connection.inbound.read > 0 && connection.outbound.read > 0)
}
