use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use super::*;
use crate::devices::virtio::driver::Driver;

const PORT: u32 = 80;

fn device(saved: Option<&VsockState>) -> (Vsock, OwnedFd, Notices) {
    let ((dialer, dials), notices) = (side_channel::pair().unwrap(), Notices::new().unwrap());
    (Vsock::new(VsockWiring::new(dials, notices.clone()).unwrap(), saved), dialer, notices)
}

fn dial(dialer: &OwnedFd) -> UnixStream {
    let (near, far) = UnixStream::pair().unwrap();
    far.set_nonblocking(true).unwrap();
    side_channel::dial(dialer, PORT, far).unwrap();
    near
}

/// The guest's end of one connection.
struct Peer {
    driver: Driver<Vsock>,
    offered: usize,
    host_port: u32,
    buffer_bytes: u32,
}

impl Peer {
    fn new(vsock: Vsock) -> Self {
        Self { driver: Driver::new(vsock), offered: 0, host_port: FIRST_HOST_PORT, buffer_bytes: 1 << 20 }
    }

    fn connected(buffer_bytes: u32) -> (Self, UnixStream, OwnedFd) {
        let (vsock, dialer, _) = device(None);
        let (mut peer, stream) = (Self { buffer_bytes, ..Self::new(vsock) }, dial(&dialer));
        assert_eq!(peer.receive(), [(OP_REQUEST, FIRST_HOST_PORT, Vec::new())]);
        peer.send(OP_RESPONSE, 0, &[]);
        (peer, stream, dialer)
    }

    fn send(&mut self, op: u16, flags: u32, data: &[u8]) {
        let header = Header {
            source_cid: GUEST_CID.into(),
            destination_cid: HOST_CID.into(),
            len: (data.len() as u32).into(),
            flags: flags.into(),
            buffer_bytes: self.buffer_bytes.into(),
            ..Header::to_guest((PORT, self.host_port), op)
        };
        let packet = self.driver.buffer(&[header.as_slice(), data].concat());
        self.driver.offer(TRANSMIT, &[packet]);
        self.driver.mmio.serve();
    }

    /// Each packet's operation, host port and data.
    fn receive(&mut self) -> Vec<(u16, u32, Vec<u8>)> {
        for _ in self.offered..8 {
            let room = self.driver.room(HEADER_BYTES + 100);
            self.driver.offer(RECEIVE, &[room]);
        }
        self.driver.mmio.serve();
        let packets = self.driver.completed(RECEIVE);
        self.offered = 8 - packets.len();
        let parse = |packet: Vec<u8>| {
            let header = *Header::from_slice(&packet[..HEADER_BYTES]).unwrap();
            (header.op.into(), header.source_port.into(), packet[HEADER_BYTES..].to_vec())
        };
        packets.into_iter().map(parse).collect()
    }

    fn ops(&mut self) -> Vec<u16> {
        self.receive().into_iter().map(|packet| packet.0).collect()
    }
}

fn read_to_end(mut stream: UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn each_direction_carries_data_and_closes_on_its_own() {
    let (mut peer, mut stream, _dialer) = Peer::connected(1 << 20);
    stream.write_all(&[1; 250]).unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    let packets: Vec<_> = peer.receive().into_iter().map(|(op, _, data)| (op, data.len())).collect();
    assert_eq!(packets, [(OP_DATA, 100), (OP_DATA, 100), (OP_DATA, 50), (OP_SHUTDOWN, 0)]);
    peer.send(OP_DATA, 0, b"after");
    peer.send(OP_SHUTDOWN, WILL_NOT_SEND, &[]);
    assert_eq!(read_to_end(stream), b"after");
    assert_eq!(peer.ops(), [OP_RESET]);
    assert!(peer.driver.mmio.with_device(|vsock| vsock.connections.is_empty()));
}

#[test]
fn the_guest_gets_no_more_than_it_has_room_for() {
    let (mut peer, mut stream, _dialer) = Peer::connected(130);
    stream.write_all(&[1; 500]).unwrap();
    let received = |peer: &mut Peer| peer.receive().iter().map(|packet| packet.2.len()).sum::<usize>();
    assert_eq!(received(&mut peer), 130);
    assert_eq!(received(&mut peer), 0);
    peer.buffer_bytes = 1000;
    peer.send(OP_CREDIT_UPDATE, 0, &[]);
    assert_eq!(received(&mut peer), 370);
}

#[test]
fn what_a_guest_sent_before_closing_reaches_a_slow_reader() {
    let (mut peer, mut stream, _dialer) = Peer::connected(1000);
    let mut sent = 0;
    while peer.driver.mmio.with_device(|vsock| !vsock.connections[&FIRST_HOST_PORT].has_backlog()) {
        peer.send(OP_DATA, 0, &[9; 60_000]);
        sent += 60_000;
    }
    peer.send(OP_RESET, 0, &[]);
    let (mut received, mut bytes) = (0, vec![0; 1 << 16]);
    while let count @ 1.. = stream.read(&mut bytes).unwrap() {
        received += count;
        peer.driver.mmio.serve();
    }
    assert_eq!(received, sent);
}

#[test]
fn a_guest_that_ignores_its_credit_is_reset() {
    let (mut peer, _stream, _dialer) = Peer::connected(1000);
    (0..100).for_each(|_| peer.send(OP_DATA, 0, &[9; 60_000]));
    assert!(peer.ops().contains(&OP_RESET));
}

#[test]
fn a_refused_dial_reads_as_closed() {
    let (vsock, dialer, _) = device(None);
    let (mut peer, stream) = (Peer::new(vsock), dial(&dialer));
    peer.receive();
    peer.send(OP_RESET, 0, &[]);
    assert_eq!(read_to_end(stream), b"");
}

#[test]
fn a_guests_dials_are_refused_and_the_first_is_its_sign_of_life() {
    let (vsock, _dialer, notices) = device(None);
    let mut peer = Peer::new(vsock);
    (0..2).for_each(|_| peer.send(OP_REQUEST, 0, &[]));
    assert_eq!(peer.ops(), [OP_RESET, OP_RESET]);
    assert!(matches!(notices.take()[..], [Reply::GuestBooted]));
}

#[test]
fn a_capture_keeps_the_sources_streams_and_a_restore_resets_them_first() {
    let (mut peer, mut stream, _dialer) = Peer::connected(1000);
    let saved = peer.driver.mmio.with_device(|vsock| vsock.save());
    stream.write_all(b"on").unwrap();
    assert_eq!(peer.receive(), [(OP_DATA, FIRST_HOST_PORT, b"on".to_vec())]);

    let (restored, dialer, _) = device(Some(&saved));
    peer.driver.restore(restored);
    let _new = dial(&dialer);
    assert_eq!(
        peer.receive(),
        [(OP_RESET, FIRST_HOST_PORT, vec![]), (OP_REQUEST, FIRST_HOST_PORT + 1, vec![])]
    );
}
