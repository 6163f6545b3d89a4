//! The two files by which the next server finds a VMM.
//!
//! `PID.socket` is where the VMM listens. `PID.books` is its recovery journal: lines of JSON, of which the
//! last whole one counts, so an update costs one `write`. Neither is synced: a power cut ends the VMM too.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_common::create_private_dir;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// Beyond this, and a few entries, a log is begun anew.
const LONG_LOG_BYTES: usize = 256 << 10;

/// The directory of a node's VMMs.
pub struct VmmDir {
    path: PathBuf,
    dir: File,
}

/// A VMM that an earlier server left. Dropping this leaves it be.
pub struct Found {
    pub pid: u32,
    pub pidfd: OwnedFd,
    pub socket: UnixStream,
    pub log: Vec<u8>,
}

/// Whether any guest in `dir` has been adoptable to the next server, and has not been seen to end. What cannot be
/// read counts as a guest, since a wrong no would lose it.
pub fn has_guests(dir: &Path) -> bool {
    let in_doubt = |error: io::Error| error.kind() != io::ErrorKind::NotFound;
    let is_journal = |file: fs::Metadata| !file.file_type().is_socket() && file.len() > 0;
    fs::read_dir(dir).map_or_else(in_doubt, |mut files| {
        files.any(|file| file.and_then(|file| file.metadata()).map_or_else(in_doubt, is_journal))
    })
}

impl VmmDir {
    pub fn open(path: &Path) -> io::Result<Arc<Self>> {
        create_private_dir(path)?;
        Ok(Arc::new(Self { path: path.to_owned(), dir: File::open(path)? }))
    }

    /// Through the directory's descriptor, since a socket's address holds only 107 bytes.
    fn socket(&self, pid: u32) -> String {
        format!("/proc/self/fd/{}/{pid}.socket", self.dir.as_raw_fd())
    }

    pub fn journal(&self, pid: u32) -> PathBuf {
        self.path.join(format!("{pid}.books"))
    }

    /// The VMMs that are alive. The files of the others are removed.
    pub fn search(&self) -> io::Result<Vec<Found>> {
        let pid_of = |file: &Path| file.file_stem()?.to_str()?.parse::<u32>().ok();
        let files = fs::read_dir(&self.path)?.map(|file| Ok(file?.path())).collect::<io::Result<Vec<_>>>()?;
        let mut found = Vec::new();
        for pid in files
            .iter()
            .filter(|file| file.extension() == Some("socket".as_ref()))
            .filter_map(|file| pid_of(file))
        {
            found.extend(self.knock(pid)?);
        }
        let alive: std::collections::HashSet<_> = found.iter().map(|vmm| Some(vmm.pid)).collect();
        files
            .iter()
            .filter(|file| !alive.contains(&pid_of(file)))
            .for_each(|file| drop(fs::remove_file(file)));
        Ok(found)
    }

    /// Only the VMM holds its listener. So if that answers, the pidfd from before is the VMM's, and not
    /// that of a successor to its PID.
    fn knock(&self, pid: u32) -> io::Result<Option<Found>> {
        use rustix::io::Errno;
        let connect = || {
            let pidfd = pidfd_open(Pid::from_raw(pid as i32).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            rustix::net::connect(&socket, &SocketAddrUnix::new(self.socket(pid))?).map(|()| (pidfd, socket))
        };
        match connect() {
            Ok((pidfd, socket)) => {
                let log = fs::read(self.journal(pid)).or_else(|error| match error.kind() {
                    io::ErrorKind::NotFound => Ok(Vec::new()),
                    _ => Err(error),
                })?;
                Ok(Some(Found { pid, pidfd, socket: socket.into(), log }))
            }
            // The PID is nobody's, or a thread's by now; or nobody listens.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT | Errno::CONNREFUSED) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Makes a new VMM's files, and gives the listener that it is to hold.
    pub fn make(self: &Arc<Self>, pid: u32) -> io::Result<(VmmFiles, Log, UnixListener)> {
        let vmm_files = self.take(pid);
        let listener = UnixListener::bind(self.socket(pid))?;
        Ok((vmm_files, Log::open(self.journal(pid))?, listener))
    }

    pub fn take(self: &Arc<Self>, pid: u32) -> VmmFiles {
        VmmFiles { vmm_dir: self.clone(), pid }
    }
}

/// One VMM's files, which go when this is dropped.
pub struct VmmFiles {
    vmm_dir: Arc<VmmDir>,
    pid: u32,
}

impl Drop for VmmFiles {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.vmm_dir.journal(self.pid));
        let _ = fs::remove_file(self.vmm_dir.socket(self.pid));
    }
}

/// It is opened for each entry, which saves a descriptor for each sandbox.
pub struct Log {
    path: PathBuf,
    bytes: usize,
}

impl Log {
    pub fn open(path: PathBuf) -> io::Result<Self> {
        let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
        Ok(Self { bytes: file.metadata()?.len() as usize, path })
    }

    fn write(&self, entry: &[u8]) -> io::Result<()> {
        match File::options().append(true).open(&self.path) {
            // The VMM has gone, and nobody will look for it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            file => file?.write_all(entry),
        }
    }

    /// `entry` begins with a line break, which cuts it off from whatever a failed write left.
    pub fn append(&mut self, entry: &[u8]) -> io::Result<()> {
        if self.bytes > LONG_LOG_BYTES + 4 * entry.len() && self.begin_anew(entry).is_ok() {
            return Ok(());
        }
        self.bytes += entry.len();
        self.write(entry)
    }

    fn begin_anew(&mut self, entry: &[u8]) -> io::Result<()> {
        let next = Self::open(self.path.with_extension("draft"))?;
        // Swapping fails if the VMM has gone meanwhile, and does not make ext4 flush as a rename would.
        let swap = || {
            use rustix::fs::{CWD, RenameFlags, renameat_with};
            renameat_with(CWD, &self.path, CWD, self.path.with_extension("draft"), RenameFlags::EXCHANGE)
        };
        let swapped = next.write(entry).and_then(|()| Ok(swap()?));
        let _ = fs::remove_file(&next.path);
        swapped.map(|()| self.bytes = entry.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cannot_be_read_counts_as_a_guest() {
        let scratch = tempfile::tempdir().unwrap();
        let (dir, journal) = (scratch.path(), scratch.path().join("7.books"));
        let _socket = UnixListener::bind(dir.join("7.socket")).unwrap();
        fs::write(dir.join("8.books"), "").unwrap();
        assert!(!has_guests(dir) && !has_guests(&journal));
        std::os::unix::fs::symlink(&journal, &journal).unwrap();
        assert!(has_guests(dir) && has_guests(&journal));
    }
}
