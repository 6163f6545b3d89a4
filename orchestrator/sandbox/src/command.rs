//! Running a command of the node's own in a guest that is nobody's, and so has no token.

use aenv_guest_protocol::connect;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, BytesMut};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use serde_json::{Value, json};

use crate::guest_client::GuestClient;
use crate::http::BoxError;
use aenv_types::GuestSetup;

const MAX_FRAME_BYTES: usize = 4 << 20;
/// A longer line of output is given in parts.
const MAX_LINE_BYTES: usize = 4096;

/// Takes each line that a command prints.
pub type Output<'a> = &'a (dyn Fn(&str) + Sync);

/// Waits, without limit, for a command to succeed. If this is dropped, the command runs on.
pub(crate) async fn run(
    client: &GuestClient,
    argv: &[String],
    setup: &GuestSetup,
    output: Output<'_>,
) -> Result<(), BoxError> {
    let (program, arguments) = argv.split_first().ok_or("it is empty")?;
    let process =
        json!({ "cmd": program, "args": arguments, "envs": setup.env, "cwd": setup.default_workdir });
    let start = json!({ "process": process, "stdin": false }).to_string();
    let user = BASE64_STANDARD.encode(format!("{}:", setup.default_user.as_deref().unwrap_or_default()));
    let request = hyper::Request::post("/process.Process/Start")
        .header(HOST, "localhost")
        .header(CONTENT_TYPE, connect::STREAM_TYPE)
        .header(AUTHORIZATION, format!("Basic {user}"))
        .body(Full::from(connect::frame(&[&start])))?;
    follow(client.send(aenv_guest_protocol::ENVD_PORT as u16, request).await?.into_body(), output).await
}

/// Reads a command's events, up to its end.
pub(crate) async fn follow(mut body: Incoming, output: Output<'_>) -> Result<(), BoxError> {
    let (mut received, mut unfinished) = (BytesMut::new(), [("stdout", Vec::new()), ("stderr", Vec::new())]);
    let emit = |line: &mut Vec<u8>| output(String::from_utf8_lossy(&std::mem::take(line)).trim_end());
    loop {
        let Some((message, rest)) = connect::split(&received) else {
            let frame = body.frame().await.filter(|_| received.len() < MAX_FRAME_BYTES);
            received.extend(frame.ok_or("the guest stopped answering")??.into_data());
            continue;
        };
        let message: Value = serde_json::from_slice(message)?;
        received.advance(received.len() - rest.len());
        let (event, text) =
            (&message["event"], |value: &Value| format!("{:.1000}", value.as_str().unwrap_or_default()));
        for (stream, line) in &mut unfinished {
            for byte in BASE64_STANDARD.decode(event["data"][*stream].as_str().unwrap_or_default())? {
                line.push(byte);
                if byte == b'\n' || line.len() == MAX_LINE_BYTES {
                    emit(line);
                }
            }
            if event["end"].is_object() && !line.is_empty() {
                emit(line);
            }
        }
        if let Some(error) = message.get("error") {
            return Err(format!("{}: {}", text(&error["code"]), text(&error["message"])).into());
        }
        if let Some(end) = event.get("end") {
            let has_failed = end["exitCode"].as_i64().is_some_and(|code| code != 0);
            return if has_failed {
                Err(text(end.get("error").unwrap_or(&end["status"])).into())
            } else {
                Ok(())
            };
        }
    }
}
