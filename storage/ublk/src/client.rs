//! Asking the storage process for devices.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use aenv_common::{create_private_dir, in_parallel, random_bytes};

use crate::process::records::Records;
use crate::protocol::{Reply, Request, Spec, Token};
use crate::supervisor::{Spawner, Supervisor};

/// How often a request is made when processes keep dying over it.
const ATTEMPTS: usize = 3;
/// How many devices to make or delete at once. The driver mostly waits for grace periods, which they can share.
pub const AT_ONCE: usize = 32;
const REPLY_DEADLINE: Duration = Duration::from_secs(120);

/// A device could not be had.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The host has no ublk, or does not let us use it.
    #[error(
        "ublk is not available (/dev/ublk-control: {0}); load it with `modprobe ublk_drv`, and run as root"
    )]
    Unavailable(io::Error),
    /// The storage process did not start.
    #[error("cannot start the storage process {0}: {1}")]
    Start(PathBuf, io::Error),
    /// The storage process did not answer.
    #[error("the storage process does not answer: {0}")]
    Silent(io::Error),
    /// The storage process could not make the device.
    #[error("cannot serve a ublk device: {0}")]
    Refused(String),
    /// The device exists, but its node cannot be opened.
    #[error("cannot open {0}: {1}")]
    Open(PathBuf, io::Error),
}

/// A running storage process. It ends when the last clone and the last [`Device`] are dropped.
#[derive(Clone)]
pub struct Storage(Arc<Inner>);

struct Inner {
    socket: Arc<Socket>,
    /// Deleting a device is slow, so a thread does it for those who drop one. `None` ends the thread.
    unused: mpsc::Sender<Option<Token>>,
    deleter: Option<JoinHandle<()>>,
    _supervisor: Supervisor,
}

impl Storage {
    /// Starts `binary` with its records in `dir`. It takes over from any process that a dead server left.
    pub fn start(binary: &Path, dir: &Path) -> Result<Self, Error> {
        crate::probe().map_err(Error::Unavailable)?;
        Self::launch(binary, dir).map_err(|error| Error::Start(binary.to_owned(), error))
    }

    fn launch(binary: &Path, dir: &Path) -> io::Result<Self> {
        create_private_dir(dir)?;
        let socket = Arc::new(Socket { dir: File::open(dir)? });
        // The new process waits until the old one has gone.
        let _ = socket.send(&Request::Yield);
        let _ = fs::remove_file(socket.path());
        let listener = UnixListener::bind(socket.path())?;
        let _supervisor =
            Supervisor::start(Spawner { binary: binary.to_owned(), dir: dir.to_owned(), listener })?;
        let (unused, tokens) = mpsc::channel();
        let shared = socket.clone();
        let deleter = thread::Builder::new().name("storage-detach".into()).spawn(move || {
            let detach = |token| {
                if let Err(error) = shared.call(&Request::Detach(token)) {
                    tracing::warn!("a ublk device stays until the node stops: {error}");
                }
                Ok::<_, Infallible>(())
            };
            while let Ok(first) = tokens.recv() {
                let waiting = Vec::from_iter(std::iter::once(first).chain(tokens.try_iter()));
                let Ok(_) = in_parallel(waiting.iter().copied().flatten(), AT_ONCE, detach);
                if waiting.contains(&None) {
                    return;
                }
            }
        })?;
        Ok(Self(Arc::new(Inner { socket, unused, deleter: Some(deleter), _supervisor })))
    }

    /// Whether an earlier process's devices are recorded in `dir`, on a host that can still have them.
    pub fn has_left_devices(dir: &Path) -> bool {
        Records::new(dir).tokens().is_ok_and(|tokens| !tokens.is_empty()) && crate::probe().is_ok()
    }

    /// The devices that were taken over. Call it once, before any [`Self::attach`].
    pub fn left_devices(&self) -> Vec<(Spec, Device)> {
        let records = Records::new(self.0.socket.path().with_file_name("").as_path());
        let claim = |token| {
            let spec = records.read(token).ok()?;
            let device = self.claim(token, spec.clone());
            Some((spec, device.inspect_err(|error| tracing::error!("{error}")).ok()?))
        };
        records.tokens().into_iter().flatten().filter_map(claim).collect()
    }

    /// Makes a new read-only block device.
    pub fn attach(&self, spec: Spec) -> Result<Device, Error> {
        self.claim(Token::from_ne_bytes(random_bytes()), spec)
    }

    fn claim(&self, token: Token, spec: Spec) -> Result<Device, Error> {
        let claim = Claim { storage: self.clone(), token };
        let id = self.0.socket.call(&Request::Attach(claim.token, spec))?;
        let id = id.ok_or_else(|| Error::Refused("the answer names no device".into()))?;
        let path = PathBuf::from(format!("/dev/ublkb{id}"));
        let file = File::open(&path).map_err(|error| Error::Open(path.clone(), error))?;
        Ok(Device { path, file, _claim: claim })
    }

    /// The room that its cache takes, in whole MiB.
    pub fn cache_bytes(&self) -> Result<u64, Error> {
        Ok(u64::from(self.0.socket.call(&Request::CachedMebibytes)?.unwrap_or(0)) << 20)
    }

    /// Has it begin to fetch these ranges of a remote layer's bare LSMT.
    pub fn prefetch(&self, layer: &Path, ranges: Vec<std::ops::Range<u64>>) -> Result<(), Error> {
        self.0.socket.call(&Request::Prefetch(layer.to_owned(), ranges)).map(drop)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let _ = self.unused.send(None);
        let _ = self.deleter.take().map(JoinHandle::join);
    }
}

/// A block device, held open so that its page cache stays. It is deleted soon after it is dropped.
pub struct Device {
    path: PathBuf,
    file: File,
    _claim: Claim,
}

impl Device {
    /// Its node in `/dev`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The device, open read-only.
    pub fn file(&self) -> &File {
        &self.file
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.fmt(f)
    }
}

struct Claim {
    storage: Storage,
    token: Token,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = self.storage.0.unused.send(Some(self.token));
    }
}

struct Socket {
    dir: File,
}

impl Socket {
    /// Through the directory's descriptor, since a socket's address holds only 107 bytes.
    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/socket", self.dir.as_raw_fd()).into()
    }

    fn call(&self, request: &Request) -> Result<Option<u32>, Error> {
        let mut attempt = 1;
        loop {
            match self.exchange(request) {
                Ok(reply) => return reply.map_err(Error::Refused),
                Err(error) if attempt == ATTEMPTS || error.kind() == io::ErrorKind::WouldBlock => {
                    return Err(Error::Silent(error));
                }
                Err(_) => attempt += 1,
            }
        }
    }

    fn send(&self, request: &Request) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect(self.path())?;
        stream.set_read_timeout(Some(REPLY_DEADLINE))?;
        stream.write_all(&serde_json::to_vec(request)?)?;
        stream.shutdown(Shutdown::Write).map(|()| stream)
    }

    fn exchange(&self, request: &Request) -> io::Result<Reply> {
        let mut reply = Vec::new();
        self.send(request)?.read_to_end(&mut reply)?;
        Ok(serde_json::from_slice(&reply)?)
    }
}
