//! Brings up the loopback, and `eth0` with its fixed address where the VMM provides one.
#![allow(unsafe_code)]

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use aenv_guest_protocol::network::{GATEWAY, GUEST, PREFIX_LENGTH};
use rustix::net::{AddressFamily, SocketType};

use super::check;
use super::etc::HOSTNAME;

const UP: libc::__c_anonymous_ifr_ifru =
    libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short };

/// Returns whether there is an `eth0`.
pub fn configure() -> io::Result<bool> {
    rustix::system::sethostname(HOSTNAME.as_bytes())?;
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    raise_loopback()?;
    if !Path::new("/sys/class/net/eth0").exists() {
        return Ok(false);
    }
    // The link carries no IPv6, whose solicitations would wake an idle guest. The kernel may lack it.
    let _ = fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    let netmask = Ipv4Addr::from_bits(u32::MAX << (32 - PREFIX_LENGTH));
    for (request, address) in [(libc::SIOCSIFADDR, GUEST), (libc::SIOCSIFNETMASK, netmask)] {
        set(&socket, "eth0", request, libc::__c_anonymous_ifr_ifru { ifru_addr: socket_address(address) })?;
    }
    set(&socket, "eth0", libc::SIOCSIFFLAGS, UP)?;
    add_default_route(&socket)?;
    Ok(true)
}

/// In the network namespace of the calling thread.
pub fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    set(&socket, "lo", libc::SIOCSIFFLAGS, UP)
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(|octet| octet as libc::c_char));
    libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data }
}

fn set(
    socket: &OwnedFd,
    interface: &str,
    request: libc::Ioctl,
    value: libc::__c_anonymous_ifr_ifru,
) -> io::Result<()> {
    let mut setting = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: value };
    for (slot, byte) in setting.ifr_name.iter_mut().zip(interface.bytes()) {
        *slot = byte as libc::c_char;
    }
    // SAFETY: each request that this module makes reads one `ifreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw const setting) })
}

fn add_default_route(socket: &OwnedFd) -> io::Result<()> {
    // SAFETY: `rtentry` is integers and a pointer that may be null.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = socket_address(GATEWAY);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: the request reads one `rtentry`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &raw const route) })
}
