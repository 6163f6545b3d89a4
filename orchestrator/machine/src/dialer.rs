//! Streams to a guest's vsock ports.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use aenv_vmm_protocol::side_channel;
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::reactor::{Watched, watch};

/// Opens streams to one guest. It can never reach another: the VMM is known by descriptor, not by address.
#[derive(Clone)]
pub struct Dialer(Arc<Watched>);

impl Dialer {
    pub(crate) fn new(channel: OwnedFd) -> io::Result<Self> {
        Ok(Self(Arc::new(watch(channel)?)))
    }

    /// A stream that can be written at once. If the guest refuses it, it reads as closed or reset.
    pub async fn connect(&self, port: u32) -> io::Result<UnixStream> {
        let (near, far) = std::os::unix::net::UnixStream::pair()?;
        near.set_nonblocking(true)?;
        far.set_nonblocking(true)?;
        self.0.async_io(Interest::WRITABLE, |channel| side_channel::dial(channel, port, &far)).await?;
        UnixStream::from_std(near)
    }
}
