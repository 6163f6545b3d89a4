//! The calls that create, list, describe, stop and wait for containers.

use std::cmp::Reverse;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures_util::future::join_all;
use hyper::StatusCode;
use serde_json::{Map, Value, json};

use super::Engine;
use super::container::{Container, Record, SIGKILL, State, Status};
use super::images::{has_label, template_of};
use super::spec::{self, Config, HostConfig};
use super::wire::{self, Query, Request, Response, by_prefix, conflict, date, invalid, no_such, unsupported};
use crate::client::{Sandbox, when_there_is_room};
use crate::commands::LEASE_SECONDS;

const STOP_SECONDS: i64 = 10;

impl Engine {
    fn named(&self, name: &str) -> Option<Rc<Container>> {
        self.containers.borrow().values().find(|container| container.record.name == name).cloned()
    }

    /// By its name, or by the start of its ID.
    pub(super) fn container(&self, reference: &str) -> Result<Rc<Container>> {
        let found = match self.named(reference.trim_start_matches('/')) {
            None => by_prefix(&self.containers.borrow(), reference)?.cloned(),
            named => named,
        };
        found.ok_or_else(|| no_such("container", reference))
    }

    fn all_containers(&self) -> Vec<Rc<Container>> {
        self.containers.borrow().values().cloned().collect()
    }

    pub(super) async fn recover_containers(&self) -> Result<()> {
        let records = self.container_records.load::<Record>()?.into_iter();
        self.containers.replace(records.map(|record| (record.id.clone(), Container::new(record))).collect());
        join_all(self.all_containers().iter().map(|container| container.recover(self))).await;
        Ok(())
    }

    pub(super) async fn stop_containers(&self) {
        // One that is not running needs nothing.
        join_all(self.all_containers().iter().map(|container| stop_with(container, None, None))).await;
    }
}

pub async fn create(engine: &Engine, mut request: Request, query: &Query) -> Result<Response> {
    let mut asked: Config = wire::read_json(&mut request).await?;
    let host = HostConfig::check(asked.others.remove("HostConfig").unwrap_or_default())?;
    asked.refuse_others(&[]).and(query.check_platform())?;
    let (image, id) = (engine.image(&asked.image).await?, wire::new_id());
    let config = Config { others: Map::new(), ..asked.over(&image.config) };
    host.ports(&config)?;
    if config.command().is_empty() {
        return Err(invalid("no command specified"));
    }
    let name = query.get("name").map_or(format!("aenv_{id:.12}"), |name| name.trim_start_matches('/').into());
    if name.is_empty()
        || !name.chars().all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character))
    {
        return Err(invalid(format!("Invalid container name ({name}), only [a-zA-Z0-9_.-] are allowed")));
    }
    let check_name = || match engine.named(&name) {
        Some(other) => Err(conflict(format!(
            "Conflict. The container name \"/{name}\" is already in use by container \"{}\"",
            other.record.id
        ))),
        None => Ok(()),
    };
    check_name()?;

    let is_offline = config.network_disabled == Some(true) || host.0["NetworkMode"] == "none";
    let new = json!({
        "templateID": template_of(&image.id), "timeout": LEASE_SECONDS, "autoPause": true, "autoPauseMemory": false,
        "cpuCount": host.vcpus(), "memoryMB": host.memory_mib(), "metadata": { "docker.name": name, "docker.id": id },
        // Its ports are reached through its daemon, so only those that are published can be.
        "allowInternetAccess": !is_offline, "network": { "allowPublicTraffic": false },
    });
    let sandbox: Sandbox = when_there_is_room(async || engine.api.post("/v2/sandboxes", &new).await).await?;
    let (created, state, sandbox_id) = (SystemTime::now(), State::default(), sandbox.id.clone());
    let record = Record {
        id: id.clone(),
        name: name.clone(),
        created,
        image_id: image.id,
        sandbox_id,
        config,
        host,
        state,
    };
    if let Err(error) = check_name().and_then(|()| engine.container_records.save(&id, &record)) {
        return engine.api.delete(&sandbox.path("")).await.and(Err(error));
    }
    engine.containers.borrow_mut().insert(id.clone(), Container::new(record));
    Ok(wire::created(&json!({ "Id": id, "Warnings": [] })))
}

pub fn inspect(container: &Container) -> Value {
    let (Record { id, name, config, .. }, state) = (&container.record, container.state.borrow().clone());
    let mut ports = Map::from_iter(config.exposed_ports.keys().map(|port| (port.clone(), Value::Null)));
    for (port, address) in container.ports() {
        let bindings = ports.entry(format!("{port}/tcp")).or_insert(Value::Null);
        let binding = json!({ "HostIp": address.ip(), "HostPort": address.port().to_string() });
        *bindings = bindings.as_array().into_iter().flatten().cloned().chain([binding]).collect();
    }
    let (command, mut host) = (config.command(), container.record.host.0.clone());
    host["LogConfig"] = json!({ "Type": "json-file", "Config": {} });
    json!({
        "Id": id, "Name": format!("/{name}"), "Created": date(Some(container.record.created)), "Platform": "linux",
        "Image": format!("sha256:{}", container.record.image_id), "SandboxID": container.record.sandbox_id,
        "Path": command.first(), "Args": command.get(1..), "Config": config, "HostConfig": host, "Mounts": [],
        "NetworkSettings": { "Ports": ports, "Networks": {} },
        "State": {
            "Status": state.status, "Running": state.status == Status::Running, "Paused": false, "Restarting": false,
            "OOMKilled": false, "Dead": false, "Pid": 0, "ExitCode": state.exit_code, "Error": state.error,
            "StartedAt": date(state.started), "FinishedAt": date(state.finished),
        },
    })
}

