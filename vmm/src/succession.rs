//! Outliving the server: waiting for the next one, and telling it where things stand.
//!
//! The guest is left as it is meanwhile. One that a capture froze stays frozen, since the dead server
//! may have recorded it as paused.

use std::os::fd::OwnedFd;

use aenv_vmm_protocol::{Descriptors, Fd, REVISION, Reply, Standing, StoredFds};
use rustix::net::{SocketFlags, accept_with};

use crate::error::{Context, Error};

pub struct Succession {
    listener: Option<OwnedFd>,
    stored_fds: Vec<(String, OwnedFd)>,
    seals: Vec<u64>,
}

impl Succession {
    pub fn new(listener: Option<Fd>, drives: u8, fds: &mut Descriptors) -> Result<Self, Error> {
        let listener = listener.map(|listener| fds.take(listener)).transpose()?;
        Ok(Self { listener, stored_fds: Vec::new(), seals: vec![0; drives.into()] })
    }

    pub fn keep(&mut self, stored_fds: &StoredFds, fds: &mut Descriptors) -> Result<(), Error> {
        for (name, fd) in stored_fds {
            self.stored_fds.push((name.clone(), fds.take(*fd)?));
        }
        Ok(())
    }

    pub fn count_seals(&mut self, sealed: &[bool]) {
        self.seals.iter_mut().zip(sealed).for_each(|(count, sealed)| *count += u64::from(*sealed));
    }

    /// The next server's control socket, unless this VMM is not meant to have one.
    pub fn wait(&self) -> Result<Option<OwnedFd>, Error> {
        let accept = |listener| rustix::io::retry_on_intr(|| accept_with(listener, SocketFlags::CLOEXEC));
        self.listener.as_ref().map(accept).transpose().context("wait for the next server")
    }

    pub fn greeting(&self, is_frozen: bool) -> Result<(Reply, Descriptors), Error> {
        let (mut stored_fds, mut fds) = (StoredFds::new(), Descriptors::default());
        for (name, fd) in &self.stored_fds {
            stored_fds
                .insert(name.clone(), fds.add(fd.try_clone().context("hand a stored descriptor back")?));
        }
        Ok((
            Reply::Adopted(Standing { is_frozen, seals: self.seals.clone(), stored_fds, revision: REVISION }),
            fds,
        ))
    }
}
