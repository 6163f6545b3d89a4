//! PID 1's duties to the machine: booting it, and making a restored copy its own.

mod balloon;
mod cgroup;
mod drives;
mod mounts;
mod network;
pub mod outbound;
pub mod page_cache;
pub mod socket;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit};
use rustix::time::{ClockId, Timespec};
use tokio::io::unix::AsyncFd;

pub use self::balloon::{Balloon, MUCH_BYTES};
pub use self::cgroup::Cgroup;
pub use self::drives::Drives;

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// The booted guest.
pub struct Machine {
    /// Held open, so that nothing a sandbox does to `/dev` can keep its forks from being reseeded.
    random: File,
    pub has_network: bool,
}

/// Takes the machine from the initramfs to a mounted root disk with its network up.
pub fn boot() -> Result<Machine> {
    mounts::mount_devices()?;
    load_modules();
    mounts::enter_root_disk()?;
    let descriptors = Rlimit { current: Some(65_536), maximum: Some(1 << 20) };
    rustix::process::setrlimit(Resource::Nofile, descriptors).context("raising the limit on open files")?;
    // Each watcher is an instance.
    let _ = fs::write("/proc/sys/fs/inotify/max_user_instances", "1024");
    // Left to tune themselves, the CPUs' own lists keep up to an eighth of memory from the balloon.
    let _ = fs::write("/proc/sys/vm/percpu_pagelist_high_fraction", "256");
    let has_network = network::configure().context("configuring the network")?;
    Ok(Machine { random: File::open("/dev/urandom").context("opening /dev/urandom")?, has_network })
}

/// They are the default kernel's. Another refuses them, and has what it needs built in.
fn load_modules() {
    let mut modules: Vec<_> =
        fs::read_dir("/modules").into_iter().flatten().flatten().map(|e| e.path()).collect();
    modules.sort();
    for module in modules {
        match File::open(&module).and_then(|file| Ok(rustix::system::finit_module(file, c"", 0)?)) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::Unsupported => break,
            Err(error) => eprintln!("aenv-guest: skipping {}: {error}", module.display()),
        }
    }
    // This only frees their memory.
    let _ = fs::remove_dir_all("/modules");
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

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
