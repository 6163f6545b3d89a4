//! One VMM as the server talks to it: its process, its control socket and its side channels.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_jailer::{Jailer, Limits};
use aenv_store::{LayerId, MemoryMap};
use aenv_vmm_protocol::{
    Cpu, Descriptors, Incoming, Outgoing, PageRun, Prepare, REVISION, Reply, Request, Shape, Standing,
    StopReason, StoredFds, side_channel,
};
use rustix::pipe::{PipeFlags, pipe_with};
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::time::{Instant, timeout, timeout_at};

use crate::error::Context;
use crate::exit::printable;
use crate::process::Process;
use crate::reactor::{Watched, WatchedProcess, watch, watch_process};
use crate::repairer::Repairer;
use crate::userfaultfd::Userfaultfd;
use crate::vmm_files::{Log, VmmDir, VmmFiles};
use crate::{Console, Dialer, Error, Exit, blocking};

/// The names of what a VMM holds for the next server.
pub mod stored_fd {
    /// The server's ends of the side channels.
    pub const ENDS: [&str; 3] = ["dials", "console input", "console output"];
    pub const EARLY_LAYER: &str = "early layer";
    pub const OWNERS: &str = "owner's";
}

const ACTION: &str = "connect a VMM";
/// More than an honest greeting has.
const GREETING_DESCRIPTORS: usize = 16;

pub struct Vmm {
    pub shape: Shape,
    pub process: Process,
    pub console: Console,
    pub dialer: Dialer,
    /// Where the guest's RAM lies in the VMM, as it said before it had a guest.
    pub ram_address: u64,
    /// What the host offers, likewise.
    pub cpu: Cpu,
    /// Absent where the host has none, and once the guest has started.
    pub userfaultfd: Option<Userfaultfd>,
    /// The memory that it has mapped while it was warm.
    pub mapped: Option<Weak<MemoryMap>>,
    /// Where its journal goes, if it can outlive the server and has none yet.
    pub log: Option<Log>,
    /// That of the protocol which it speaks.
    pub revision: u32,
    /// Present once it has a guest.
    pub repairer: Option<Repairer>,
    socket: Watched,
    incoming: Incoming,
    /// Requests that have been sent and not yet answered.
    unanswered: usize,
    has_booted: bool,
    stopped: Option<StopReason>,
    /// Nothing more will be read from the socket.
    is_silent: bool,
}

/// What a wait on the control socket brought.
enum Heard {
    Answer(Reply, Descriptors),
    /// Something that needs no more attention.
    Notice,
    End,
}

/// All that it takes to talk to a VMM. Dropping it leaves the VMM be.
pub struct Channels {
    socket: Watched,
    pidfd: WatchedProcess,
    dialer: Dialer,
    input: pipe::Sender,
    output: pipe::Receiver,
}

impl Channels {
    fn new(
        pidfd: Arc<OwnedFd>,
        socket: Watched,
        [dials, input, output]: [OwnedFd; 3],
    ) -> Result<Self, Error> {
        Ok(Self {
            socket,
            pidfd: watch_process(pidfd).context(ACTION)?,
            dialer: Dialer::new(dials).context(ACTION)?,
            input: pipe::Sender::from_owned_fd_unchecked(input).context(ACTION)?,
            output: pipe::Receiver::from_owned_fd_unchecked(output).context(ACTION)?,
        })
    }

    /// Hears the greeting of a VMM that an earlier server started.
    pub async fn greet(
        pidfd: Arc<OwnedFd>,
        socket: UnixStream,
        shape: Shape,
    ) -> Result<(Self, Standing, Descriptors), Error> {
        let (socket, mut incoming) = (watch(socket).context(ACTION)?, Incoming::default());
        let greeting = socket.async_io(Interest::READABLE, |socket| incoming.receive(socket));
        let (standing, mut descriptors) = match timeout(time_limit(shape), greeting).await {
            Ok(Ok((Reply::Adopted(standing), descriptors))) => (standing, descriptors),
            Ok(Err(error))
                if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) =>
            {
                return Err(Error::Misbehaved("it ended without a greeting"));
            }
            Ok(Err(error)) if error.kind() != ErrorKind::InvalidData => return Err(error).context(ACTION),
            Ok(_) => {
                // The greeting loses its descriptors if this process has no room for them.
                let spare = (0..GREETING_DESCRIPTORS).map(|_| pidfd.try_clone());
                spare.collect::<Result<Vec<_>, _>>().context(ACTION)?;
                return Err(Error::Misbehaved("it gave the wrong greeting"));
            }
            Err(_) => return Err(Error::Misbehaved("it gave no greeting")),
        };
        let mut end = |name| {
            let end = standing.stored_fds.get(name).and_then(|fd| descriptors.take::<OwnedFd>(*fd).ok());
            let end = end.filter(|end| rustix::io::ioctl_fionbio(end, true).is_ok());
            end.ok_or(Error::Misbehaved("it lost a channel"))
        };
        let [dials, input, output] = stored_fd::ENDS.map(&mut end);
        Ok((Self::new(pidfd, socket, [dials?, input?, output?])?, standing, descriptors))
    }
}

