//! Ending the connections that a restore has cut.
//!
//! A restored guest is on a new network, which resets an old connection when it next sends. One that only
//! waits for data would wait for ever, so the kernel is asked to abort them all (`sock_diag(7)`).

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::OwnedFd;

use aenv_guest_protocol::network::GUEST;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const LIST: u16 = 20;
const DESTROY: u16 = 21;
/// ESTABLISHED, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT. One that is still connecting will simply succeed.
const STATES: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8;
const HEADER_BYTES: usize = 16;

/// `struct inet_diag_sockid`: two ports, the local and the remote address, and the kernel's own marks.
type SocketId = [u8; 48];

/// Aborts every TCP connection that leaves through `eth0`.
pub fn abort_all() -> io::Result<()> {
    let diag = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    let mut doomed = Vec::new();
    for family in [libc::AF_INET as u8, libc::AF_INET6 as u8] {
        send(&diag, LIST, libc::NLM_F_DUMP, family, &[0; _])?;
        doomed.extend(
            receive_list(&diag)?.into_iter().filter(|id| is_outbound(family, id)).map(|id| (family, id)),
        );
    }
    doomed.iter().try_for_each(|(family, id)| send(&diag, DESTROY, 0, *family, id))
}

fn is_outbound(family: u8, id: &SocketId) -> bool {
    let address = |at: usize| match i32::from(family) {
        libc::AF_INET => IpAddr::from(std::array::from_fn::<u8, 4, _>(|i| id[at + i])),
        _ => Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|i| id[at + i])).to_canonical(),
    };
    let remote = address(20);
    address(4) == GUEST && remote != GUEST && !remote.is_loopback()
}

fn send(diag: &OwnedFd, kind: u16, flags: i32, family: u8, id: &SocketId) -> io::Result<()> {
    let request = [&[family, libc::IPPROTO_TCP as u8, 0, 0], &STATES.to_ne_bytes(), &id[..]].concat();
    let (len, flags) = ((HEADER_BYTES + request.len()) as u32, (flags | libc::NLM_F_REQUEST) as u16);
    let message =
        [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &request].concat();
    Ok(rustix::net::send(diag, &message, SendFlags::empty()).map(drop)?)
}

fn receive_list(diag: &OwnedFd) -> io::Result<Vec<SocketId>> {
    let mut ids = Vec::new();
    let mut buffer = [0; 8192];
    loop {
        let (len, _) = rustix::net::recv(diag, &mut buffer[..], RecvFlags::DONTWAIT)?;
        let mut messages = &buffer[..len];
        while let Some((header, body)) = messages.split_first_chunk::<HEADER_BYTES>() {
            if u16::from_ne_bytes([header[4], header[5]]) != LIST {
                let code = body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
                return if code < 0 { Err(io::Error::from_raw_os_error(-code)) } else { Ok(ids) };
            }
            ids.extend(body.get(4..).and_then(<[u8]>::first_chunk));
            let len = u32::from_ne_bytes([header[0], header[1], header[2], header[3]]) as usize;
            messages = messages.get(len.max(HEADER_BYTES).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
