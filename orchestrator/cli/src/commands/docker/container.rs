//! One container: its sandbox, its main process, and the changes between created, running, exited and removed.
//!
//! Changes take turns. Only the task that follows the main process ends a run, and it publishes the exit once the
//! sandbox is paused or gone. A sandbox that nobody keeps alive pauses by itself, so a server that dies loses no files.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::timeout;

use super::spec::{Config, HostConfig};
use super::streams::{Streams, exit_code_of, not_started, relay_output};
use super::wire::conflict;
use super::{Engine, ports};
use crate::client::{Events, Guest, Process, Refusal, Sandbox, when_there_is_room};
use crate::commands::{LEASE_SECONDS, keeping_alive};
use crate::output;

pub const SIGKILL: u8 = 9;
/// As Docker reports a container whose end it did not see.
const UNKNOWN_EXIT: u8 = 255;

/// What outlives the server. Fields are never removed or renamed, and a new one has a default.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub name: String,
    pub created: SystemTime,
    pub image_id: String,
    pub sandbox_id: String,
    pub config: Config,
    pub host: HostConfig,
    pub state: State,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Created,
    Running,
    Exited,
    Removed,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub status: Status,
    pub exit_code: u8,
    /// Why its last run did not end by itself.
    pub error: String,
    pub started: Option<SystemTime>,
    pub finished: Option<SystemTime>,
}

/// What a running container has.
struct Run {
    guest: Guest,
    process: Process,
    ports: Vec<(u16, SocketAddr)>,
    /// Ends the run without waiting for the rest of its output.
    killed: Rc<Notify>,
}

pub struct Container {
    /// Its state is that at the server's start.
    pub record: Record,
    pub state: watch::Sender<State>,
    pub streams: Rc<Streams>,
    run: RefCell<Option<Run>>,
    turn: Mutex<()>,
}

impl Container {
    pub fn new(record: Record) -> Rc<Container> {
        let (state, streams) = (watch::Sender::new(record.state.clone()), Streams::new(&record.config));
        Rc::new(Container { record, state, streams, run: RefCell::default(), turn: Mutex::default() })
    }

    pub fn sandbox(&self) -> Sandbox {
        Sandbox { id: self.record.sandbox_id.clone(), ..Sandbox::default() }
    }

    pub fn status(&self) -> Status {
        self.state.borrow().status
    }

    fn running<T>(&self, part: impl FnOnce(&Run) -> T) -> Result<T> {
        self.run
            .borrow()
            .as_ref()
            .map(part)
            .ok_or_else(|| conflict(format!("container {} is not running", self.record.id)))
    }

    pub fn process(&self) -> Result<Process> {
        self.running(|run| run.process.clone())
    }

    /// Its daemon, while it runs.
    pub fn guest(&self) -> Result<Guest> {
        self.running(|run| run.guest.clone())
    }

    pub fn ports(&self) -> Vec<(u16, SocketAddr)> {
        self.running(|run| run.ports.clone()).unwrap_or_default()
    }

    /// Its daemon, as root. A sandbox that was paused is booted, and pauses again when it is left alone.
    pub async fn files(&self, engine: &Engine) -> Result<Guest> {
        let _turn = self.turn.lock().await;
        self.connect(engine).await
    }

    async fn connect(&self, engine: &Engine) -> Result<Guest> {
        let sandbox =
            when_there_is_room(async || engine.api.connect(&self.sandbox(), LEASE_SECONDS).await).await?;
        Ok(engine.api.guest(&sandbox, Some("root".into())))
    }

    fn publish(&self, engine: &Engine, change: impl FnOnce(&mut State)) {
        self.state.send_modify(change);
        let (record, records) =
            (Record { state: self.state.borrow().clone(), ..self.record.clone() }, &engine.container_records);
        let saved = if record.state.status == Status::Removed {
            engine.containers.borrow_mut().remove(&record.id);
            self.streams.end();
            records.remove(&record.id)
        } else {
            records.save(&record.id, &record)
        };
        saved.unwrap_or_else(|error| output::complain(&error));
    }

    /// False if it runs already.
    pub async fn start(self: &Rc<Self>, engine: &Rc<Engine>) -> Result<bool> {
        let _turn = self.turn.lock().await;
        if self.status() == Status::Running {
            return Ok(false);
        }
        let (run, events, tasks) = match self.launch(engine).await {
            Ok(launched) => launched,
            Err(error) => {
                self.finish(engine, exit_code_of(&error), format!("{error:#}")).await;
                return Err(error);
            }
        };
        let (this, owner, process, killed) =
            (self.clone(), engine.clone(), run.process.clone(), run.killed.clone());
        self.run.replace(Some(run));
        self.publish(engine, |state| {
            *state = State {
                status: Status::Running,
                started: Some(SystemTime::now()),
                finished: state.finished,
                ..State::default()
            }
        });
        spawn_local(async move {
            let follow = async {
                tokio::select! {
                    exit = relay_output(&process, events, async |chunk| this.streams.write(chunk).await) => exit,
                    () = killed.notified() => Ok(128 + SIGKILL),
                }
            };
            let exit = keeping_alive(&owner.api, &this.sandbox(), follow).await;
            drop(tasks);
            let _turn = this.turn.lock().await;
            this.run.take();
            let (code, error) =
                exit.map_or_else(|error| (UNKNOWN_EXIT, format!("{error:#}")), |code| (code, String::new()));
            this.finish(&owner, code, error).await;
        });
        Ok(true)
    }

