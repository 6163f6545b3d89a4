//! A started process: its input, and the task that carries its output up to its end.
//!
//! The end is reported soon after the leader exits, even if its children keep the pipes open. Their
//! later output is read and dropped, so that they neither block nor die of SIGPIPE.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use aenv_guest_protocol::signal_status;
use futures_util::future::join_all;
use rustix::process::{Pid, Signal, WaitStatus};
use serde_json::json;
use tokio::io::Interest;
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::messages::{Config, Input, Size, Start};
use super::output::Output;
use super::spawn::{self, Channel, Child};
use crate::error::{Code, Result};
use crate::http::connect;

/// How long the leader's children have to finish writing, as in `command > >(tee log)`.
const GRACE: Duration = Duration::from_millis(250);
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// The most that a pipe can hold, so the most that the leader can have left unread.
const MAX_BYTES_AFTER_EXIT: usize = 1 << 20;

thread_local! {
    /// One for all processes, so that starting a command touches no new pages.
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; 64 << 10]);
}

#[derive(Clone, Copy)]
pub struct Exit {
    pub status: WaitStatus,
    pub was_out_of_memory: bool,
    pub at: Instant,
}

pub struct Process {
    pub pid: Pid,
    pub tag: Option<String>,
    pub config: Config,
    pub output: Rc<Output>,
    has_terminal: bool,
    input: Cell<Option<Channel>>,
    /// Keeps concurrent writes whole and in order.
    writing: Mutex<()>,
    exit: watch::Sender<Option<Exit>>,
}

impl Process {
    /// The leader is killed at `deadline`.
    pub fn run(start: Start, child: Child, deadline: Option<Instant>) -> Rc<Self> {
        let process = Rc::new(Self {
            pid: child.pid,
            tag: start.tag,
            config: start.process,
            output: Rc::default(),
            has_terminal: start.pty.is_some(),
            input: Cell::new(child.input),
            writing: Mutex::default(),
            exit: watch::Sender::new(None),
        });
        spawn_local(process.clone().attend(child.outputs, deadline));
        process
    }

    pub fn exit(&self) -> Option<Exit> {
        *self.exit.borrow()
    }

    pub fn set_exit(&self, exit: Exit) {
        self.input.take();
        self.exit.send_replace(Some(exit));
    }

    async fn exited(&self) -> Exit {
        let mut changes = self.exit.subscribe();
        loop {
            match self.exit() {
                Some(exit) => return exit,
                // The sender is ours, so this cannot fail.
                None => drop(changes.changed().await),
            }
        }
    }

    async fn attend(self: Rc<Self>, outputs: Vec<(&'static str, Channel)>, deadline: Option<Instant>) {
        let limit = async {
            tokio::select! {
                biased;
                _ = self.exited() => {}
                () = connect::until(deadline) => drop(self.signal(Signal::KILL)),
            }
        };
        tokio::join!(limit, join_all(outputs.into_iter().map(|(name, channel)| self.carry(name, channel))));
        self.output.finish(connect::frame(&end_event(self.exited().await)));
    }

    async fn carry(&self, name: &str, channel: Channel) {
        let mut bytes_after_exit = 0;
        while bytes_after_exit < MAX_BYTES_AFTER_EXIT {
            tokio::select! {
                biased;
                () = self.output.room() => {}
                _ = self.exited() => {}
            }
            let length = tokio::select! {
                biased;
                length = read(&channel, |data| self.output.push(name, data)) => length,
                () = async { tokio::time::sleep_until(self.exited().await.at + GRACE).await } => break,
            };
            match (length, self.exit()) {
                (0, _) => return,
                (_, Some(_)) => bytes_after_exit += length,
                (_, None) => {}
            }
            // Lets subscribers send it, and other connections have their turn.
            tokio::task::yield_now().await;
        }
        spawn_local(async move {
            while read(&channel, |_| {}).await > 0 {
                tokio::task::yield_now().await;
            }
        });
    }

    /// Only while the leader runs: once it is reaped, its ID may be another's.
    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(rustix::process::kill_process(self.pid, signal).map_err(io::Error::from)?)
    }

    /// A client's signal. After SIGKILL it expects its next command to find the process gone.
    pub async fn deliver(&self, signal: Signal, to_group: bool) -> Result<()> {
        if to_group {
            rustix::process::kill_process_group(self.pid, signal).map_err(io::Error::from)?;
        } else {
            self.signal(signal)?;
        }
        if signal == Signal::KILL {
            // One that is stuck in the kernel dies later.
            let _ = tokio::time::timeout(KILL_TIMEOUT, self.exited()).await;
        }
        Ok(())
    }

    fn input(&self) -> Result<Channel> {
        let input = self.input.take();
        self.input.set(input.clone());
        input.ok_or_else(|| Code::FailedPrecondition.because("stdin is not enabled or was closed"))
    }

    pub async fn write(&self, input: Input) -> Result<()> {
        match (&input, self.has_terminal) {
            (Input::Stdin(_), true) => {
                return Err(Code::FailedPrecondition.because("the process has a pty: write to that"));
            }
            (Input::Pty(_), false) => return Err(Code::FailedPrecondition.because("the process has no pty")),
            _ => {}
        }
        let bytes = input.bytes()?;
        let _turn = self.writing.lock().await;
        let channel = self.input()?;
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let written = tokio::select! {
                biased;
                _ = self.exited() => Err(io::ErrorKind::BrokenPipe.into()),
                written = write(&channel, rest) => written,
            };
            let closed = |error| {
                Code::FailedPrecondition.because(format_args!("the process takes no more input: {error}"))
            };
            rest = &rest[written.map_err(closed)?..];
        }
        Ok(())
    }

    pub async fn close_stdin(&self) -> Result<()> {
        if self.has_terminal {
            return Err(Code::FailedPrecondition.because("a pty cannot be closed: send Ctrl+D (0x04)"));
        }
        let _turn = self.writing.lock().await;
        self.input.take();
        Ok(())
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        if !self.has_terminal {
            return Err(Code::FailedPrecondition.because("the process has no pty"));
        }
        Ok(spawn::resize(self.input()?.get_ref(), size)?)
    }
}

/// Hands the next bytes to `consume`, and counts them. Zero is the end, which a terminal reports as EIO.
async fn read(channel: &Channel, consume: impl Fn(&[u8])) -> usize {
    let attempt = |descriptor: &_| {
        BUFFER.with_borrow_mut(|buffer| {
            let length = rustix::io::read(descriptor, buffer.as_mut_slice())?;
            if length > 0 {
                consume(&buffer[..length]);
            }
            Ok(length)
        })
    };
    channel.async_io(Interest::READABLE, attempt).await.unwrap_or(0)
}

async fn write(channel: &Channel, bytes: &[u8]) -> io::Result<usize> {
    loop {
        let mut guard = channel.writable().await?;
        // A terminal that hung up is always ready, and never has room.
        if guard.ready().is_write_closed() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if let Ok(written) = guard.try_io(|descriptor| Ok(rustix::io::write(descriptor, bytes)?)) {
            return written;
        }
    }
}

fn end_event(exit: Exit) -> serde_json::Value {
    let code = exit.status.exit_status();
    let status = match code {
        Some(code) => format!("exit status {code}"),
        None => signal_status::describe(exit.status.terminating_signal().unwrap_or_default()),
    };
    let mut end = json!({ "exitCode": code.unwrap_or(-1), "exited": code.is_some(), "status": status });
    if code != Some(0) {
        end["error"] =
            if exit.was_out_of_memory { format!("{status} (out of memory)") } else { status }.into();
    }
    json!({ "event": { "end": end } })
}
