//! Further commands in a running container.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::spawn_local;

use super::Engine;
use super::container::Container;
use super::spec::Config;
use super::streams::{Chunk, Framing, Writer, exit_code_of, not_started, relay_output};
use super::wire::{self, Query, Request, Response, conflict, invalid, no_such};
use crate::client::{Guest, Process, Reader, TerminalSize};

/// How long one that is not running can still be asked about, as in Docker.
const KEPT_FOR: Duration = Duration::from_secs(300);
/// Its container stopped under it.
const KILLED: u8 = 137;

#[derive(Clone)]
enum Stage {
    Created,
    Starting,
    Running(Box<Process>),
    Ended(u8),
}

pub struct Exec {
    id: String,
    container: Rc<Container>,
    config: Config,
    stage: watch::Sender<Stage>,
    /// When it was made, or ended; nothing in between.
    idle_since: Cell<Option<Instant>>,
}

impl Engine {
    pub(super) fn exec(&self, id: &str) -> Result<Rc<Exec>> {
        self.execs.borrow().get(id).cloned().ok_or_else(|| no_such("exec instance", id))
    }
}

impl Exec {
    /// Its process, once that has started.
    pub async fn process(&self) -> Option<Process> {
        let mut stages = self.stage.subscribe();
        let stage = stages.wait_for(|stage| !matches!(stage, Stage::Starting)).await.ok()?.clone();
        if let Stage::Running(process) = stage { Some(*process) } else { None }
    }

    pub fn describe(&self) -> Value {
        let (is_running, pid, code) = match &*self.stage.borrow() {
            Stage::Created => (false, 0, None),
            Stage::Starting => (true, 0, None),
            Stage::Running(process) => (true, process.pid, None),
            Stage::Ended(code) => (false, 0, Some(*code)),
        };
        json!({ "ID": self.id, "ContainerID": self.container.record.id, "Running": is_running, "Pid": pid, "ExitCode": code })
    }

    /// A client that leaves does not end it.
    async fn run(
        &self,
        guest: Guest,
        size: Value,
        framing: Framing,
        input: Option<Reader>,
        mut writer: Writer,
    ) {
        let invocation = self.config.invocation(input.is_some(), &size);
        let code = match Process::start(&guest.as_user(self.config.account()), invocation)
            .await
            .map_err(not_started)
        {
            Ok((process, events)) => {
                self.stage.send_replace(Stage::Running(process.clone().into()));
                let feed = async {
                    if let Some(input) = input {
                        drop(process.feed(input).await);
                    }
                    std::future::pending().await
                };
                let relay = relay_output(&process, events, async |chunk| {
                    drop(framing.write(&mut writer, &chunk).await)
                });
                let outcome = tokio::select! {
                    outcome = relay => outcome,
                    never = feed => never,
                };
                outcome.unwrap_or(KILLED)
            }
            Err(error) => {
                drop(framing.write(&mut writer, &Chunk::new(true, format!("{error:#}\r\n"))).await);
                exit_code_of(&error)
            }
        };
        // A client asks for the code as soon as its stream ends, which is when `writer` goes.
        self.stage.send_replace(Stage::Ended(code));
        self.idle_since.set(Some(Instant::now()));
    }
}

pub async fn create(engine: &Engine, container: &Rc<Container>, mut request: Request) -> Result<Response> {
    let asked: Config = wire::read_json(&mut request).await?;
    asked.refuse_others(&["Container", "ConsoleSize", "Detach", "DetachKeys", "Privileged"])?;
    if asked.command().is_empty() {
        return Err(invalid("No exec command specified"));
    }
    container.guest()?;
    let config = asked.over(&Config { entrypoint: None, ..container.record.config.clone() });
    let (id, stage, idle_since) =
        (wire::new_id(), watch::Sender::new(Stage::Created), Some(Instant::now()).into());
    let mut execs = engine.execs.borrow_mut();
    execs.retain(|_, exec| exec.idle_since.get().is_none_or(|then| then.elapsed() < KEPT_FOR));
    execs.insert(
        id.clone(),
        Rc::new(Exec { id: id.clone(), container: container.clone(), config, stage, idle_since }),
    );
    Ok(wire::created(&json!({ "Id": id })))
}

pub async fn start(exec: Rc<Exec>, mut request: Request) -> Result<Response> {
    let (how, guest): (Value, _) = (wire::read_json(&mut request).await?, exec.container.guest()?);
    if !matches!(*exec.stage.borrow(), Stage::Created) {
        return Err(conflict(format!("exec {} has already been started", exec.id)));
    }
    exec.stage.send_replace(Stage::Starting);
    exec.idle_since.set(None);
    let (config, size) = (&exec.config, how["ConsoleSize"].clone());
    let framing = Framing {
        stdout: config.attach_stdout == Some(true),
        stderr: config.attach_stderr == Some(true),
        is_raw: how["Tty"] == true,
    };
    if how["Detach"] == true {
        let running = exec.clone();
        spawn_local(
            async move { running.run(guest, size, framing, None, Box::new(tokio::io::sink())).await },
        );
        // What the client sends next may count on it.
        exec.process().await;
        return Ok(wire::empty(StatusCode::OK));
    }
    Ok(framing.answer(Some(request), move |reader, writer| async move {
        let input = Some(reader).filter(|_| exec.config.attach_stdin == Some(true));
        exec.run(guest, size, framing, input, writer).await;
    }))
}

pub async fn resize(process: Option<Process>, query: &Query) -> Result<Response> {
    let size = TerminalSize { cols: query.parse("w")?.unwrap_or(80), rows: query.parse("h")?.unwrap_or(24) };
    if let Some(process) = process {
        process.resize(size).await?;
    }
    Ok(wire::empty(StatusCode::OK))
}
