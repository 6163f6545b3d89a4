//! The control thread: answers the server's requests, one at a time.
//!
//! The VMM ends when a server has heard that its guest stopped, or when no server will come any more.
//! It never ends before a writer that is still copying memory: as PID 1 of its namespace it would take
//! the writer with it.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};

use aenv_vmm_protocol::{Descriptors, Incoming, Outgoing, Reply, Request};
use rustix::event::{PollFd, PollFlags, poll};

use crate::capture::Capturer;
use crate::devices::{DriveFiles, LowerFiles};
use crate::error::{Context, Error};
use crate::notice::Notices;
use crate::succession::Succession;
use crate::vm::Vm;
use crate::{remap, rewind};

/// Runs a VMM for whoever is at the other end of `socket`. The calling thread stays confined, and
/// the guest's threads stay alive, so the process must end afterwards, by [`crate::exit_now`].
pub fn serve(socket: BorrowedFd) -> Result<(), Error> {
    crate::process::leave_shutdown_to_the_server();
    let mut control = Control { socket, incoming: Incoming::default() };
    let Some((request, mut descriptors)) = control.receive()? else { return Ok(()) };
    let Request::Prepare(prepare) = request else { return Err(Error::BadRequest("Prepare comes first")) };
    let (notices, is_for_pool) = (Notices::new()?, prepare.is_for_pool);
    let mut succession = Succession::new(prepare.listener, prepare.shape.drives, &mut descriptors)?;
    succession.keep(&prepare.stored_fds, &mut descriptors)?;
    let prepared = Capturer::new().and_then(|c| Ok((c, Vm::prepare(prepare, &mut descriptors, &notices)?)));
    let (mut capturer, (mut vm, userfaultfd)) = match prepared {
        Ok(prepared) => prepared,
        Err(error) => return control.send(&Reply::Failed(error.to_string()), Descriptors::default()),
    };
    let mut outgoing = Descriptors::default();
    let userfaultfd = userfaultfd.map(|fd| outgoing.add(fd));
    let (ram_address, cpu) = (vm.ram.address() as u64, vm.platform.host_cpu());
    control.send(&Reply::Prepared { ram_address, userfaultfd, cpu }, outgoing)?;
    if is_for_pool {
        crate::process::map_own_code();
    }

    let mut outcome = control.run(&mut vm, &mut capturer, &notices, &mut succession);
    while !matches!(outcome, Ok(Parting::GuestStopped))
        && vm.devices().is_ok()
        && let Ok(Some(socket)) = succession.wait()
    {
        capturer.wait_for_writer();
        let mut control = Control { socket: socket.as_fd(), incoming: Incoming::default() };
        outcome = (succession.greeting(vm.is_frozen()))
            .and_then(|(greeting, stored_fds)| control.send(&greeting, stored_fds))
            .and_then(|()| control.run(&mut vm, &mut capturer, &notices, &mut succession));
    }
    vm.freeze();
    capturer.wait_for_writer();
    // The other threads still refer to the machine.
    std::mem::forget(vm);
    outcome.map(drop)
}

/// Why a server is served no longer.
enum Parting {
    GuestStopped,
    ServerLeft,
}

struct Control<'a> {
    socket: BorrowedFd<'a>,
    incoming: Incoming,
}

