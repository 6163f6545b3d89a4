//! Each kind of device: its host's side, and what its driver asks of it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};

use aenv_fuzz_kit::{Choices, Random, file_of};
use aenv_overlaybd::{Layer, LayerWriter, Source, Stack};
use aenv_vmm_protocol::{IoLimits, PAGE, side_channel};
use virtio_bindings::virtio_blk::*;

use super::multiplexer::{FIRST_HOST_PORT, GUEST_PORT, Packet};
use super::queues::{Request, Subject, offered};
use crate::devices::rate::Timer;
use crate::devices::virtio::balloon::Balloon;
use crate::devices::virtio::block::{Block, DriveFiles, DriveWiring, LowerFiles, UpperFiles};
use crate::devices::virtio::driver::Driver;
use crate::devices::virtio::net::Net;
use crate::devices::virtio::rng::Rng;
use crate::devices::virtio::vsock::{Vsock, VsockState, VsockWiring};
use crate::memory::Ram;
use crate::notice::Notices;

const DISK_BYTES: usize = 8 * PAGE as usize;

#[derive(Default)]
pub struct Entropy;

impl Subject for Entropy {
    type Device = Rng;

    fn device(&mut self, _: &Ram, _: u32) -> Rng {
        Rng
    }

    fn request(&mut self, choices: &mut Choices) -> Request {
        Request { rooms: vec![choices.pick(&[64, 1, 256, 4096])], ..Request::default() }
    }
}

#[derive(Default)]
pub struct Pages;

impl Subject for Pages {
    type Device = Balloon;

    fn device(&mut self, ram: &Ram, _: u32) -> Balloon {
        Balloon::new(ram.clone())
    }

    fn request(&mut self, choices: &mut Choices) -> Request {
        let rooms = vec![choices.pick(&[4096, 8192]); 1 + choices.below(2)];
        Request { queue: choices.pick(&[2, 2, 0, 1]), rooms, ..Request::default() }
    }
}

/// The sealed layers, and last the upper.
#[derive(Default)]
pub struct Drive(Vec<File>);

impl Drive {
    fn new_upper(&mut self) -> UpperFiles {
        let upper = file_of(&[]);
        let [writer, reader] = [(); 2].map(|()| upper.try_clone().unwrap());
        self.0.push(upper);
        UpperFiles { writer, reader }
    }

    fn seal(&mut self, driver: &Driver<Block>) {
        driver.mmio.drain();
        if !driver.mmio.with_device(|block| block.seal(self.new_upper())).unwrap() {
            self.0.pop();
        }
    }
}

impl Subject for Drive {
    type Device = Block;

    fn device(&mut self, _: &Ram, _: u32) -> Block {
        if self.0.pop().is_none() {
            let base = file_of(&[]);
            let mut writer = LayerWriter::new(&base, DISK_BYTES as u64).unwrap();
            writer.write(PAGE, &[7; DISK_BYTES / 2]).and_then(|()| writer.seal()).unwrap();
            self.0.push(base);
        }
        let (upper, limits) =
            (self.new_upper(), IoLimits { upper_bytes: Some(5 * PAGE), ..IoLimits::default() });
        let lower = |layer: &File| LowerFiles { layer: layer.try_clone().unwrap(), checksums: None };
        let lowers = self.0[..self.0.len() - 1].iter().map(lower).collect();
        let files = DriveFiles { lowers, upper: Some(upper), is_durable: false };
        Block::new(DriveWiring::new(Notices::new().unwrap()).unwrap(), files, limits).unwrap()
    }

    fn request(&mut self, choices: &mut Choices) -> Request {
        let kinds = [VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_WRITE_ZEROES];
        let (kind, sector, len) =
            (choices.pick(&kinds), 8 * choices.below(9) as u64, 4096 * choices.below(4) as u32);
        let mut words = vec![choices.mostly(kind.into()), choices.mostly(sector)];
        let mut request = Request { rooms: vec![1], ..Request::default() };
        match kind {
            VIRTIO_BLK_T_IN => request.rooms = vec![len, 1],
            VIRTIO_BLK_T_OUT => request.bytes_out = len,
            _ => words.extend([choices.mostly(sector), choices.mostly((len / 512).into())]),
        }
        Request { header: words.into_iter().flat_map(u64::to_le_bytes).collect(), ..request }
    }

    fn stir(&mut self, driver: &Driver<Block>, _: &mut Choices) {
        if self.0.len() < 16 {
            self.seal(driver);
        }
    }