/// How long an honest VMM may take over anything: time to copy all its memory on a very slow host.
fn time_limit(shape: Shape) -> Duration {
    Duration::from_secs(120 + shape.memory_bytes / (8 << 20))
}

impl Vmm {
    /// Spawns a VMM and has it make all that does not depend on its guest.
    pub async fn prepare(
        jailer: Arc<Jailer>,
        vmm_dir: Option<Arc<VmmDir>>,
        shape: Shape,
        is_for_pool: bool,
    ) -> Result<Self, Error> {
        shape.validate()?;
        let (mut vmm, request, descriptors) =
            blocking(move || Self::spawn(&jailer, vmm_dir, shape, is_for_pool)).await?;
        match vmm.call(&request, descriptors).await? {
            (Reply::Prepared { ram_address, userfaultfd, cpu }, mut descriptors) => {
                let fd: Option<OwnedFd> = userfaultfd.and_then(|fd| descriptors.take(fd).ok());
                (vmm.ram_address, vmm.cpu) = (ram_address, cpu);
                vmm.userfaultfd = fd.and_then(|fd| Userfaultfd::new(fd, ram_address).ok());
                Ok(vmm)
            }
            _ => Err(vmm.misbehaved("it gave the wrong answer")),
        }
    }

    fn spawn(
        jailer: &Jailer,
        vmm_dir: Option<Arc<VmmDir>>,
        shape: Shape,
        is_for_pool: bool,
    ) -> Result<(Self, Request, Descriptors), Error> {
        let device = |path: &str| File::options().read(true).write(true).open(path);
        let kvm = device("/dev/kvm").map_err(|source| Error::Open {
            what: "KVM at",
            path: "/dev/kvm".into(),
            source,
        })?;
        let (socket, far_socket) = UnixStream::pair().context(ACTION)?;
        let pipe = || pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).context(ACTION);
        let ((output, far_output), (far_input, input)) = (pipe()?, pipe()?);
        let limits = Limits::for_guest(shape.vcpus, shape.memory_bytes);
        let child = jailer.spawn([far_socket.as_fd(), far_output.as_fd(), far_output.as_fd()], &limits)?;

