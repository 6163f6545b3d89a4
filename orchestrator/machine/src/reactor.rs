//! Waiting on descriptors that tokio has no type for.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::io::unix::AsyncFd;

pub type Watched = AsyncFd<OwnedFd>;

/// Readable once its process has ended.
pub type WatchedProcess = AsyncFd<Arc<OwnedFd>>;

pub fn watch_process(pidfd: Arc<OwnedFd>) -> io::Result<WatchedProcess> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is shared.
    Ok(unsafe { AsyncFd::register(pidfd) }?)
}

/// `fd` must be non-blocking if it is to be read or written.
pub fn watch(fd: impl Into<OwnedFd>) -> io::Result<Watched> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
    Ok(unsafe { AsyncFd::register(fd.into()) }?)
}
