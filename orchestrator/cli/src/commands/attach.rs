//! Joins this process's streams, terminal and signals to a process in a sandbox.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use rustix::stdio::stdin;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::client::{Event, Events, Guest, Invocation, Process, TerminalSize};
use crate::output;

// Linux's numbers, whatever this machine is.
const SIGHUP: u8 = 1;
const SIGINT: u8 = 2;
const SIGKILL: u8 = 9;
const SIGTERM: u8 = 15;

/// The size of the terminal that is our standard input, if that is one.
pub fn terminal_size() -> Option<TerminalSize> {
    let size = termios::tcgetwinsize(stdin()).ok()?;
    let or = |length: u16, usual| if length == 0 { usual } else { length };
    Some(TerminalSize { cols: or(size.ws_col, 80), rows: or(size.ws_row, 24) })
}

pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// Passes every key on as it is pressed, Ctrl-C too, until it is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let original = termios::tcgetattr(stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(original))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It fails only if the terminal is gone.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}

/// The signals that ask us to stop. From its making on, they no longer end this process by themselves.
pub struct Interruptions([Signal; 3]);

impl Interruptions {
    pub fn catch() -> io::Result<Self> {
        Ok(Self([
            signal(SignalKind::hangup())?,
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        ]))
    }

    async fn next(&mut self) -> u8 {
        let [hangup, interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = hangup.recv() => SIGHUP,
            _ = interrupt.recv() => SIGINT,
            _ = terminate.recv() => SIGTERM,
        }
    }

    /// Gives `work` up at the next signal, with the exit code for that.
    pub async fn unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> Result<T, u8> {
        tokio::select! {
            done = work => Ok(done),
            signal = self.next() => Err(128 + signal),
        }
    }
}

/// Runs a command to its end, and returns its exit code.
pub async fn run(guest: &Guest, invocation: Invocation, interruptions: &mut Interruptions) -> Result<u8> {
    let has_terminal = invocation.terminal.is_some();
    let mut resized = signal(SignalKind::window_change())?;
    let (process, events) = match interruptions.unless_stopped(Process::start(guest, invocation)).await {
        Ok(started) => started?,
        Err(code) => return Ok(code),
    };
    let raw_mode = has_terminal.then(RawMode::enter).transpose().context("cannot set up the terminal")?;
    let resizing = async {
        while has_terminal && resized.recv().await.is_some() {
            process.resize(terminal_size().context("the terminal is gone")?).await?;
        }
        Ok(())
    };
    let sending = async { tokio::try_join!(process.feed(tokio::io::stdin()), resizing) };
    let outcome = tokio::select! {
        biased;
        ended = show(events) => ended,
        Err(error) = sending => Err(error),
        code = pass_on_signals(&process, interruptions, has_terminal) => Ok((code, None)),
    };
    drop(raw_mode);
    if outcome.is_err() {
        // Nobody is left to hear it, as after `aenv exec ID yes | head`. It may be out of reach too.
        let _ = interruptions.unless_stopped(process.signal(SIGHUP)).await;
    }
    let (code, remark) = outcome?;
    if let Some(remark) = remark {
        output::tell(format!("aenv: {remark}"));
    }
    Ok(code)
}

async fn show(mut events: Events) -> Result<(u8, Option<String>)> {
    let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
    loop {
        let (stream, bytes): (&mut (dyn AsyncWrite + Unpin), _) = match events.next().await? {
            Event::Stdout(bytes) => (&mut stdout, bytes),
            Event::Stderr(bytes) => (&mut stderr, bytes),
            Event::Exit { code, remark } => return Ok((code, remark)),
        };
        stream.write_all(&bytes).await?;
        stream.flush().await?;
    }
}

/// The first signal is passed on, the second kills, and a third gives up on a sandbox that does not answer.
async fn pass_on_signals(process: &Process, interruptions: &mut Interruptions, has_terminal: bool) -> u8 {
    let first = interruptions.next().await;
    let send_and_wait = async |signal| {
        // If it does not arrive, the next signal leads on.
        let _ = process.signal(signal).await;
        std::future::pending::<()>().await;
    };
    // An interactive shell ignores all but a hang-up.
    let _ = interruptions.unless_stopped(send_and_wait(if has_terminal { SIGHUP } else { first })).await;
    interruptions.unless_stopped(send_and_wait(SIGKILL)).await.err().unwrap_or(128 + first)
}