    /// Starts the main process, and the tasks that last as long.
    async fn launch(&self, engine: &Engine) -> Result<(Run, Events, JoinSet<()>)> {
        let (Record { config, host, .. }, mut tasks) = (&self.record, JoinSet::new());
        let listeners = ports::listen(host.ports(config)?).await?;
        let guest = self.connect(engine).await?;
        if !config.working_dir.is_empty() {
            guest.ensure_directory(&config.working_dir).await?;
        }
        let invocation = config.invocation(config.open_stdin == Some(true), &host.0["ConsoleSize"]);
        let has_input = invocation.has_input;
        let (process, events) =
            Process::start(&guest.as_user(config.account()), invocation).await.map_err(not_started)?;
        if has_input {
            let (process, input) = (process.clone(), self.streams.input());
            // The process's own events say if its sandbox has gone.
            tasks.spawn_local(async move { drop(process.feed(input).await) });
        }
        let mut ports = Vec::new();
        for (port, listener) in listeners {
            ports.push((port, listener.local_addr()?));
            tasks.spawn_local(ports::forward(listener, guest.clone(), port));
        }
        Ok((Run { guest, process, ports, killed: Rc::default() }, events, tasks))
    }

    /// Ends all that runs in its sandbox. The caller has the turn.
    async fn finish(&self, engine: &Engine, exit_code: u8, error: String) {
        let (sandbox, is_removed) = (self.sandbox(), self.record.host.is_removed_at_exit());
        if self.status() == Status::Removed {
            return;
        }
        let ended = if is_removed {
            engine.api.delete(&sandbox.path("")).await
        } else {
            engine.api.act(&sandbox.path("/pause"), &json!({ "memory": false })).await
        };
        // It may have paused by itself.
        let ended = Refusal::unless_not_found(ended).or_else(|error| {
            if Refusal::has_status(&error, hyper::StatusCode::CONFLICT) { Ok(()) } else { Err(error) }
        });
        let status = if is_removed && ended.is_ok() { Status::Removed } else { Status::Exited };
        ended.unwrap_or_else(|error| {
            output::complain(&error.context(format!("cannot stop {}", self.record.name)))
        });
        self.streams.end();
        self.publish(engine, |state| {
            *state =
                State { status, exit_code, error, started: state.started, finished: Some(SystemTime::now()) }
        });
    }

    /// For one that an earlier server left: it is stopped, as after a restart of Docker.
    pub async fn recover(&self, engine: &Engine) {
        if self.status() == Status::Running {
            self.finish(engine, UNKNOWN_EXIT, "aenv docker ended while it ran".into()).await;
        }
    }

    /// Sends a signal. After SIGKILL, or `grace`, it returns only once the container has stopped.
    pub async fn signal(&self, signal: u8, grace: Option<Duration>) -> Result<()> {
        let (process, killed) = self.running(|run| (run.process.clone(), run.killed.clone()))?;
        let (mut states, started) = (self.state.subscribe(), self.state.borrow().started);
        let has_ended = |state: &State| state.status != Status::Running || state.started != started;
        if signal != SIGKILL {
            let Some(grace) = grace else { return process.signal_leader(signal).await };
            let ask = async {
                // If it cannot be asked, it is killed.
                if process.signal_leader(signal).await.is_ok() {
                    drop(states.wait_for(has_ended).await);
                }
            };
            drop(timeout(grace, ask).await);
        }
        killed.notify_one();
        drop(states.wait_for(has_ended).await);
        Ok(())
    }

    pub async fn remove(&self, engine: &Engine, is_forced: bool) -> Result<()> {
        let _turn = self.turn.lock().await;
        if self.status() == Status::Running && !is_forced {
            return Err(conflict(format!(
                "container {} is running: stop it before removing, or force remove",
                self.record.name
            )));
        }
        Refusal::unless_not_found(engine.api.delete(&self.sandbox().path("")).await)?;
        let was_running = self.running(|run| run.killed.notify_one()).is_ok();
        self.publish(engine, |state| {
            (state.status, state.exit_code) =
                (Status::Removed, if was_running { 128 + SIGKILL } else { state.exit_code });
        });
        Ok(())
    }
}
