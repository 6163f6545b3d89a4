//! Fuzzing harnesses for what a guest's daemon answers.
//!
//! The server makes the same of an answer however it is cut up, and passes on only a bounded part of its words.
#![allow(clippy::unwrap_used)]

use std::sync::Mutex;

use aenv_common::{describe, lock};
use aenv_fuzz_kit::{Harness, allocating_at_most, texts};
use aenv_guest_protocol::{Init, Reply, Request};
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use crate::http::{self, BoxError};
use crate::{Sample, command, control};

/// The line that answers a request on the control port.
pub const CONTROL: Harness = Harness { seeds: replies, run: control_reply };
/// A command's events. Each line of the input is given its frame, unless it begins with a NUL.
pub const COMMANDS: Harness = Harness { seeds: events, run: command_events };
/// A whole HTTP response, with the guest's metrics.
pub const METRICS: Harness = Harness { seeds: responses, run: metrics };

const MOST_COMPLAINT_CHARS: usize = 2100;

/// What `ask` makes of a guest that says `answer`, in pieces of at most `piece_bytes`, and closes.
fn hear<T>(
    answer: &[u8],
    piece_bytes: usize,
    ask: impl AsyncFnOnce(DuplexStream) -> Result<T, BoxError>,
) -> Result<T, String> {
    let (near, far) = tokio::io::duplex(piece_bytes);
    let ((mut requests, mut answers), answer) = (tokio::io::split(far), answer.to_vec());
    let guest = async move {
        requests.read_u8().await?;
        tokio::spawn(async move { tokio::io::copy(&mut requests, &mut tokio::io::sink()).await });
        answers.write_all(&answer).await?;
        answers.shutdown().await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.spawn(guest);
    let outcome =
        allocating_at_most(8 << 20, || runtime.block_on(ask(near))).map_err(|error| describe(&*error));
    assert!(outcome.as_ref().err().is_none_or(|complaint| complaint.chars().count() <= MOST_COMPLAINT_CHARS));
    outcome
}

async fn get(stream: DuplexStream) -> hyper::Result<hyper::Response<Incoming>> {
    http::exchange(stream, hyper::Request::<Full<Bytes>>::default()).await
}

fn replies() -> Vec<Vec<u8>> {
    let replies = [
        Reply::Ready { version: 1 },
        Reply::Done,
        Reply::Failed { message: "there is no \"room\" left. ".repeat(50) },
    ];
    replies.iter().map(|reply| format!("{}\n", serde_json::to_string(reply).unwrap()).into()).collect()
}

fn control_reply(input: &[u8]) -> bool {
    let outcomes = [Request::Init(Init::default()), Request::Sync].map(|request| {
        let ask = async |stream| Ok(control::ask_on(stream, &request).await?);
        let outcome = hear(input, 1 << 16, ask);
        assert_eq!(hear(input, 64, ask), outcome);
        outcome
    });
    assert!(outcomes.iter().any(Result::is_err), "one answer fits two requests");
    outcomes
        .iter()
        .any(|outcome| !outcome.as_ref().is_err_and(|complaint| complaint.starts_with("its daemon")))
}

fn events() -> Vec<Vec<u8>> {
    let output = r#"{"event":{"data":{"stdout":"b25lCnR3bw==","stderr":"w6kK"}}}"#;
    let long_line = format!(r#"{{"event":{{"data":{{"stdout":"{}"}}}}}}"#, "YWFh".repeat(1400));
    texts(&[
        &format!(
            "{}\n{output}\n{}",
            r#"{"event":{"start":{"pid":7}}}"#, r#"{"event":{"end":{"exited":true}}}"#
        ),
        &format!(
            "{output}\n{}",
            r#"{"event":{"end":{"exitCode":1,"status":"exit status 1","error":"failed"}}}"#
        ),
        &format!("{output}\n{}", r#"{"error":{"code":"internal","message":"it broke"}}"#),
        &long_line,
    ])
}

fn command_events(input: &[u8]) -> bool {
    let mut response = b"HTTP/1.1 200 OK\r\n\r\n".to_vec();
    for line in input.split(|byte| *byte == b'\n') {
        if !line.starts_with(&[0]) {
            response.extend([0].into_iter().chain((line.len() as u32).to_be_bytes()));
        }
        response.extend_from_slice(line);
    }
    let [whole, cut] = [1 << 16, 61].map(|piece_bytes| {
        let lines = Mutex::new(Vec::new());
        let output = |line: &str| lock(&lines).push(line.to_owned());
        let follow = async |stream| command::follow(get(stream).await?.into_body(), &output).await;
        (hear(&response, piece_bytes, follow), lines.into_inner().unwrap())
    });
    assert_eq!(whole, cut);
    assert!(whole.1.iter().all(|line| line.chars().count() <= 4096 && !line.contains('\n')));
    whole.0.is_ok() || !whole.1.is_empty()
}

fn responses() -> Vec<Vec<u8>> {
    let sample =
        r#"{"cpu_count":2,"cpu_used_pct":1.5,"mem_total":1024,"mem_used":512,"disk_total":9,"disk_used":1}"#;
    texts(&[
        &format!("HTTP/1.1 200 OK\r\n\r\n{sample}"),
        &format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{sample}", sample.len()),
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
    ])
}

fn metrics(input: &[u8]) -> bool {
    let body = hear(input, 1 << 16, async |stream| http::read_success(get(stream).await?).await);
    let sample = body.ok().and_then(|body| serde_json::from_slice::<Sample>(&body).ok());
    // Anything else could not be passed on as JSON.
    sample.inspect(|sample| assert!(sample.cpu_used_pct.is_finite())).is_some()
}

#[test]
fn seeded_guest_replies() {
    aenv_fuzz_kit::target(&[(CONTROL, 1000), (COMMANDS, 1000), (METRICS, 1000)]);
}
