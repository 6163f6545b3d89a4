//! A process's streams as Docker's clients get them, and a container's log.
//!
//! Without a terminal, each piece of output has a header of eight bytes that names its stream. A client that is attached
//! holds its container back rather than miss anything. The log keeps only the latest [`LOG_BYTES`], in memory.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Error, Result};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use hyper::StatusCode;
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Mutex, mpsc};
use tokio::task::spawn_local;
use tokio_util::io::{ReaderStream, StreamReader};

use super::spec::Config;
use super::wire::{self, Query, Request, Response, invalid};
use crate::client::{Event, Events, Process, Reader, Refusal, streamed_body};

const LOG_BYTES: usize = 4 << 20;
const BUFFER_BYTES: usize = 64 << 10;
/// How long a node that has stopped answering is waited for, since its server may be restarting.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);
const NOT_FOUND: &str = "executable file not found";

pub type Writer = Box<dyn AsyncWrite + Unpin>;

#[derive(Clone)]
pub struct Chunk {
    is_error: bool,
    time: SystemTime,
    bytes: Bytes,
}

impl Chunk {
    pub fn new(is_error: bool, bytes: impl Into<Bytes>) -> Chunk {
        Chunk { is_error, time: SystemTime::now(), bytes: bytes.into() }
    }

    fn lines(&self) -> impl Iterator<Item = Chunk> {
        self.bytes
            .split_inclusive(|byte| *byte == b'\n')
            .map(|line| Chunk { bytes: self.bytes.slice_ref(line), ..*self })
    }
}

/// Which output a client wants, and in which form.
#[derive(Clone, Copy)]
pub struct Framing {
    pub stdout: bool,
    pub stderr: bool,
    pub is_raw: bool,
}

impl Framing {
    pub async fn write(self, writer: &mut Writer, chunk: &Chunk) -> io::Result<()> {
        if if chunk.is_error { !self.stderr } else { !self.stdout } {
            return Ok(());
        }
        let header = [[1 + u8::from(chunk.is_error), 0, 0, 0], (chunk.bytes.len() as u32).to_be_bytes()];
        writer
            .write_all(&[if self.is_raw { &[] } else { header.as_flattened() }, &chunk.bytes].concat())
            .await
    }

    fn content_type(self) -> &'static str {
        if self.is_raw {
            "application/vnd.docker.raw-stream"
        } else {
            "application/vnd.docker.multiplexed-stream"
        }
    }

    /// Gives `work` the connection itself if the client asks for that, and otherwise the answer's body.
    pub fn answer<F>(
        self,
        request: Option<Request>,
        work: impl FnOnce(Reader, Writer) -> F + 'static,
    ) -> Response
    where
        F: Future<Output = ()> + 'static,
    {
        let Some(request) = request.filter(|request| request.headers().contains_key(UPGRADE)) else {
            let (writer, body) = tokio::io::duplex(BUFFER_BYTES);
            spawn_local(work(Box::new(tokio::io::empty()), Box::new(writer)));
            return wire::typed(
                self.content_type(),
                streamed_body(ReaderStream::with_capacity(body, BUFFER_BYTES)),
            );
        };
        spawn_local(async move {
            if let Ok(connection) = hyper::upgrade::on(request).await {
                let (reader, writer) = tokio::io::split(TokioIo::new(connection));
                work(Box::new(reader), Box::new(writer)).await;
            }
        });
        let mut response = wire::typed(self.content_type(), crate::client::whole_body(""));
        response.headers_mut().extend(
            [(CONNECTION, "Upgrade"), (UPGRADE, "tcp")]
                .map(|(name, value)| (name, HeaderValue::from_static(value))),
        );
        wire::with_status(StatusCode::SWITCHING_PROTOCOLS, response)
    }
}

/// Docker's command line chooses its exit code by the words of the error.
pub fn not_started(error: Error) -> Error {
    match error
        .downcast_ref::<Refusal>()
        .map(|refusal| &refusal.message)
        .filter(|why| why.starts_with("cannot start"))
    {
        Some(why) if why.contains("os error 2)") => invalid(format!("{why}: {NOT_FOUND}")),
        Some(why) => invalid(why.replace("Permission", "permission")),
        None => error,
    }
}

pub fn exit_code_of(not_started: &Error) -> u8 {
    if not_started.to_string().ends_with(NOT_FOUND) { 127 } else { 126 }
}

/// Passes on all that a process prints, and gives its exit code.
pub async fn relay_output(
    process: &Process,
    mut events: Events,
    mut pass: impl AsyncFnMut(Chunk),
) -> Result<u8> {
    loop {
        match events.next().await {
            Ok(Event::Stdout(bytes)) => pass(Chunk::new(false, bytes)).await,
            Ok(Event::Stderr(bytes)) => pass(Chunk::new(true, bytes)).await,
            Ok(Event::Exit { code, .. }) => return Ok(code),
            Err(error) if error.is::<Refusal>() => return Err(error),
            Err(_) => events = reattach(process).await?,
        }
    }
}

async fn reattach(process: &Process) -> Result<Events> {
    let began = Instant::now();
    loop {
        tokio::time::sleep(RECONNECT_PAUSE).await;
        match process.attach().await {
            Err(error) if !error.is::<Refusal>() && began.elapsed() < RECONNECT_TIMEOUT => {}
            outcome => return outcome,
        }
    }
}

/// Those of a container's main process, over all its runs.
pub struct Streams {
    is_raw: bool,
    closes_input: bool,
    log: RefCell<VecDeque<Chunk>>,
    log_bytes: Cell<usize>,
    listeners: RefCell<Vec<mpsc::Sender<Chunk>>>,
    /// An empty piece ends the input.
    input: Option<mpsc::Sender<Bytes>>,
    unread: Arc<Mutex<mpsc::Receiver<Bytes>>>,
}

