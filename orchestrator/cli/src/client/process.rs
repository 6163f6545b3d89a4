//! A process in a sandbox, over Connect's streams.

use std::collections::BTreeMap;

use aenv_guest_protocol::connect::{self, HEADER_BYTES, Header};
use aenv_guest_protocol::signal_status;
use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use hyper::StatusCode;
use hyper::body::Incoming;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::ReaderStream;

use super::http::{Reader, reader, streamed_body, whole_body};
use super::{Guest, Refusal};

const MAX_FRAME_BYTES: usize = 32 << 20;
const INPUT_CHUNK_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Serialize)]
pub struct TerminalSize {
    pub cols: u16,
    pub rows: u16,
}

pub struct Invocation {
    pub command: Vec<String>,
    pub variables: BTreeMap<String, String>,
    pub directory: Option<String>,
    pub terminal: Option<TerminalSize>,
    /// Otherwise it reads from `/dev/null`.
    pub has_input: bool,
}

pub enum Event {
    /// Standard output, or all that a terminal shows.
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// With its code as a shell reports it, and what the daemon has to add to that.
    Exit {
        code: u8,
        remark: Option<String>,
    },
}

fn frame(message: &Value) -> Bytes {
    connect::frame(&[&message.to_string()]).into()
}

pub struct Events(Reader);

impl Events {
    fn of(body: Incoming) -> Self {
        Self(reader(body))
    }

    /// None at the stream's end.
    async fn message(&mut self) -> Result<Option<Value>> {
        const LOST: &str = "the connection to the sandbox was lost";
        let mut header = [0; HEADER_BYTES];
        self.0.read_exact(&mut header).await.context(LOST)?;
        let Header { is_end, length } = Header::parse(&header).context(LOST)?;
        ensure!(length <= MAX_FRAME_BYTES, "the sandbox sent a message of {length} bytes");
        let mut text = vec![0; length];
        self.0.read_exact(&mut text).await.context(LOST)?;
        let message: Value = serde_json::from_slice(&text).context("the sandbox sent a malformed message")?;
        if !is_end {
            return Ok(Some(message));
        }
        message.get("error").map_or(Ok(None), |error| Err(Refusal::new(StatusCode::OK, error).into()))
    }

    pub async fn next(&mut self) -> Result<Event> {
        while let Some(message) = self.message().await? {
            let event = &message["event"];
            if let Some(end) = event.get("end") {
                let status = end["status"].as_str().unwrap_or_default();
                let code = signal_status::parse(status).map(|signal| i64::from(128 + signal));
                let code = code.or(end["exitCode"].as_i64()).unwrap_or(0).try_into().unwrap_or(u8::MAX);
                let remark = end["error"].as_str().filter(|error| *error != status).map(str::to_owned);
                return Ok(Event::Exit { code, remark });
            }
            if let Some((stream, data)) = event["data"].as_object().and_then(|data| data.iter().next()) {
                let bytes = BASE64_STANDARD.decode(data.as_str().unwrap_or_default())?;
                return Ok(if stream == "stderr" { Event::Stderr(bytes) } else { Event::Stdout(bytes) });
            }
        }
        bail!("the sandbox did not say how the command ended")
    }
}

/// Each method succeeds on a process that has ended: its events say so soon enough.
#[derive(Clone)]
pub struct Process {
    guest: Guest,
    pub pid: u64,
    has_terminal: bool,
}

fn unless_ended(outcome: Result<()>) -> Result<()> {
    let has_ended = |refusal: &Refusal| matches!(refusal.code.as_str(), "not_found" | "failed_precondition");
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(has_ended) => Ok(()),
        outcome => outcome,
    }
}

impl Process {
    pub async fn start(guest: &Guest, invocation: Invocation) -> Result<(Self, Events)> {
        let Invocation { command, variables, directory, terminal, has_input } = invocation;
        let (program, arguments) = command.split_first().context("there is no command to run")?;
        let request = json!({
            "process": { "cmd": program, "args": arguments, "envs": variables, "cwd": directory },
            "pty": terminal.map(|size| json!({ "size": size })),
            "stdin": has_input,
        });
        let mut events =
            Events::of(guest.call_streaming("/process.Process/Start", whole_body(frame(&request))).await?);
        let pid = events.message().await?.and_then(|first| first["event"]["start"]["pid"].as_u64());
        let pid = pid.context("the sandbox did not start the command")?;
        Ok((Self { guest: guest.clone(), pid, has_terminal: terminal.is_some() }, events))
    }

    fn selector(&self) -> Value {
        json!({ "pid": self.pid })
    }

    /// Its events from now on, after a stream of them broke.
    pub async fn attach(&self) -> Result<Events> {
        let request = whole_body(frame(&json!({ "process": self.selector() })));
        Ok(Events::of(self.guest.call_streaming("/process.Process/Connect", request).await?))
    }

    /// Sends all of `input`, then closes the process's own.
    pub async fn feed(&self, input: impl AsyncRead + Send + 'static) -> Result<()> {
        let name = if self.has_terminal { "pty" } else { "stdin" };
        let start = frame(&json!({ "start": { "process": self.selector() } }));
        let data = ReaderStream::with_capacity(input, INPUT_CHUNK_BYTES).map_ok(move |chunk| {
            frame(&json!({ "data": { "input": { name: BASE64_STANDARD.encode(chunk) } } }))
        });
        let frames = streamed_body(stream::iter([Ok(start)]).chain(data));
        let mut answer = Events::of(self.guest.call_streaming("/process.Process/StreamInput", frames).await?);
        unless_ended(answer.message().await.map(drop))?;
        if self.has_terminal { Ok(()) } else { self.call("CloseStdin", json!({})).await }
    }

    /// Sends a signal, by Linux's number for it, to the process's group.
    pub async fn signal(&self, signal: u8) -> Result<()> {
        self.call("SendSignal", json!({ "signal": signal, "group": true })).await
    }

    /// The same to the process alone.
    pub async fn signal_leader(&self, signal: u8) -> Result<()> {
        self.call("SendSignal", json!({ "signal": signal })).await
    }

    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.call("Update", json!({ "pty": { "size": size } })).await
    }

    async fn call(&self, method: &str, mut message: Value) -> Result<()> {
        message["process"] = self.selector();
        unless_ended(
            self.guest.call::<IgnoredAny>(&format!("/process.Process/{method}"), &message).await.map(drop),
        )
    }
}
