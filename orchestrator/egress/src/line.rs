//! A socket between two processes that carries whole messages of JSON, and descriptors with them.

use std::cell::RefCell;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, RecvFlags, ReturnFlags, SendFlags, SocketFlags, SocketType};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::net::UnixStream;

/// Below the default size of a socket's buffer, which bounds a message.
const MAX_MESSAGE_BYTES: usize = 192 << 10;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(2));

thread_local! {
    /// Most lines are idle, so none has a buffer of its own.
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; MAX_MESSAGE_BYTES]);
}

/// One end of a line.
pub struct Line(UnixStream);

impl Line {
    /// This end, and the other for [`Line::new`].
    pub fn pair() -> io::Result<(Line, OwnedFd)> {
        let (near, far) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Line::new(near)?, far))
    }

    /// Needs a runtime.
    pub fn new(socket: OwnedFd) -> io::Result<Line> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        // Only its readiness is used, which is the same for every kind of socket.
        UnixStream::from_std(socket.into()).map(Line)
    }

    /// Sends up to two descriptors along. `InvalidInput` says that the message is too long, and that nothing was sent.
    pub async fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let json = serde_json::to_vec(message)?;
        if json.len() > MAX_MESSAGE_BYTES {
            return Err(io::Error::new(ErrorKind::InvalidInput, "its headers are too large"));
        }
        let send = || {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !descriptors.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(descriptors));
            }
            Ok(rustix::net::sendmsg(&self.0, &[IoSlice::new(&json)], &mut control, SendFlags::NOSIGNAL)?)
        };
        self.0.async_io(Interest::WRITABLE, send).await.map(drop)
    }

    /// The next message. `UnexpectedEof` says that the other end has closed. Safe to drop.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        self.0.async_io(Interest::READABLE, || receive_now(&self.0)).await
    }
}

/// The same, for a socket that may block.
pub(crate) fn receive_now<T: DeserializeOwned>(
    socket: impl std::os::fd::AsFd,
) -> io::Result<(T, Vec<OwnedFd>)> {
    BUFFER.with_borrow_mut(|buffer| {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let into = &mut [IoSliceMut::new(buffer)];
        let message = rustix::net::recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let mut descriptors = Vec::new();
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(more) = part {
                descriptors.extend(more);
            }
        }
        if message.bytes == 0 || message.flags.contains(ReturnFlags::TRUNC) {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        // The parser's own error may quote the message.
        let parsed = serde_json::from_slice(&buffer[..message.bytes]).map_err(|_| ErrorKind::InvalidData)?;
        Ok((parsed, descriptors))
    })
}