impl Streams {
    pub fn new(config: &Config) -> Rc<Streams> {
        let ((input, unread), (log, log_bytes, listeners)) = (mpsc::channel(1), Default::default());
        let (is_raw, input) =
            (config.tty == Some(true), Some(input).filter(|_| config.open_stdin == Some(true)));
        let (closes_input, unread) = (config.stdin_once == Some(true) && !is_raw, Arc::new(unread.into()));
        Rc::new(Streams { is_raw, closes_input, log, log_bytes, listeners, input, unread })
    }

    /// What attached clients send.
    pub fn input(&self) -> impl AsyncRead + Send + use<> {
        StreamReader::new(stream::unfold(self.unread.clone(), |unread| async move {
            let piece = unread.lock().await.recv().await.filter(|piece| !piece.is_empty())?;
            Some((io::Result::Ok(piece), unread))
        }))
    }

    pub async fn write(&self, chunk: Chunk) {
        let cost = |chunk: &Chunk| chunk.bytes.len() + size_of::<Chunk>();
        self.log_bytes.set(self.log_bytes.get() + cost(&chunk));
        self.log.borrow_mut().push_back(chunk.clone());
        while let Some(oldest) = self.log.borrow_mut().pop_front_if(|_| self.log_bytes.get() > LOG_BYTES) {
            self.log_bytes.set(self.log_bytes.get() - cost(&oldest));
        }
        self.listeners.borrow_mut().retain(|listener| !listener.is_closed());
        let listeners = self.listeners.borrow().clone();
        for listener in listeners {
            // Its client may have just left.
            let _ = listener.send(chunk.clone()).await;
        }
    }

    /// Lets the attached clients go.
    pub fn end(&self) {
        self.listeners.take();
    }

    /// All that is printed from now until the end of a run, if `is_wanted`.
    fn listen(&self, is_wanted: bool) -> mpsc::Receiver<Chunk> {
        let (sender, receiver) = mpsc::channel(4);
        self.listeners.borrow_mut().extend(is_wanted.then_some(sender));
        receiver
    }

    fn framing(&self, query: &Query) -> Framing {
        Framing { stdout: query.flag("stdout"), stderr: query.flag("stderr"), is_raw: self.is_raw }
    }

    async fn take_input(&self, reader: Reader) {
        let (Some(input), mut pieces) = (&self.input, ReaderStream::with_capacity(reader, BUFFER_BYTES))
        else {
            return;
        };
        // The receiver lasts as long as `self`.
        while let Some(Ok(piece)) = pieces.next().await {
            let _ = input.send(piece).await;
        }
        if self.closes_input {
            let _ = input.send(Bytes::new()).await;
        }
    }
}

async fn send(
    earlier: Vec<Chunk>,
    mut later: mpsc::Receiver<Chunk>,
    mut write: impl AsyncFnMut(Chunk) -> io::Result<()>,
) {
    let later = stream::poll_fn(|context| later.poll_recv(context));
    let mut chunks = stream::iter(earlier).chain(later);
    while let Some(chunk) = chunks.next().await
        && write(chunk).await.is_ok()
    {}
}

pub fn attach(streams: &Rc<Streams>, request: Request, query: &Query) -> Response {
    let (streams, framing, has_input) = (streams.clone(), streams.framing(query), query.flag("stdin"));
    let earlier = if query.flag("logs") { streams.log.borrow().clone().into() } else { Vec::new() };
    let later = streams.listen(query.flag("stream"));
    framing.answer(Some(request), move |reader, mut writer| async move {
        let input = async {
            if has_input {
                streams.take_input(reader).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            () = send(earlier, later, async |chunk| framing.write(&mut writer, &chunk).await) => {}
            () = input => {}
        }
    })
}

pub fn logs(streams: &Streams, is_running: bool, query: &Query) -> Result<Response> {
    let (framing, has_times) = (streams.framing(query), query.flag("timestamps"));
    let (since, until) = (
        query.parse::<f64>("since")?.unwrap_or(0.0),
        query.parse::<f64>("until")?.filter(|until| *until > 0.0),
    );
    let is_in_time = |chunk: &&Chunk| {
        let time = chunk.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        time >= since && until.is_none_or(|until| time <= until)
    };
    let mut earlier = Vec::from_iter(streams.log.borrow().iter().filter(is_in_time).flat_map(Chunk::lines));
    if let Some(count) = query.get("tail").and_then(|count| count.parse::<usize>().ok()) {
        let ends = earlier.iter().enumerate().rev().skip(1).filter(|(_, line)| line.bytes.ends_with(b"\n"));
        let start = std::iter::once(earlier.len()).chain(ends.map(|(at, _)| at + 1)).nth(count);
        earlier.drain(..start.unwrap_or(0));
    }
    let later = streams.listen(query.flag("follow") && is_running && until.is_none());
    Ok(framing.answer(None, move |_, mut writer| async move {
        let mut begins_line = true;
        let write = async |chunk: Chunk| {
            for line in Vec::from_iter(chunk.lines()) {
                let time = if has_times && begins_line {
                    format!("{} ", wire::date(Some(line.time)))
                } else {
                    String::new()
                };
                begins_line = line.bytes.ends_with(b"\n");
                framing
                    .write(&mut writer, &Chunk::new(line.is_error, [time.as_bytes(), &line.bytes].concat()))
                    .await?;
            }
            Ok(())
        };
        send(earlier, later, write).await;
    }))
}
