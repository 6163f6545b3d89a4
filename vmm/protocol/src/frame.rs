//! Messages with descriptors, on a stream socket.
//!
//! A frame is a version, a descriptor count and a length, then CBOR. Both halves keep their place
//! across `WouldBlock`, so blocking and async callers share them. A receiver never reads past its
//! frame, and bounds both bytes and descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u16 = 1;
const HEADER_BYTES: usize = 8;
const MAX_BODY_BYTES: usize = 8 << 20;
const MAX_DESCRIPTORS: usize = 4096;
/// The kernel's `SCM_MAX_FD`.
const DESCRIPTORS_PER_CALL: usize = 253;

/// A message that cannot be sent or understood.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum FrameError {
    #[error("the peer speaks version {0} of the control protocol, not {VERSION}")]
    Version(u16),
    #[error("a control message is too large")]
    TooLarge,
    #[error("a control message is malformed: {0}")]
    Malformed(String),
    #[error("a control message lacks a descriptor; the limit on open files may be too low")]
    MissingDescriptor,
}

impl From<FrameError> for io::Error {
    fn from(error: FrameError) -> Self {
        io::Error::new(io::ErrorKind::InvalidData, error)
    }
}

/// Names one of a message's [`Descriptors`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fd(usize);

/// The descriptors that travel with one message.
#[derive(Debug, Default)]
pub struct Descriptors(Vec<Option<OwnedFd>>);

impl Descriptors {
    /// Adds a descriptor, and returns the name by which the message refers to it.
    pub fn add(&mut self, fd: impl Into<OwnedFd>) -> Fd {
        self.0.push(Some(fd.into()));
        Fd(self.0.len() - 1)
    }

    /// Takes out the descriptor that `fd` names.
    pub fn take<T: From<OwnedFd>>(&mut self, fd: Fd) -> Result<T, FrameError> {
        self.0.get_mut(fd.0).and_then(Option::take).map(T::from).ok_or(FrameError::MissingDescriptor)
    }

    /// Takes out several.
    pub fn take_all<T: From<OwnedFd>>(&mut self, fds: &[Fd]) -> Result<Vec<T>, FrameError> {
        fds.iter().map(|&fd| self.take(fd)).collect()
    }
}

/// A message on its way out.
#[derive(Debug)]
pub struct Outgoing {
    bytes: Vec<u8>,
    sent: usize,
    descriptors: Vec<OwnedFd>,
}

impl Outgoing {
    /// Encodes `message`.
    pub fn new(message: &impl Serialize, descriptors: Descriptors) -> Result<Self, FrameError> {
        let descriptors: Vec<OwnedFd> = descriptors.0.into_iter().flatten().collect();
        let mut bytes = vec![0; HEADER_BYTES];
        ciborium::into_writer(message, &mut bytes).map_err(|e| FrameError::Malformed(e.to_string()))?;
        let body = bytes.len() - HEADER_BYTES;
        if body > MAX_BODY_BYTES || descriptors.len() > MAX_DESCRIPTORS {
            return Err(FrameError::TooLarge);
        }
        bytes[..2].copy_from_slice(&VERSION.to_le_bytes());
        bytes[2..4].copy_from_slice(&(descriptors.len() as u16).to_le_bytes());
        bytes[4..8].copy_from_slice(&(body as u32).to_le_bytes());
        Ok(Self { bytes, sent: 0, descriptors })
    }

    /// Sends what is left, closing each descriptor once it has gone. Call again after `WouldBlock`.
    pub fn send(&mut self, socket: impl AsFd) -> io::Result<()> {
        while self.sent < self.bytes.len() {
            let batch = self.descriptors.len().min(DESCRIPTORS_PER_CALL);
            // Each further batch of descriptors needs a byte of its own to travel with.
            let end = if batch < self.descriptors.len() { self.sent + 1 } else { self.bytes.len() };
            let fds: Vec<BorrowedFd> = self.descriptors[..batch].iter().map(AsFd::as_fd).collect();
            self.sent += send_with(socket.as_fd(), &self.bytes[self.sent..end], &fds)?;
            self.descriptors.drain(..batch);
        }
        Ok(())
    }
}

/// The receiving half of a socket: holds a message until it is whole.
#[derive(Debug, Default)]
pub struct Incoming {
    bytes: Vec<u8>,
    received: usize,
    descriptors: Descriptors,
}