        let (dials, far_dials) = side_channel::pair().context(ACTION)?;
        let mut descriptors = Descriptors::default();
        let vmm_files =
            vmm_dir.map(|vmm_dir| vmm_dir.make(child.pid())).transpose().context("make a VMM's files")?;
        let (ends, mut stored_fds) = ([dials, input, output], StoredFds::new());
        for (name, end) in stored_fd::ENDS.iter().zip(&ends).filter(|_| vmm_files.is_some()) {
            stored_fds.insert(name.to_string(), descriptors.add(end.try_clone().context(ACTION)?));
        }
        socket.set_nonblocking(true).context(ACTION)?;
        let channels = Channels::new(child.pidfd(), watch(socket).context(ACTION)?, ends)?;
        let mut vmm = Self::new(shape, child, limits, channels);
        let listener = vmm_files.map(|(vmm_files, log, listener)| {
            vmm.process.hold(vmm_files);
            vmm.log = Some(log);
            descriptors.add(listener)
        });
        let request = Request::Prepare(Prepare {
            shape,
            is_for_pool,
            kvm: descriptors.add(kvm),
            userfaultfd_device: device("/dev/userfaultfd").ok().map(|device| descriptors.add(device)),
            console_input: descriptors.add(far_input),
            dials: descriptors.add(far_dials),
            listener,
            stored_fds,
        });
        Ok((vmm, request, descriptors))
    }

    /// Takes over a VMM that an earlier server started. From here on, dropping it kills it.
    pub fn adopt(child: aenv_jailer::Process, vmm_files: VmmFiles, channels: Channels, shape: Shape) -> Self {
        // It may have been allowed more, for layers that its children still map.
        let limits = Limits::for_guest(shape.vcpus, shape.memory_bytes);
        let limits = Limits { memory_bytes: child.memory_limit().unwrap_or(limits.memory_bytes), ..limits };
        let vmm = Self::new(shape, child, limits, channels);
        vmm.process.hold(vmm_files);
        vmm
    }

    fn new(shape: Shape, child: aenv_jailer::Process, limits: Limits, channels: Channels) -> Self {
        let Channels { socket, pidfd, dialer, input, output } = channels;
        let (console, collector) = Console::new(input, output);
        Self {
            shape,
            process: Process::supervise(child, pidfd, limits, collector),
            console,
            dialer,
            revision: REVISION,
            repairer: None,
            ram_address: 0,
            cpu: Cpu::default(),
            userfaultfd: None,
            mapped: None,
            log: None,
            socket,
            incoming: Incoming::default(),
            unanswered: 0,
            has_booted: false,
            stopped: None,
            is_silent: false,
        }
    }

    pub fn time_limit(&self) -> Duration {
        time_limit(self.shape)
    }

    /// Ends a VMM that has broken the protocol.
    pub fn misbehaved(&mut self, how: &'static str) -> Error {
        self.is_silent = true;
        self.process.end(how);
        Error::Misbehaved(how)
    }

    /// Sends a request without waiting for its answer.
    pub async fn send(&mut self, request: &Request, descriptors: Descriptors) -> Result<(), Error> {
        let mut outgoing = Outgoing::new(request, descriptors).context("encode a request")?;
        self.unanswered += 1;
        self.process.set_awaited(true);
        let sending = self.socket.async_io(Interest::WRITABLE, |socket| outgoing.send(socket));
        match timeout(self.time_limit(), sending).await {
            Ok(Ok(())) => Ok(()),
            // It has gone, and `answer` will say why.
            Ok(Err(error)) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
                Ok(())
            }
            Ok(Err(error)) => {
                self.process.end(format!("a request could not be sent to it: {error}"));
                Err(error).context("send a request to the VMM")
            }
            Err(_) => Err(self.misbehaved("it does not take requests")),
        }
    }

    /// The answer to the oldest request that has none yet.
    pub async fn answer(&mut self) -> Result<(Reply, Descriptors), Error> {
        let deadline = Instant::now() + self.time_limit();
        loop {
            match timeout_at(deadline, self.hear()).await {
                Ok(Heard::Answer(Reply::Failed(why), _)) => return Err(Error::Refused(printable(&why))),
                Ok(Heard::Answer(reply, descriptors)) => return Ok((reply, descriptors)),
                Ok(Heard::Notice) => {}
                Ok(Heard::End) => return Err(Error::Exited(self.exited().await)),
                Err(_) => return Err(self.misbehaved("it does not answer")),
            }
        }
    }

    /// Like [`Self::answer`], for a request whose answer says nothing.
    pub async fn done(&mut self) -> Result<(), Error> {
        match self.answer().await? {
            (Reply::Done, _) => Ok(()),
            _ => Err(self.misbehaved("it gave the wrong answer")),
        }
    }

    /// One request and its answer.
    pub async fn call(
        &mut self,
        request: &Request,
        descriptors: Descriptors,
    ) -> Result<(Reply, Descriptors), Error> {
        if self.unanswered > 0 && !self.is_silent {
            // Nobody knows what came of that request, so the machine's journal cannot be trusted.
            return Err(self.misbehaved("an earlier request to it was abandoned"));
        }
        self.send(request, descriptors).await?;
        self.answer().await
    }

    /// How many pages the guest has written since its last capture, and the first runs of them.
    pub async fn written(&mut self, most_runs: usize) -> Result<(u64, Vec<PageRun>), Error> {
        match self.call(&Request::Written { most_runs }, Descriptors::default()).await? {
            (Reply::Written { pages, runs }, _) => Ok((pages, runs)),
            _ => Err(self.misbehaved("it gave the wrong answer")),
        }
    }

    /// Cancel-safe.
    async fn hear(&mut self) -> Heard {
        if self.is_silent {
            return Heard::End;
        }
        match self.socket.async_io(Interest::READABLE, |socket| self.incoming.receive(socket)).await {
            Ok((Reply::GuestBooted, _)) if !self.has_booted => {
                self.has_booted = true;
                return Heard::Notice;
            }
            Ok((Reply::Damaged(id), _)) => {
                self.repairer.iter().for_each(|repairer| repairer.repair(LayerId::from_bytes(id)));
                return Heard::Notice;
            }
            Ok((Reply::Stopped(reason), _)) => self.stopped = Some(reason),
            Ok((reply, descriptors)) if self.unanswered > 0 => {
                self.unanswered -= 1;
                self.process.set_awaited(self.unanswered > 0);
                return Heard::Answer(reply, descriptors);
            }
            Ok(_) => self.process.end("it spoke out of turn"),
            Err(error) if error.kind() == ErrorKind::InvalidData => self.process.end(error),
            Err(_) => {}
        }
        self.is_silent = true;
        Heard::End
    }

    /// Waits for the guest's sign that it has booted.
    pub async fn booted(&mut self) -> Result<(), Error> {
        while !self.has_booted {
            if let Heard::End = self.hear().await {
                return Err(Error::Exited(self.exited().await));
            }
        }
        Ok(())
    }

    /// Waits until the VMM has gone. Cancel-safe.
    pub async fn exited(&mut self) -> Exit {
        while !matches!(self.hear().await, Heard::End) {}
        // It may still be waiting for a writer, whose copy children need.
        if timeout(self.time_limit(), self.process.gone()).await.is_err() {
            self.process.end("it lingered after its guest had stopped");
        }
        let remains = self.process.gone().await;
        Exit::new(self.stopped.clone(), remains.why_ended, remains.status, &self.console.tail())
    }
}
