//! A guest's socket. It comes set to be reset when it is dropped, and only a shutdown changes that.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

pub struct Guest {
    socket: TcpStream,
    unread: Bytes,
}

impl Guest {
    pub fn new(socket: OwnedFd) -> io::Result<Guest> {
        let socket = TcpStream::from_std(socket.into())?;
        socket.set_nodelay(true).map(|()| Guest { socket, unread: Bytes::new() })
    }

    /// Has the next reads give these bytes.
    pub fn unread(&mut self, bytes: Vec<u8>) {
        self.unread = bytes.into();
    }
}

impl AsyncRead for Guest {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.socket).poll_read(cx, into);
        }
        let len = self.unread.len().min(into.remaining());
        into.put_slice(&self.unread.split_to(len));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Guest {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        rustix::net::sockopt::set_socket_linger(&self.socket, None)?;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