impl Incoming {
    /// Receives the next message. Call again after `WouldBlock`; any other error is final, and a
    /// closed socket is `UnexpectedEof`.
    pub fn receive<T: DeserializeOwned>(&mut self, socket: impl AsFd) -> io::Result<(T, Descriptors)> {
        self.fill(socket.as_fd(), HEADER_BYTES)?;
        let header = &self.bytes;
        let version = u16::from_le_bytes([header[0], header[1]]);
        let count = usize::from(u16::from_le_bytes([header[2], header[3]]));
        let body = u32::from_le_bytes([header[4], header[5], header[6], header[7]]) as usize;
        if version != VERSION {
            return Err(FrameError::Version(version).into());
        }
        if body > MAX_BODY_BYTES {
            return Err(FrameError::TooLarge.into());
        }
        self.fill(socket.as_fd(), HEADER_BYTES + body)?;
        let Self { bytes, descriptors, .. } = std::mem::take(self);
        if descriptors.0.len() != count {
            return Err(FrameError::MissingDescriptor.into());
        }
        let message = ciborium::from_reader(&bytes[HEADER_BYTES..])
            .map_err(|e| FrameError::Malformed(e.to_string()))?;
        Ok((message, descriptors))
    }

    fn fill(&mut self, socket: BorrowedFd, len: usize) -> io::Result<()> {
        if self.bytes.len() < len {
            self.bytes.resize(len, 0);
        }
        while self.received < len {
            let descriptors = &mut self.descriptors;
            let keep = |fd| descriptors.0.push(Some(fd));
            match receive_with(socket, &mut self.bytes[self.received..len], RecvFlags::empty(), keep)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => self.received += count,
            }
            if self.descriptors.0.len() > MAX_DESCRIPTORS {
                return Err(FrameError::TooLarge.into());
            }
        }
        Ok(())
    }
}

/// One `sendmsg`. Does not allocate.
pub(crate) fn send_with(socket: BorrowedFd, bytes: &[u8], fds: &[BorrowedFd]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_PER_CALL))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    Ok(retry_on_intr(|| sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL))?)
}

/// One `recvmsg`. Does not allocate.
pub(crate) fn receive_with(
    socket: BorrowedFd,
    bytes: &mut [u8],
    flags: RecvFlags,
    mut keep: impl FnMut(OwnedFd),
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_PER_CALL))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    let received = retry_on_intr(|| recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags))?;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(fds) = message {
            fds.for_each(&mut keep);
        }
    }
    Ok(received.bytes)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_large_message_with_many_descriptors_crosses_a_non_blocking_socket() {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        far.set_nonblocking(true).unwrap();
        let mut descriptors = Descriptors::default();
        let names: Vec<Fd> = (0..300).map(|_| descriptors.add(File::open("/dev/null").unwrap())).collect();
        let text = "x".repeat(1 << 20);
        let mut outgoing = Outgoing::new(&(&names, &text), descriptors).unwrap();
        let mut incoming = Incoming::default();
        let ((names, received), mut descriptors): ((Vec<Fd>, String), _) = loop {
            if let Err(error) = outgoing.send(&near) {
                assert_eq!(error.kind(), io::ErrorKind::WouldBlock);
            }
            match incoming.receive(&far) {
                Ok(message) => break message,
                Err(error) => assert_eq!(error.kind(), io::ErrorKind::WouldBlock),
            }
        };
        assert_eq!(received, text);
        assert_eq!(descriptors.take_all::<File>(&names).unwrap().len(), 300);
        assert!(descriptors.take::<File>(names[0]).is_err());
    }

    #[test]
    fn bad_frames_are_refused_by_cause() {
        let cases: [(&[u8], &str); 5] = [
            (&[9, 0, 0, 0, 0, 0, 0, 0], "version 9"),
            (&[1, 0, 0, 0, 255, 255, 255, 255], "too large"),
            (&[1, 0, 1, 0, 1, 0, 0, 0, 0], "lacks a descriptor"),
            (&[1, 0, 0, 0, 1, 0, 0, 0, 255], "malformed"),
            (&[1, 0, 0, 0, 2, 0, 0, 0, 0], "end of file"),
        ];
        for (bytes, cause) in cases {
            let (mut near, far) = UnixStream::pair().unwrap();
            near.write_all(bytes).unwrap();
            drop(near);
            let error = Incoming::default().receive::<crate::Reply>(&far).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
