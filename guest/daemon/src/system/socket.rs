//! Listening on vsock and TCP alike.
//!
//! A connection of either family is held in tokio's `UnixStream`, which only reads, writes and shuts
//! down its descriptor as long as nobody asks it for an address.
#![allow(unsafe_code)]

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

use super::{check, watch_readiness};

const BACKLOG: i32 = 4096;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const ADDRESS_BYTES: libc::socklen_t = size_of::<libc::sockaddr_vm>() as libc::socklen_t;

pub struct Listener(AsyncFd<OwnedFd>);

impl Listener {
    pub fn vsock(port: u32) -> io::Result<Self> {
        let (socket, address) = vsock(libc::VMADDR_CID_ANY, port)?;
        // SAFETY: the pointer and the length describe `address`.
        check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), ADDRESS_BYTES) })?;
        Self::listen(socket)
    }

    pub fn tcp(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        // Connections inherit it.
        rustix::net::sockopt::set_tcp_nodelay(&listener, true)?;
        Self::listen(listener.into())
    }

    fn listen(socket: OwnedFd) -> io::Result<Self> {
        rustix::net::listen(&socket, BACKLOG)?;
        watch_readiness(socket).map(Self)
    }

    /// Outlasts a shortage of descriptors or memory.
    pub async fn accept(&self) -> UnixStream {
        loop {
            let accepted =
                self.0.async_io(Interest::READABLE, |socket| Ok(rustix::net::accept_with(socket, FLAGS)?));
            match accepted.await.and_then(|stream| UnixStream::from_std(stream.into())) {
                Ok(stream) => return stream,
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }
}

/// Dials a port of the host, which needs only to see the attempt.
pub fn knock_on_host(port: u32) -> io::Result<()> {
    let (socket, address) = vsock(libc::VMADDR_CID_HOST, port)?;
    // Closing the socket early could withdraw the attempt, so wait for the refusal.
    rustix::io::ioctl_fionbio(&socket, false)?;
    // SAFETY: the pointer and the length describe `address`.
    unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), ADDRESS_BYTES) };
    Ok(())
}

fn vsock(svm_cid: u32, svm_port: u32) -> io::Result<(OwnedFd, libc::sockaddr_vm)> {
    let socket = rustix::net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, FLAGS, None)?;
    let svm_family = libc::AF_VSOCK as libc::sa_family_t;
    Ok((socket, libc::sockaddr_vm { svm_family, svm_reserved1: 0, svm_port, svm_cid, svm_zero: [0; 4] }))
}
