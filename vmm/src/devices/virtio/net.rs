//! virtio-net on a tap, with checksum and segmentation offload.
//!
//! Frames cross with their virtio header, so the host's kernel does the offloaded work, and the tap reads
//! and writes guest memory directly. Like any link it may lose a frame: one that the tap refuses, or one
//! for which the driver's buffers are too small.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use aenv_vmm_protocol::{GUEST_MAC, IoLimits};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use super::buffers::vectored;
use super::{Buffers, Chain, Device, Fault, Queue, feature_mask};
use crate::devices::rate::{Bucket, Timer};

const HEADER_BYTES: usize = 12;
/// The header, an Ethernet header with a VLAN tag, and the largest IP packet.
const LARGEST_FRAME: usize = HEADER_BYTES + 18 + 65535;
/// Only segmentation offload makes a frame longer than this.
const LARGEST_PLAIN_FRAME: usize = HEADER_BYTES + 18 + 1500;
/// More than the queue of a tap holds.
const MOST_WAITING_FRAMES: usize = 4096;
const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;

pub struct Net {
    tap: Option<File>,
    /// The features for which the tap's offloads were last set.
    tap_features: Option<u64>,
    /// Receive buffers, taken ahead so that each is looked at once.
    room: VecDeque<Chain>,
    room_bytes: usize,
    inbound: Bucket,
    outbound: Bucket,
    timer: Timer,
}

