//! Proof that nobody can write a file any more.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

const F_SETSIG: libc::c_int = 10;

/// Whether any writable descriptor or shared mapping of `file` exists, in any process, ring or socket.
///
/// The kernel grants a read lease only when none does. `file` itself must be read-only.
pub fn has_writer(file: &File) -> io::Result<bool> {
    // A lease that is broken raises SIGIO, which would kill us; SIGURG is ignored by default.
    fcntl(file, F_SETSIG, libc::SIGURG)?;
    match fcntl(file, libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(()) => fcntl(file, libc::F_SETLEASE, libc::F_UNLCK).map(|()| false),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
        Err(error) => Err(error),
    }
}

fn fcntl(file: &File, command: libc::c_int, value: libc::c_int) -> io::Result<()> {
    // SAFETY: the descriptor is open, and both commands used here take an integer, not a pointer.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, value) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
