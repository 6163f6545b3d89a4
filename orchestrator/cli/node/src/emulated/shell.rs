//! One command in the emulated node, with its three streams and its exit code.
//!
//! A frame is a kind, a big-endian length and that many bytes. The client sends a [`Job`] first. If it
//! goes away, the command's process group gets SIGTERM.

use std::io;
use std::process::Stdio;

use rustix::process::Signal;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::{Child, ChildStdin};
use tokio::sync::mpsc;

use crate::DataDir;
use crate::error::{Context, Result};
use crate::job::{Job, exit_code, pid_of};

const JOB: u8 = 0;
/// An empty one closes the stream.
const STDIN: u8 = 1;
/// Asks for SIGTERM to the command alone.
const TERMINATE: u8 = 2;
const STDOUT: u8 = 3;
const STDERR: u8 = 4;
const EXIT: u8 = 5;

/// As much as a pipe holds.
const CHUNK_BYTES: usize = 64 << 10;
/// What a shell answers for a command that it cannot run.
const CANNOT_RUN: u8 = 127;

async fn write_frame(to: &mut (impl AsyncWrite + Unpin), kind: u8, payload: &[u8]) -> io::Result<()> {
    to.write_all(&[&[kind][..], &(payload.len() as u32).to_be_bytes(), payload].concat()).await
}

async fn read_frame(from: &mut (impl AsyncRead + Unpin)) -> io::Result<(u8, Vec<u8>)> {
    let kind = from.read_u8().await?;
    let mut payload = vec![0; from.read_u32().await? as usize];
    from.read_exact(&mut payload).await?;
    Ok((kind, payload))
}

/// Runs `job` in the node of `directory`, and returns its exit code.
pub(crate) async fn run(
    directory: &DataDir,
    job: &Job,
    mut stdin: impl AsyncRead + Unpin,
    mut stdout: impl AsyncWrite + Unpin,
    mut stderr: impl AsyncWrite + Unpin,
    terminate: impl Future<Output = ()>,
) -> Result<u8> {
    let (mut from_node, mut to_node) = directory
        .with_socket_path(|path| {
            let stream = std::os::unix::net::UnixStream::connect(path)?;
            stream.set_nonblocking(true)?;
            UnixStream::from_std(stream)
        })?
        .into_split();
    let sending = async {
        write_frame(&mut to_node, JOB, &serde_json::to_vec(job)?).await?;
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            let length = stdin.read(&mut chunk).await.unwrap_or(0);
            write_frame(&mut to_node, STDIN, &chunk[..length]).await?;
            if length == 0 {
                break;
            }
        }
        terminate.await;
        write_frame(&mut to_node, TERMINATE, &[]).await
    };
    let receiving = async {
        loop {
            let (kind, payload) = read_frame(&mut from_node).await?;
            let output: &mut (dyn AsyncWrite + Unpin) = match (kind, payload.as_slice()) {
                (STDOUT, _) => &mut stdout,
                (STDERR, _) => &mut stderr,
                (EXIT, &[code]) => return Ok(code),
                _ => return Err(io::Error::from(io::ErrorKind::InvalidData)),
            };
            output.write_all(&payload).await?;
            output.flush().await?;
        }
    };
    alongside(receiving, sending).await.context("run a command in the emulated node")
}

/// Drives both futures until `main` is done.
async fn alongside<T>(main: impl Future<Output = T>, side: impl Future) -> T {
    tokio::pin!(main);
    tokio::select! {
        done = &mut main => done,
        _ = side => main.await,
    }
}

/// The node's side of [`run`].
pub(super) async fn serve(client: impl AsyncRead + AsyncWrite) -> Option<()> {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let job: Job = serde_json::from_slice(&read_frame(&mut from_client).await.ok()?.1).ok()?;
    let mut command = job.to_command();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let code = match command.spawn() {
        Ok(child) => attend(child, &mut from_client, &mut to_client).await?,
        Err(error) => {
            let message = format!("cannot run {}: {error}\n", job.program().display());
            write_frame(&mut to_client, STDERR, message.as_bytes()).await.ok()?;
            CANNOT_RUN
        }
    };
    write_frame(&mut to_client, EXIT, &[code]).await.ok()?;
    // The client hangs up once it has the code; closing first could lose output that is under way.
    tokio::io::copy(&mut from_client, &mut tokio::io::sink()).await.ok().map(drop)
}

async fn attend(
    mut child: Child,
    from_client: &mut (impl AsyncRead + Unpin),
    to_client: &mut (impl AsyncWrite + Unpin),
) -> Option<u8> {
    let pid = pid_of(&child)?;
    let (frames, mut pending) = mpsc::channel(2);
    let (exited, has_exited) = tokio::sync::watch::channel(false);
    tokio::spawn(pump(child.stdout.take()?, STDOUT, frames.clone(), has_exited.clone()));
    tokio::spawn(pump(child.stderr.take()?, STDERR, frames, has_exited));
    let stdin = child.stdin.take();
    let waiting = async {
        let status = alongside(child.wait(), obey(from_client, stdin, pid)).await;
        exited.send_replace(true);
        status
    };
    let forwarding = async {
        while let Some((kind, chunk)) = pending.recv().await {
            // `obey` notices a client that has gone.
            let _ = write_frame(to_client, kind, &chunk).await;
        }
    };
    tokio::join!(waiting, forwarding).0.ok().map(exit_code)
}

/// Signals may fail only because the command has just ended, so their results are ignored.
async fn obey(
    client: &mut (impl AsyncRead + Unpin),
    mut stdin: Option<ChildStdin>,
    pid: rustix::process::Pid,
) {
    while let Ok((kind, payload)) = read_frame(client).await {
        if kind == TERMINATE {
            let _ = rustix::process::kill_process(pid, Signal::TERM);
        } else if let Some(pipe) = &mut stdin
            && (payload.is_empty() || pipe.write_all(&payload).await.is_err())
        {
            stdin = None;
        }
    }
    let _ = rustix::process::kill_process_group(pid, Signal::TERM);
}

/// Sends what the command wrote. What its background processes write after its exit is dropped.
async fn pump(
    mut pipe: impl AsyncRead + std::os::fd::AsFd + Unpin,
    kind: u8,
    frames: mpsc::Sender<(u8, Vec<u8>)>,
    mut has_exited: tokio::sync::watch::Receiver<bool>,
) -> Option<()> {
    let mut chunk = vec![0; CHUNK_BYTES];
    loop {
        let length = tokio::select! {
            biased;
            _ = has_exited.wait_for(|exited| *exited) => break,
            read = pipe.read(&mut chunk) => read.ok().filter(|length| *length > 0)?,
        };
        frames.send((kind, chunk[..length].to_vec())).await.ok()?;
    }
    let mut rest = vec![0; rustix::io::ioctl_fionread(&pipe).ok()? as usize];
    pipe.read_exact(&mut rest).await.ok()?;
    frames.send((kind, rest)).await.ok()?;
    drop(frames);
    tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await.ok().map(drop)
}
