//! As much of the guest daemon as a server needs, over vsock: the sign of having booted, and the control port.
//!
//! On the daemon's HTTP port, `GET /1,2,3` carries out the command with those numbers. Each connection gets one
//! answer, and is then reset.

use crate::virtio::{DEVICE_WRITES, Device, Queue};
use crate::{execute, load, store};

const VSOCK: u64 = 19;
const CONTROL_PORT: u32 = 1;
const BOOTED_PORT: u32 = 1;
const QUEUE_SIZE: u16 = 8;
/// A page for each buffer that receives, and then one for all that are sent.
const BUFFERS: u64 = 9 << 20;
const SENT_BYTES: u64 = 256;
const HEADER_BYTES: u64 = 44;

const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RESET: u16 = 3;
const DATA: u16 = 5;

pub struct Daemon {
    incoming: Queue,
    outgoing: Queue,
    taken: u16,
}

/// The guest's port and the host's.
type Ports = (u32, u32);

impl Daemon {
    pub fn start() -> Option<Self> {
        let device = Device::find(VSOCK)?;
        device.set_up(0, 3, QUEUE_SIZE);
        let daemon =
            Self { incoming: device.queue(0, QUEUE_SIZE), outgoing: device.queue(1, QUEUE_SIZE), taken: 0 };
        (0..QUEUE_SIZE).for_each(|head| daemon.offer_room(head));
        daemon.send((0, BOOTED_PORT), REQUEST, &[]);
        daemon.outgoing.notify();
        Some(daemon)
    }

    fn offer_room(&self, head: u16) {
        self.incoming.offer(head, &[(BUFFERS + u64::from(head) * 4096, 4096, DEVICE_WRITES)]);
    }

    pub fn has_input(&self) -> bool {
        self.incoming.counts().1 != self.taken
    }

    pub fn serve(&mut self) {
        let (head, len) = self.incoming.used(self.taken);
        self.taken = self.taken.wrapping_add(1);
        let packet = BUFFERS + u64::from(head) * 4096;
        let (ports, data) = ((load(packet + 20), load(packet + 16)), packet + HEADER_BYTES);
        match load(packet + 30) {
            REQUEST => self.send(ports, RESPONSE, &[]),
            DATA if ports.0 != CONTROL_PORT => self.answer_http(ports, data),
            DATA if load::<u8>(packet + len - 1) == b'\n' => self.answer_control(ports, data),
            _ => {}
        }
        self.offer_room(head);
        // aenv serves all of a device's queues at any notification.
        self.outgoing.notify();
    }

    /// Only an `Init` can be longer than one packet.
    fn answer_control(&self, ports: Ports, data: u64) {
        const START: &[u8] = br#"{"request":""#;
        let is_init = !starts_with(data, START) || starts_with(data + START.len() as u64, b"init");
        let reply: &[u8] =
            if is_init { b"{\"reply\":\"ready\",\"version\":2}\n" } else { b"{\"reply\":\"done\"}\n" };
        self.send(ports, DATA, &[reply]);
        self.send(ports, RESET, &[]);
    }

    fn answer_http(&self, ports: Ports, data: u64) {
        const START: &[u8] = b"GET /";
        if starts_with(data, START) && load::<u8>(data + START.len() as u64).is_ascii_digit() {
            let mut text = (data + START.len() as u64..).map(load::<u8>);
            let mut answer = execute(&mut || {
                let digits = text.by_ref().take_while(u8::is_ascii_digit);
                digits.fold(0, |number, digit| 10 * number + u64::from(digit - b'0'))
            });
            let mut digits = [0; 20];
            for digit in digits.iter_mut().rev() {
                (*digit, answer) = (b'0' + (answer % 10) as u8, answer / 10);
            }
            self.send(ports, DATA, &[b"HTTP/1.1 200 OK\r\ncontent-length: 20\r\n\r\n", &digits]);
        }
        self.send(ports, RESET, &[]);
    }

    fn send(&self, (own, host): Ports, op: u16, pieces: &[&[u8]]) {
        while self.outgoing.in_flight() == QUEUE_SIZE {}
        let head = self.outgoing.counts().0 % QUEUE_SIZE;
        let packet = BUFFERS + u64::from(QUEUE_SIZE) * 4096 + u64::from(head) * SENT_BYTES;
        let mut len = 0;
        for byte in pieces.iter().copied().flatten() {
            store(packet + HEADER_BYTES + len, *byte);
            len += 1;
        }
        // The two addresses, the two ports, the length, the kind and the operation, no flags, and plenty of credit.
        let words = [3, 0, 2, 0, own, host, len as u32, 1 | u32::from(op) << 16, 0, 1 << 30, 0];
        (0..).zip(words).for_each(|(at, word)| store(packet + 4 * at, word));
        self.outgoing.offer(head, &[(packet, HEADER_BYTES + len, 0)]);
    }
}

fn starts_with(address: u64, start: &[u8]) -> bool {
    (address..).zip(start).all(|(at, byte)| load::<u8>(at) == *byte)
}
