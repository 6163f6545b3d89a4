//! The two packet sockets that bypass a VMM's control thread.
//!
//! On the *dial* socket the server hands the device thread a stream to join to a vsock port. On a
//! capture's *writer* channel it hands the copier of memory the userfaultfd of each child that
//! waits for pages, and hears how the copy ended. Nothing here allocates: the copier is a forked
//! child of a threaded process.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, socketpair};

use crate::frame::{receive_with, send_with};

/// The most children that one writer serves.
pub const MAX_WAITING_CHILDREN: usize = 256;

/// Makes either kind of channel. Both ends are non-blocking.
pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

/// Asks for `stream` to be joined to the guest's `port`.
pub fn dial(channel: impl AsFd, port: u32, stream: impl AsFd) -> io::Result<()> {
    offer(channel, port.into(), stream)
}

/// Asks the writer to serve the faults of a child whose RAM lies at `ram_address`.
pub fn serve_child(channel: impl AsFd, ram_address: u64, userfaultfd: impl AsFd) -> io::Result<()> {
    offer(channel, ram_address, userfaultfd)
}

fn offer(channel: impl AsFd, number: u64, fd: impl AsFd) -> io::Result<()> {
    send_with(channel.as_fd(), &number.to_le_bytes(), &[fd.as_fd()]).map(drop)
}

/// Takes what [`dial`] or [`serve_child`] sent. The descriptor is absent if this process has no
/// room for it.
pub fn accept(channel: impl AsFd) -> io::Result<(u64, Option<OwnedFd>)> {
    let mut number = [0; 8];
    let mut received = None;
    match receive_with(channel.as_fd(), &mut number, RecvFlags::DONTWAIT, |fd| received = Some(fd))? {
        8 => Ok((u64::from_le_bytes(number), received)),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// Reports how the copy ended. The writer has closed the layer by then.
pub fn report_copy(channel: impl AsFd, outcome: &io::Result<()>) -> io::Result<()> {
    let errno = match outcome {
        Ok(()) => 0,
        Err(error) => error.raw_os_error().unwrap_or(rustix::io::Errno::IO.raw_os_error()),
    };
    send_with(channel.as_fd(), &errno.to_le_bytes(), &[]).map(drop)
}

/// Hears how the copy ended; `WouldBlock` while it goes on. The inner error is the copy's own.
pub fn copy_outcome(channel: impl AsFd) -> io::Result<io::Result<()>> {
    let mut errno = [0; 4];
    let mut receive = || receive_with(channel.as_fd(), &mut errno, RecvFlags::DONTWAIT, drop);
    // A writer that ends with a child's offer unread resets the channel, and the kernel reports
    // that once, ahead of the packet that is waiting.
    let count = match receive() {
        Err(error) if error.kind() == io::ErrorKind::ConnectionReset => receive()?,
        other => other?,
    };
    Ok(match (count, i32::from_le_bytes(errno)) {
        (4, 0) => Ok(()),
        (4, errno) => Err(io::Error::from_raw_os_error(errno)),
        _ => Err(io::Error::other("the process that copies memory died")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outcome_arrives_even_if_the_writer_left_an_offer_unread() {
        let (server, writer) = pair().unwrap();
        assert_eq!(copy_outcome(&server).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        serve_child(&server, 7, std::io::stdin()).unwrap();
        report_copy(&writer, &Ok(())).unwrap();
        drop(writer);
        copy_outcome(&server).unwrap().unwrap();
    }

    #[test]
    fn a_silent_end_is_a_failure() {
        let (server, writer) = pair().unwrap();
        drop(writer);
        assert!(copy_outcome(&server).unwrap().unwrap_err().to_string().contains("died"));
    }
}