fn summary(container: &Container) -> Value {
    let (Record { id, name, config, created, image_id, .. }, state) =
        (&container.record, container.state.borrow());
    let since =
        |time: Option<SystemTime>| time.and_then(|time| time.elapsed().ok()).unwrap_or_default().as_secs();
    let words = match state.status {
        Status::Created => "Created".into(),
        Status::Running => format!("Up {} seconds", since(state.started)),
        _ => format!("Exited ({}) {} seconds ago", state.exit_code, since(state.finished)),
    };
    let ports = container.ports().into_iter();
    let ports = ports.map(
        |(port, at)| json!({ "IP": at.ip(), "PrivatePort": port, "PublicPort": at.port(), "Type": "tcp" }),
    );
    json!({
        "Id": id, "Names": [format!("/{name}")], "Image": config.image, "ImageID": format!("sha256:{image_id}"),
        "Command": config.command().join(" "), "Created": wire::seconds(*created), "Labels": config.labels,
        "State": state.status, "Status": words, "Ports": Vec::from_iter(ports),
    })
}

pub fn list(engine: &Engine, query: &Query) -> Result<Response> {
    let (mut containers, filters) = (engine.all_containers(), query.filters()?);
    let limit =
        query.parse::<i64>("limit")?.and_then(|limit| usize::try_from(limit).ok()).filter(|limit| *limit > 0);
    if !query.flag("all") && limit.is_none() && filters.iter().all(|(filter, _)| filter != "status") {
        containers.retain(|container| container.status() == Status::Running);
    }
    for (filter, values) in filters {
        let admits: &dyn Fn(&Container, &String) -> bool = match &*filter {
            "id" => &|container, prefix| container.record.id.starts_with(prefix),
            "status" => &|container, status| json!(container.status()) == **status,
            "label" => {
                &|container, _| values.iter().all(|wanted| has_label(&container.record.config.labels, wanted))
            }
            "name" => {
                let patterns = regex_lite::Regex::new(&values.join("|")).map_err(invalid)?;
                &move |container, _| {
                    [&container.record.name, &format!("/{}", container.record.name)]
                        .iter()
                        .any(|name| patterns.is_match(name))
                }
            }
            _ => return Err(unsupported(format!("the filter {filter}"))),
        };
        containers.retain(|container| values.iter().any(|value| admits(container, value)));
    }
    containers.sort_by_key(|container| Reverse(container.record.created));
    Ok(wire::json(
        &containers.iter().take(limit.unwrap_or(usize::MAX)).map(|container| summary(container)).collect(),
    ))
}

async fn stop_with(container: &Container, signal: Option<&str>, seconds: Option<i64>) -> bool {
    let config = &container.record.config;
    let signal =
        spec::signal(signal.or(Some(&*config.stop_signal).filter(|name| !name.is_empty())).unwrap_or("TERM"));
    let seconds = seconds.or(config.stop_timeout).unwrap_or(STOP_SECONDS);
    let grace = u64::try_from(seconds).map_or(Duration::MAX, Duration::from_secs);
    // That fails only if it is not running.
    container.signal(signal.unwrap_or(SIGKILL), Some(grace)).await.is_ok()
}

/// False if it was not running.
pub async fn stop(container: &Container, query: &Query) -> Result<bool> {
    query.get("signal").map(spec::signal).transpose()?;
    Ok(stop_with(container, query.get("signal"), query.parse("t")?).await)
}

pub async fn restart(engine: &Rc<Engine>, container: &Rc<Container>, query: &Query) -> Result<Response> {
    if container.record.host.is_removed_at_exit() {
        return Err(unsupported("restarting a container that has --rm"));
    }
    stop(container, query).await?;
    container.start(engine).await.map(|_| wire::empty(StatusCode::NO_CONTENT))
}

pub async fn kill(container: &Container, query: &Query) -> Result<Response> {
    container.signal(query.get("signal").map_or(Ok(SIGKILL), spec::signal)?, None).await?;
    Ok(wire::empty(StatusCode::NO_CONTENT))
}

/// The head goes out at once: a client waits for it before it starts the container.
pub fn wait(container: &Container, query: &Query) -> Result<Response> {
    let (mut states, finished) = (container.state.subscribe(), container.state.borrow().finished);
    let is_met: fn(&State, bool) -> bool = match query.get("condition").unwrap_or("not-running") {
        "not-running" => |state, has_exited| state.status != Status::Running || has_exited,
        "next-exit" => |state, has_exited| state.status == Status::Removed || has_exited,
        "removed" => |state, _| state.status == Status::Removed,
        other => return Err(invalid(format!("invalid condition: {other}"))),
    };
    Ok(wire::json_lines(|lines| async move {
        let code = states.wait_for(|state| is_met(state, state.finished != finished)).await?.exit_code;
        lines.send(json!({ "StatusCode": code }));
        Ok(())
    }))
}
