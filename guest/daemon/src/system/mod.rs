//! PID 1's duties to the machine: booting it, and making a restored copy its own.

mod balloon;
mod cgroup;
mod devices;
mod drives;
mod etc;
pub mod init;
mod journal;
mod modules;
mod mounts;
mod network;
pub mod outbound;
pub mod page_cache;
mod run;
pub mod socket;
mod tuning;

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use aenv_guest_protocol::boot::Mode;
use anyhow::{Context, Result};
use rustix::time::{ClockId, Timespec};
use tokio::io::unix::AsyncFd;

pub use self::balloon::{Balloon, MUCH_BYTES};
pub use self::cgroup::Cgroup;
pub use self::drives::{Drives, device_at};
pub use self::etc::HOSTNAME;
pub use self::journal::{OldContents, empty_journal, empty_root_journal};
pub use self::network::raise_loopback;
use self::run::IdFiles;

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// The booted guest.
pub struct Machine {
    /// Held open, so that nothing a sandbox does to `/dev` can keep its forks from being reseeded.
    random: File,
    pub has_network: bool,
    pub id_files: Option<IdFiles>,
    pub mode: Mode,
}

/// Takes the machine from the initramfs to a mounted root disk with its network up.
pub fn boot() -> Result<Machine> {
    let mode = Mode::of_this_boot();
    let is_build = mode == Mode::Build;
    mounts::mount_devices()?;
    modules::load_for_boot();
    mounts::enter_root_disk()?;
    // First, since the disk may have no room for what follows.
    crate::image::adapt();
    tuning::apply().context("raising the limits")?;
    if let Some(disk) = &modules::find_disk() {
        or_log("offer the kernel's modules", modules::offer(disk, !is_build));
    }
    devices::finish().context("filling /dev")?;
    let has_network = network::configure().context("configuring the network")?;
    etc::supply_resolver(has_network);
    let mut id_files = None;
    if !is_build {
        etc::supply_identity();
        or_log("mount a tmpfs on /run", run::mount());
        id_files = or_log("write /run/e2b", IdFiles::create().map_err(Into::into));
    }
    let random = File::open("/dev/urandom").context("opening /dev/urandom")?;
    Ok(Machine { random, has_network, id_files, mode })
}

/// For what a guest can boot without.
fn or_log<T>(what: &str, outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| eprintln!("aenv-guest: cannot {what}: {error:#}")).ok()
}

impl Machine {
    pub fn set_clock(&self, unix_time_ns: u64) -> io::Result<()> {
        let time = Timespec::try_from(Duration::from_nanos(unix_time_ns)).map_err(io::Error::other)?;
        Ok(rustix::time::clock_settime(ClockId::Realtime, time)?)
    }

    /// Mixes `entropy` in, and has the generator take it up now rather than within a minute.
    #[allow(unsafe_code)]
    pub fn reseed(&self, entropy: [u8; 32]) -> io::Result<()> {
        #[repr(C)]
        struct PoolInfo {
            bits: libc::c_int,
            length: libc::c_int,
            bytes: [u8; 32],
        }
        let info = PoolInfo { bits: 256, length: 32, bytes: entropy };
        for request in [RNDADDENTROPY, RNDRESEEDCRNG] {
            // SAFETY: the first request reads a `rand_pool_info` and the bytes that it counts, which
            // is `info`'s layout; the second ignores its argument.
            check(unsafe { libc::ioctl(self.random.as_raw_fd(), request, &raw const info) })?;
        }
        Ok(())
    }
}

/// Has the runtime report when a non-blocking descriptor is ready.
#[allow(unsafe_code)]
pub fn watch_readiness(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the descriptor is owned, and nothing in this program replaces the one in an `AsyncFd`.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

pub fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
