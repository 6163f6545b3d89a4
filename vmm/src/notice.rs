//! News from the vCPU and device threads, which the control thread passes on to the server.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use aenv_common::lock;
use aenv_vmm_protocol::Reply;
use rustix::event::{EventfdFlags, eventfd};

use crate::error::{Context, Error};

/// A mailbox whose descriptor is readable while it holds anything.
#[derive(Clone)]
pub struct Notices(Arc<(Mutex<Vec<Reply>>, OwnedFd)>);

impl Notices {
    pub fn new() -> Result<Self, Error> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).context("make an eventfd")?;
        Ok(Self(Arc::new((Mutex::default(), bell))))
    }

    pub fn post(&self, notice: Reply) {
        lock(&self.0.0).push(notice);
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    pub fn take(&self) -> Vec<Reply> {
        let _ = rustix::io::read(self, &mut [0; 8]);
        std::mem::take(&mut lock(&self.0.0))
    }
}

impl AsFd for Notices {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }
}