impl Control<'_> {
    fn run(
        &mut self,
        vm: &mut Vm,
        capturer: &mut Capturer,
        notices: &Notices,
        succession: &mut Succession,
    ) -> Result<Parting, Error> {
        loop {
            let mut sources =
                [self.socket, notices.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            // Prefetching is done in steps, whenever nothing else asks for this thread.
            let timeout = vm.prefetch.is_pending().then(rustix::event::Timespec::default);
            rustix::io::retry_on_intr(|| poll(&mut sources, timeout.as_ref()))
                .context("wait for requests")?;
            let [has_request, has_notices] = sources.map(|source| !source.revents().is_empty());
            if has_notices {
                for notice in notices.take() {
                    let has_stopped = matches!(notice, Reply::Stopped(_));
                    if has_stopped {
                        vm.finish();
                    }
                    // What one server does not hear is for the next.
                    if self.send(&notice, Descriptors::default()).is_err() {
                        notices.post(notice);
                        return Ok(Parting::ServerLeft);
                    } else if has_stopped {
                        return Ok(Parting::GuestStopped);
                    }
                }
            } else if has_request {
                let Some((request, descriptors)) = self.receive()? else { return Ok(Parting::ServerLeft) };
                let drops_tables = matches!(request, Request::BeginRewind { has_shadow_paging: true, .. });
                let reply = answer(vm, capturer, succession, request, descriptors);
                self.send(
                    &reply.unwrap_or_else(|error| Reply::Failed(error.to_string())),
                    Descriptors::default(),
                )?;
                if drops_tables {
                    // The rewind tries again.
                    let _ = vm.drop_shadow_tables();
                }
            } else {
                vm.prefetch.step(&vm.ram, &vm.platform);
            }
        }
    }

    fn receive(&mut self) -> Result<Option<(Request, Descriptors)>, Error> {
        match self.incoming.receive(self.socket) {
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
                Ok(None)
            }
            received => received.map(Some).context("read the control socket"),
        }
    }

    fn send(&self, reply: &Reply, descriptors: Descriptors) -> Result<(), Error> {
        Outgoing::new(reply, descriptors)?.send(self.socket).context("write to the control socket")
    }
}

/// Takes the descriptors by value: any that the request did not use are closed before the reply.
fn answer(
    vm: &mut Vm,
    capturer: &mut Capturer,
    succession: &mut Succession,
    request: Request,
    mut fds: Descriptors,
) -> Result<Reply, Error> {
    let is_start = matches!(request, Request::Boot(_) | Request::MapMemory { .. } | Request::Restore { .. });
    if is_start == vm.has_started() {
        return Err(Error::BadRequest("it does not fit the guest's stage of life"));
    }
    match request {
        Request::Prepare(_) => return Err(Error::BadRequest("the VMM is already prepared")),
        Request::Boot(boot) => {
            succession.keep(&boot.backends.stored_fds, &mut fds)?;
            vm.boot(boot, &mut fds)?
        }
        Request::MapMemory { sources, mappings } => vm.map_memory(&fds.take_all(&sources)?, &mappings)?,
        Request::Restore { state, backends } => {
            succession.keep(&backends.stored_fds, &mut fds)?;
            vm.restore(&state, backends, &mut fds)?
        }
        Request::Capture(capture) => {
            let captured = capturer.capture(vm, capture, &mut fds)?;
            succession.count_seals(&captured.sealed);
            return Ok(Reply::Captured(captured));
        }
        Request::BeginRewind { previous_kept, .. } => {
            return rewind::begin(vm, capturer, previous_kept).map(Reply::Changed);
        }
        Request::Rewind(request) => rewind::finish(vm, capturer, request, &mut fds)?,
        Request::Remap { sources, mappings, previous_kept } => {
            remap::remap(vm, capturer, &fds.take_all(&sources)?, &mappings, previous_kept)?
        }
        Request::Resume => vm.thaw(),
        Request::ReplaceLowers { drive, lowers, checksums } => {
            let lowers = LowerFiles::take_all(&lowers, &checksums, &mut fds)?;
            vm.change_drive(drive, |block| block.replace_lowers(lowers))?
        }
        Request::ReplaceDrive { drive, with } => {
            let files = DriveFiles::take(&with, &mut fds)?;
            vm.change_drive(drive, |block| block.replace(files))?
        }
        Request::SetFreeBytes(bytes) => vm.devices()?.set_free_bytes(bytes),
        Request::Prefetch { read, write } => vm.prefetch.plan(read, write),
        Request::Written { most_runs } => {
            let mut runs = capturer.written_so_far(vm)?;
            let pages = runs.iter().map(|run| u64::from(run.1)).sum();
            runs.truncate(most_runs);
            return Ok(Reply::Written { pages, runs });
        }
    }
    Ok(Reply::Done)
}
