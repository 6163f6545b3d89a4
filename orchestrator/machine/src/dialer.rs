//! Streams to a guest's vsock ports.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use aenv_common::lock;
use aenv_vmm_protocol::side_channel;
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::reactor::{Watched, watch};

/// Opens streams to one guest. It can never reach another: the VMM is known by descriptor, not by address, and
/// a rewind closes it.
#[derive(Clone)]
pub struct Dialer {
    channel: Arc<Watched>,
    is_open: Arc<Mutex<bool>>,
}

impl Dialer {
    pub(crate) fn new(channel: OwnedFd) -> io::Result<Self> {
        Ok(Self { channel: Arc::new(watch(channel)?), is_open: Arc::new(true.into()) })
    }

    /// Closes all its clones so far. Whatever they have dialled is in the VMM's queue by then.
    pub(crate) fn renew(&mut self) {
        *lock(&self.is_open) = false;
        self.is_open = Arc::new(true.into());
    }

    /// A stream that can be written at once. If the guest refuses it, it reads as closed or reset.
    pub async fn connect(&self, port: u32) -> io::Result<UnixStream> {
        let (near, far) = std::os::unix::net::UnixStream::pair()?;
        near.set_nonblocking(true)?;
        far.set_nonblocking(true)?;
        let dial = |channel: &_| {
            let is_open = lock(&self.is_open);
            if *is_open {
                side_channel::dial(channel, port, &far)
            } else {
                Err(io::ErrorKind::BrokenPipe.into())
            }
        };
        self.channel.async_io(Interest::WRITABLE, dial).await?;
        UnixStream::from_std(near)
    }
}