#[allow(unsafe_code)]
fn configure_tap(tap: &File, request: libc::Ioctl, argument: usize) -> io::Result<()> {
    // SAFETY: both callers pass what their request expects: flags, or the address of a live `c_int`.
    if unsafe { libc::ioctl(tap.as_raw_fd(), request, argument) } < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

impl Net {
    /// `tap` must be non-blocking.
    pub fn new(tap: Option<File>, timer: Timer, limits: IoLimits) -> io::Result<Self> {
        if let Some(tap) = &tap {
            let header_bytes = HEADER_BYTES as libc::c_int;
            configure_tap(tap, libc::TUNSETVNETHDRSZ, (&raw const header_bytes).expose_provenance())?;
        }
        let [inbound, outbound] = [(); 2].map(|()| Bucket::new(limits.network_bytes_per_second));
        Ok(Self { tap, tap_features: None, room: VecDeque::new(), room_bytes: 0, inbound, outbound, timer })
    }

    /// With a datagram socket in the tap's place, for a driver that takes `features`.
    #[cfg(test)]
    pub fn on_socket(self, socket: impl Into<std::os::fd::OwnedFd>, features: u64) -> Self {
        Self { tap: Some(socket.into().into()), tap_features: Some(features), ..self }
    }

    /// Lets the tap hand over unfinished frames of the kinds that the driver can take.
    fn set_offloads(&mut self, features: u64) -> io::Result<()> {
        if let Some(tap) = &self.tap
            && self.tap_features.replace(features) != Some(features)
        {
            let offloads = [
                (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
                (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
                (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
            ];
            let taken = offloads.iter().filter(|(feature, _)| features & 1 << feature != 0);
            configure_tap(
                tap,
                libc::TUNSETOFFLOAD,
                taken.fold(0, |flags, (_, flag)| flags | *flag as usize),
            )?;
        }
        Ok(())
    }

    /// Returns how long the rate limit holds the rest back.
    fn transmit(&mut self, queue: &mut Queue) -> Result<Duration, Fault> {
        loop {
            let debt = self.outbound.debt(Instant::now);
            if !debt.is_zero() {
                return Ok(debt);
            }
            let Some(chain) = queue.pop()? else { return Ok(Duration::ZERO) };
            if let Some(tap) = &self.tap
                && chain.readable.len() <= LARGEST_FRAME
            {
                self.outbound.spend(chain.readable.len() as u64, Instant::now);
                let _lost = vectored::write(tap, queue.memory(), &chain.readable)?;
            }
            queue.complete(chain.head, 0)?;
        }
    }

    /// Returns how long the rate limit holds the rest back.
    fn receive(&mut self, queue: &mut Queue, features: u64) -> Result<Duration, Fault> {
        // Frames that are dropped take no chain, so they need a bound of their own.
        for _ in 0..queue.size() {
            let debt = self.inbound.debt(Instant::now);
            if !debt.is_zero() || !self.make_room(queue, features)? {
                return Ok(debt);
            }
            let room = self.room.iter().map(|chain| &chain.writable);
            let read = self.tap.as_ref().map(|tap| vectored::read(tap, queue.memory(), room));
            let Some(Ok(len @ 1..)) = read.transpose()? else { return Ok(Duration::ZERO) };
            self.inbound.spend(len as u64, Instant::now);
            // The tap reports a frame's whole length even if it had to cut it.
            if (HEADER_BYTES..=self.room_bytes).contains(&len) {
                self.hand_over(queue, len)?;
            } else {
                self.room.iter().try_for_each(|chain| chain.writable.mark_written(queue.memory()))?;
            }
        }
        queue.request_turn();
        Ok(Duration::ZERO)
    }

    /// Takes buffers for the longest frame that may come, or as many as one frame can have. False if
    /// the driver has yet to provide them.
    fn make_room(&mut self, queue: &mut Queue, features: u64) -> Result<bool, Fault> {
        let takes_segments =
            features & feature_mask(&[VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6]) != 0;
        let longest = if takes_segments { LARGEST_FRAME } else { LARGEST_PLAIN_FRAME };
        let most_chains = if features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0 { queue.size().into() } else { 1 };
        while self.room_bytes < longest && self.room.len() < most_chains {
            let Some(chain) = queue.pop()? else { return Ok(false) };
            self.room_bytes += chain.writable.len();
            self.room.push_back(chain);
        }
        Ok(true)
    }

    /// Completes the chains that hold a frame of `len` bytes, and says in its header how many they are.
    fn hand_over(&mut self, queue: &mut Queue, mut len: usize) -> Result<(), Fault> {
        let (mut frame, mut count) = (Buffers::default(), 0u16);
        while len > 0
            && let Some(Chain { head, mut writable, .. }) = self.room.pop_front()
        {
            self.room_bytes -= writable.len();
            let part = writable.take(writable.len().min(len))?;
            queue.complete(head, part.len())?;
            (len, count) = (len - part.len(), count + 1);
            frame.append(part);
        }
        frame.mark_written(queue.memory())?;
        frame.take(HEADER_BYTES - 2)?;
        frame.write(queue.memory(), &count.to_le_bytes())
    }
}

impl Device for Net {
    fn kind(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> u64 {
        let offloads_out = [VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6];
        let offloads_in = [VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6];
        feature_mask(&[VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF])
            | feature_mask(&offloads_out)
            | feature_mask(&offloads_in)
    }

    fn queue_sizes(&self) -> &'static [u16] {
        &[256, 256]
    }

    fn config(&self) -> Vec<u8> {
        GUEST_MAC.to_vec()
    }

    fn wake_sources(&self) -> Vec<RawFd> {
        self.tap.iter().map(File::as_raw_fd).chain([self.timer.as_raw_fd()]).collect()
    }

    fn serve(&mut self, queues: &mut [Queue], features: u64) -> Result<(), Fault> {
        self.set_offloads(features)?;
        let delays = [self.transmit(&mut queues[TRANSMIT])?, self.receive(&mut queues[RECEIVE], features)?];
        let soonest = delays.into_iter().filter(|delay| !delay.is_zero()).min();
        Ok(self.timer.wake_after(soonest.unwrap_or_default())?)
    }

    fn drain(&mut self, queues: &mut [Queue]) -> Result<(), Fault> {
        queues[RECEIVE].put_back(self.room.drain(..).len());
        self.room_bytes = 0;
        Ok(())
    }

    fn reset(&mut self) {}

    fn drop_input(&mut self) {
        // A read takes a whole frame from the tap, however little of it fits.
        let take = |tap| rustix::io::read(tap, &mut [0; HEADER_BYTES]).is_ok();
        (0..MOST_WAITING_FRAMES).take_while(|_| self.tap.as_ref().is_some_and(take)).for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;
    use crate::devices::virtio::driver::{Driver, FIRST_BUFFER};

    fn device(bytes_per_second: Option<u64>) -> (Net, UnixDatagram) {
        let (host, tap) = UnixDatagram::pair().unwrap();
        host.set_nonblocking(true).and(tap.set_nonblocking(true)).unwrap();
        let limits = IoLimits { network_bytes_per_second: bytes_per_second, ..IoLimits::default() };
        let net = Net::new(None, Timer::new().unwrap(), limits).unwrap();
        let features = net.features() | 1 << 32;
        (net.on_socket(tap, features), host)
    }

    fn offer_room(driver: &mut Driver<Net>, buffers: usize) {
        for _ in 0..buffers {
            let room = driver.room(8192);
            driver.offer(RECEIVE, &[room]);
        }
    }

    #[test]
    fn a_frame_waits_in_the_tap_until_there_is_room_for_the_longest() {
        let (net, host) = device(None);
        let mut driver = Driver::new(net);
        host.send(&[5; 250]).unwrap();
        for (buffers, frames) in [(8, 0), (1, 1)] {
            offer_room(&mut driver, buffers);
            driver.mmio.serve();
            assert_eq!(driver.completed(RECEIVE).len(), frames);
        }
    }

    #[test]
    fn buffers_that_were_taken_ahead_survive_a_restore() {
        let mut driver = Driver::new(device(None).0);
        offer_room(&mut driver, 9);
        driver.mmio.serve();
        driver.mmio.drain();
        let (net, host) = device(None);
        driver.restore(net);
        host.send(&[5; 250]).unwrap();
        driver.mmio.serve();
        assert_eq!(driver.completed(RECEIVE).concat().len(), 250);
    }

    #[test]
    fn a_frame_takes_only_the_buffers_that_it_fills() {
        let (net, host) = device(None);
        let mut driver = Driver::new(net);
        offer_room(&mut driver, 16);
        for (len, buffers) in [(9000, 2), (20_000, 3), (100, 1), (8192, 1)] {
            let mut frame: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
            host.send(&frame).unwrap();
            driver.mmio.serve();
            frame[10..12].copy_from_slice(&[buffers, 0]);
            assert!(driver.completed(RECEIVE).concat() == frame, "{len} bytes");
        }
    }

    #[test]
    fn what_a_lost_frame_left_in_memory_goes_into_the_next_capture() {
        use vm_memory::GuestMemoryBackend;
        use vm_memory::bitmap::Bitmap;
        let (net, host) = device(None);
        let mut driver = Driver::new(net);
        offer_room(&mut driver, 9);
        host.send(&[5; HEADER_BYTES - 1]).unwrap();
        driver.mmio.serve();
        assert_eq!((driver.completed(RECEIVE).len(), driver.bytes(FIRST_BUFFER, 1)), (0, vec![5]));
        let buffer = driver.ram.guest().get_slice(vm_memory::GuestAddress(FIRST_BUFFER), 1).unwrap();
        assert!(buffer.bitmap().dirty_at(0));
    }

    #[test]
    fn frames_over_the_rate_limit_wait_in_both_directions() {
        let (net, host) = device(Some(1));
        let mut driver = Driver::new(net);
        for _ in 0..2 {
            let frame = driver.buffer(&[1; 4000]);
            driver.offer(TRANSMIT, &[frame]);
            offer_room(&mut driver, 8);
            host.send(&[2; 4000]).unwrap();
        }
        driver.mmio.serve();
        assert_eq!((driver.completed(TRANSMIT).len(), driver.completed(RECEIVE).len()), (1, 1));
        assert_eq!(host.recv(&mut [0; 5000]).unwrap(), 4000);
        assert!(host.recv(&mut [0; 5000]).is_err());
    }
}
