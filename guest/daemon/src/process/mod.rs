//! envd's Process service.
//!
//! A process does not belong to the call that started it: it runs on when its client goes, and any
//! number of clients may attach. Signals and timeouts reach the leader alone, so its children survive.

mod messages;
mod output;
mod run;
mod spawn;
mod table;

use std::rc::Rc;

use serde_json::json;

use self::messages::{InputMessage, Selected, SendInput, SendSignal, Start, Update};
use self::run::Process;
pub use self::table::Table;
use crate::Daemon;
use crate::error::{Code, Result};
use crate::http::connect::{self, Messages, Timing, message};
use crate::http::{Request, Response};
use crate::identity::Caller;

pub async fn call(
    daemon: &Rc<Daemon>,
    method: &str,
    request: &mut Request,
    caller: impl FnOnce() -> Result<Caller>,
) -> Result<Response> {
    let table = &daemon.processes;
    match method {
        "Start" => {
            let start: Start = message(request).await?;
            let timing = Timing::of(request)?;
            return Ok(events(table.start(start, &caller()?, timing.deadline)?, timing));
        }
        "Connect" => {
            let Selected { process } = message(request).await?;
            return Ok(events(table.running_or_recent(&process)?, Timing::of(request)?));
        }
        "List" => return Ok(connect::reply(&json!({ "processes": table.list() }))),
        "StreamInput" => return stream_input(table, Messages::of(request)?).await,
        "SendInput" => {
            let SendInput { process, input } = message(request).await?;
            table.running(&process)?.write(input).await?;
        }
        "CloseStdin" => {
            let Selected { process } = message(request).await?;
            table.running(&process)?.close_stdin().await?;
        }
        "SendSignal" => {
            let SendSignal { process, signal, group } = message(request).await?;
            table.running(&process)?.deliver(signal.try_into()?, group).await?;
        }
        "Update" => {
            let Update { process, pty } = message(request).await?;
            let process = table.running(&process)?;
            pty.map_or(Ok(()), |pty| process.resize(pty.size))?;
        }
        _ => return Err(Code::Unimplemented.because(format_args!("Process has no method {method}"))),
    }
    Ok(connect::reply(&json!({})))
}

fn events(process: Rc<Process>, timing: Timing) -> Response {
    let start = connect::frame(&json!({ "event": { "start": { "pid": process.pid.as_raw_pid() } } }));
    connect::stream(start, process.output.subscribe(), timing)
}

async fn stream_input(table: &Table, mut messages: Messages<'_>) -> Result<Response> {
    let mut process = None;
    while let Some(InputMessage { start, data }) = messages.next().await? {
        if let Some(start) = start {
            process = Some(table.running(&start.process)?);
        }
        if let Some(data) = data {
            let process =
                process.as_ref().ok_or_else(|| Code::InvalidArgument.because("input came before start"))?;
            process.write(data.input).await?;
        }
    }
    Ok(connect::empty_streamed_reply())
}
