//! virtio-net on a tap, with checksum and segmentation offload.
//!
//! Frames cross with their virtio header, so the host's kernel does the offloaded work. Like any
//! link it may lose a frame: one that the tap refuses, or the one held here when a capture is restored.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use aenv_vmm_protocol::{GUEST_MAC, IoLimits};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use super::buffers::vectored;
use super::{Device, Fault, Queue, feature_mask};
use crate::devices::rate::{Bucket, Timer};

const HEADER_BYTES: usize = 12;
/// The header, an Ethernet header with a VLAN tag, and the largest IP packet.
const LARGEST_FRAME: usize = HEADER_BYTES + 18 + 65535;
const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;

pub struct Net {
    tap: Option<File>,
    /// The features for which the tap's offloads were last set.
    tap_features: Option<u64>,
    /// Allocated by the first receive, since many guests never get a frame.
    frame: Vec<u8>,
    /// The length of a frame that waits in `frame` for buffers.
    held: Option<usize>,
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
        Ok(Self { tap, tap_features: None, frame: Vec::new(), held: None, inbound, outbound, timer })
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
    fn receive(&mut self, queue: &mut Queue, may_merge: bool) -> Result<Duration, Fault> {
        // Frames that are dropped take no chain, so they need a bound of their own.
        for _ in 0..queue.size() {
            let debt = self.inbound.debt(Instant::now);
            if !debt.is_zero() {
                return Ok(debt);
            }
            let Some(len) = self.held.take().or_else(|| self.read_frame()) else { return Ok(Duration::ZERO) };
            if !deliver(&mut self.frame[..len], queue, may_merge)? {
                self.held = Some(len);
                return Ok(Duration::ZERO);
            }
            self.inbound.spend(len as u64, Instant::now);
        }
        queue.request_turn();
        Ok(Duration::ZERO)
    }

    fn read_frame(&mut self) -> Option<usize> {
        let tap = self.tap.as_mut()?;
        if self.frame.is_empty() {
            self.frame = vec![0; LARGEST_FRAME];
        }
        // The tap reports a frame's whole length even if it had to cut it.
        tap.read(&mut self.frame).ok().map(|len| len.clamp(HEADER_BYTES, LARGEST_FRAME))
    }
}

/// Copies a frame into the guest, or drops it if it can never fit. False if it must wait for buffers.
fn deliver(frame: &mut [u8], queue: &mut Queue, may_merge: bool) -> Result<bool, Fault> {
    let most_chains = if may_merge { queue.size().into() } else { 1 };
    let (mut chains, mut room) = (Vec::new(), 0);
    while room < frame.len() {
        let is_hopeless = chains.len() == most_chains;
        let Some(chain) = (if is_hopeless { None } else { queue.pop()? }) else {
            queue.put_back(chains.len());
            return Ok(is_hopeless);
        };
        room += chain.writable.len();
        chains.push(chain);
    }
    frame[10..HEADER_BYTES].copy_from_slice(&(chains.len() as u16).to_le_bytes());
    let mut rest = &*frame;
    for mut chain in chains {
        let (part, later) = rest.split_at(chain.writable.len().min(rest.len()));
        chain.writable.write(queue.memory(), part)?;
        queue.complete(chain.head, part.len())?;
        rest = later;
    }
    Ok(true)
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
        let may_merge = features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0;
        let delays = [self.transmit(&mut queues[TRANSMIT])?, self.receive(&mut queues[RECEIVE], may_merge)?];
        let soonest = delays.into_iter().filter(|delay| !delay.is_zero()).min();
        Ok(self.timer.wake_after(soonest.unwrap_or_default())?)
    }

    fn drain(&mut self, _: &mut [Queue]) -> Result<(), Fault> {
        Ok(())
    }

    fn reset(&mut self) {
        self.held = None;
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixDatagram;

    use super::*;
    use crate::devices::virtio::driver::{Driver, survives_noise};

    /// A datagram socket stands in for the tap.
    fn device(bytes_per_second: Option<u64>) -> (Net, UnixDatagram) {
        let (host, tap) = UnixDatagram::pair().unwrap();
        host.set_nonblocking(true).and(tap.set_nonblocking(true)).unwrap();
        let limits = IoLimits { network_bytes_per_second: bytes_per_second, ..IoLimits::default() };
        let net = Net::new(None, Timer::new().unwrap(), limits).unwrap();
        let tap_features = Some(net.features() | 1 << 32);
        (Net { tap: Some(OwnedFd::from(tap).into()), tap_features, ..net }, host)
    }

    #[test]
    fn a_frame_waits_for_enough_buffers_and_then_spans_them() {
        let (net, host) = device(None);
        let mut driver = Driver::new(net);
        host.send(&[5; 250]).unwrap();
        for _ in 0..3 {
            assert!(driver.completed(RECEIVE).is_empty());
            let room = driver.room(100);
            driver.offer(RECEIVE, &[room]);
            driver.mmio.serve();
        }
        let mut expected = [5; 250];
        expected[10..12].copy_from_slice(&[3, 0]);
        assert_eq!(driver.completed(RECEIVE).concat(), expected);
    }

    #[test]
    fn frames_over_the_rate_limit_wait_in_both_directions() {
        let (net, host) = device(Some(1));
        let mut driver = Driver::new(net);
        for _ in 0..2 {
            let (frame, room) = (driver.buffer(&[1; 4000]), driver.room(4000));
            driver.offer(TRANSMIT, &[frame]);
            driver.offer(RECEIVE, &[room]);
            host.send(&[2; 4000]).unwrap();
        }
        driver.mmio.serve();
        assert_eq!((driver.completed(TRANSMIT).len(), driver.completed(RECEIVE).len()), (1, 1));
        assert_eq!(host.recv(&mut [0; 5000]).unwrap(), 4000);
        assert!(host.recv(&mut [0; 5000]).is_err());
    }

    #[test]
    fn noise() {
        survives_noise(|| {
            let (net, host) = device(None);
            host.send(&[1; 100]).unwrap();
            net
        });
    }
}
