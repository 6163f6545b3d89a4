//! Talking to a Linux guest's daemon, as the server and an SDK do.

use std::time::{SystemTime, UNIX_EPOCH};

use aenv_guest_protocol::{CONTROL_PORT, ENVD_PORT, Init, Reply, Request, connect};
use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::http::request::Builder;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::http::Client;
use crate::vmm::Guest;

/// The exchange that follows every boot and restore.
pub async fn greet(guest: &impl Guest) -> Result<()> {
    let unix_time_ns = SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos() as u64;
    let init = Request::Init(Init { unix_time_ns, default_user: Some("root".into()), ..Init::default() });
    let mut stream = guest.connect(CONTROL_PORT).await?;
    stream.write_all(format!("{}\n", json!(init)).as_bytes()).await?;
    let line = BufReader::new(stream).lines().next_line().await?.context("the daemon did not answer")?;
    ensure!(matches!(serde_json::from_str(&line)?, Reply::Ready { .. }), "the daemon answered {line}");
    Ok(())
}

/// Runs a program to its successful end, and returns its output, trimmed.
pub async fn run(guest: &impl Guest, program: &str, args: &[&str]) -> Result<String> {
    let mut client = Client::over(guest.connect(ENVD_PORT).await?).await?;
    run_through(&mut client, hyper::Request::builder().header(HOST, "localhost"), program, args).await
}

/// The same on a connection to the daemon or to a proxy, for which `request` has the headers.
pub async fn run_through(
    client: &mut Client,
    request: Builder,
    program: &str,
    args: &[&str],
) -> Result<String> {
    let start = json!({"process": {"cmd": program, "args": args}, "stdin": false}).to_string();
    let request =
        request.method("POST").uri("/process.Process/Start").header(CONTENT_TYPE, connect::STREAM_TYPE);
    let body = client.send(request.body(connect::frame(&[&start]).into())?).await?;
    let (mut rest, mut output) = (&body[..], Vec::new());
    while let Some((message, after)) = connect::split(rest) {
        rest = after;
        let event = &serde_json::from_slice::<Value>(message)?["event"];
        for text in ["stdout", "stderr"].iter().filter_map(|stream| event["data"][stream].as_str()) {
            output.extend(BASE64_STANDARD.decode(text)?);
        }
        if event["end"]["exited"] == true && event["end"]["exitCode"].as_i64().unwrap_or(0) == 0 {
            return Ok(String::from_utf8_lossy(&output).trim().to_owned());
        }
    }
    bail!(
        "{program} failed in the guest: {}",
        String::from_utf8_lossy(if output.is_empty() { &body } else { &output })
    )
}

pub async fn python(guest: &impl Guest, script: &str, args: &[&str]) -> Result<String> {
    run(guest, "/usr/bin/python3", &[&["-c", script], args].concat()).await
}
