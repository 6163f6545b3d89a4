//! A mount namespace that holds nothing but an empty, read-only root.
//!
//! It is made once. Each jail then copies this one mount, instead of copying the host's and waiting for
//! the kernel to unmount them.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount};
use rustix::process::{chdir, pivot_root};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// The namespace, which lasts as long as the descriptor.
pub fn empty_namespace() -> io::Result<File> {
    let maker = std::thread::Builder::new().spawn(|| {
        // SAFETY: the descriptor table stays shared, and the thread ends here.
        unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
        let namespace = File::open("/proc/thread-self/ns/mnt")?;
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        // Any directory will do, and this one is known to exist.
        mount("jail", "/proc", "tmpfs", flags, c"mode=555")?;
        chdir("/proc")?;
        pivot_root(".", ".")?;
        unmount(".", UnmountFlags::DETACH)?;
        Ok(namespace)
    })?;
    maker.join().unwrap_or_else(|_| Err(io::Error::other("its thread panicked")))
}