    /// The layers that were sealed hold what the guest reads.
    fn conclude(&mut self, driver: &mut Driver<Block>) {
        let chain = [driver.buffer(&[0; 16]), driver.room(DISK_BYTES + 1)];
        driver.offer(0, &chain);
        driver.mmio.serve();
        self.seal(driver);
        self.0.pop();
        let stack =
            Stack::new(self.0.drain(..).map(|file| Layer::open_plain(file).unwrap()).collect()).unwrap();
        let mut expected = vec![VIRTIO_BLK_S_OK as u8; DISK_BYTES + 1];
        stack.read_into(&mut expected[..DISK_BYTES], 0).unwrap();
        assert!(driver.bytes(chain[1].0, DISK_BYTES + 1) == expected, "a capture would change the disk");
    }
}

#[derive(Default)]
pub struct Tap(Option<UnixDatagram>);

impl Subject for Tap {
    type Device = Net;

    fn device(&mut self, _: &Ram, features: u32) -> Net {
        let (host, tap) = UnixDatagram::pair().unwrap();
        host.set_nonblocking(true).and(tap.set_nonblocking(true)).unwrap();
        self.0 = Some(host);
        let limits = IoLimits { network_bytes_per_second: Some(100_000), ..IoLimits::default() };
        let net = Net::new(None, Timer::new().unwrap(), limits).unwrap();
        let features = u64::from(offered(&net) & features) | 1 << 32;
        net.on_socket(tap, features)
    }

    fn request(&mut self, choices: &mut Choices) -> Request {
        let len = choices.pick(&[1530, 12, 100, 12_000]);
        match choices.below(4) {
            0 => Request { queue: 1, header: vec![0; 12], bytes_out: len, ..Request::default() },
            parts => Request { rooms: vec![len; parts], ..Request::default() },
        }
    }

    fn stir(&mut self, _: &Driver<Net>, choices: &mut Choices) {
        let host = self.0.as_ref().unwrap();
        let _ = host.send(&vec![choices.below(256) as u8; choices.pick(&[60, 12, 1530, 9000, 65_565])]);
        let _ = host.recv(&mut [0; 1]);
    }
}

#[derive(Default)]
pub struct Streams {
    dialer: Option<OwnedFd>,
    streams: Vec<UnixStream>,
}

impl Streams {
    pub fn restored(&mut self, saved: Option<&VsockState>) -> Vsock {
        let (dialer, dials) = side_channel::pair().unwrap();
        self.dialer = Some(dialer);
        Vsock::new(VsockWiring::new(dials, Notices::new().unwrap()).unwrap(), saved)
    }

    pub fn dial(&self) -> UnixStream {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).and(far.set_nonblocking(true)).unwrap();
        side_channel::dial(self.dialer.as_ref().unwrap(), GUEST_PORT, far).unwrap();
        near
    }
}

impl Subject for Streams {
    type Device = Vsock;

    fn device(&mut self, _: &Ram, _: u32) -> Vsock {
        let vsock = self.restored(None);
        self.streams = vec![self.dial(), self.dial()];
        vsock
    }

    fn request(&mut self, choices: &mut Choices) -> Request {
        if !choices.one_in(2) {
            return Request { rooms: vec![44, choices.pick(&[4096, 1, 100])], ..Request::default() };
        }
        let (op, len) = (choices.pick(&[2, 2, 5, 5, 6, 7, 4, 3, 1]), choices.pick(&[100, 0, 12_000]));
        let port = FIRST_HOST_PORT + choices.below(2) as u32;
        let mut header =
            Packet { port, op, len, flags: choices.below(4) as u32, room: 1 << 16, taken: 0 }.encode();
        if choices.one_in(4) {
            header[choices.below(44)] = choices.below(256) as u8;
        }
        Request { queue: 1, header, bytes_out: len, ..Request::default() }
    }

    fn stir(&mut self, _: &Driver<Vsock>, choices: &mut Choices) {
        let mut stream = &self.streams[choices.below(2)];
        let _ = match choices.below(8) {
            0..5 => stream.write(&Random(0).bytes(choices.pick(&[10, 5000]))),
            5 | 6 => stream.read(&mut [0; 20_000]),
            _ => stream
                .shutdown(choices.pick(&[std::net::Shutdown::Write, std::net::Shutdown::Both]))
                .map(|()| 0),
        };
    }
}
