//! One tap, in a network namespace that is the benchmark's own and has no way out.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use aenv_guest_protocol::network::{GATEWAY, GUEST, PREFIX_LENGTH};
use anyhow::{Context, Result, ensure};

pub const TAP: &str = "tap0";

/// Moves this thread, and those that it starts, into the namespace.
pub fn isolate() -> Result<()> {
    // SAFETY: `unshare` takes no pointers, and a network namespace changes no descriptor.
    ensure!(unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0, std::io::Error::last_os_error());
    let mac = address(aenv_guest_protocol::network::GATEWAY_MAC);
    ip([
        "link set lo up".into(),
        format!("tuntap add {TAP} mode tap vnet_hdr"),
        // As in a sandbox's network, the host sends no IPv6 solicitations, which would wake the VMM.
        format!("link set {TAP} addrgenmode none"),
        format!("address add {GATEWAY}/{PREFIX_LENGTH} dev {TAP}"),
        format!("link set {TAP} address {mac} up"),
    ])
}

/// Lets the host queue long frames for a guest that answers no ARP.
pub fn allow_long_frames() -> Result<()> {
    ip([
        format!("link set {TAP} mtu 65000 txqueuelen 2000"),
        format!("neighbour add {GUEST} lladdr {} dev {TAP}", address(aenv_machine::GUEST_MAC)),
    ])
}

pub fn address(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// What the tap has taken in so far.
pub fn bytes_from_guests() -> Result<u64> {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev")?;
    let counters = table.split_once(&format!("{TAP}:")).and_then(|(_, row)| row.split_whitespace().next());
    Ok(counters.context("there is no tap")?.parse()?)
}

fn ip(commands: impl IntoIterator<Item = String>) -> Result<()> {
    for command in commands {
        ensure!(
            std::process::Command::new("ip").args(command.split(' ')).status()?.success(),
            "ip {command} failed"
        );
    }
    Ok(())
}

pub fn open_tap() -> Result<OwnedFd> {
    let tun = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    // An `ifreq`: a name of 16 bytes, then the flags.
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..TAP.len()].copy_from_slice(TAP.as_bytes());
    request[16..18]
        .copy_from_slice(&((libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as u16).to_ne_bytes());
    // SAFETY: the request reads and writes one `ifreq`, and the array is that large.
    let result = unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    ensure!(result == 0, "cannot open {TAP}: {}", std::io::Error::last_os_error());
    Ok(tun.into())
}
