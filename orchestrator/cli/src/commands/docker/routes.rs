//! Which function answers each of the Engine API's calls.

use std::rc::Rc;

use anyhow::Result;
use hyper::StatusCode;
use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::wire::{self, Query, Request, Response, unsupported};
use super::{Engine, archive, builds, containers, execs, images, streams};
use crate::client::whole_body;

const API_VERSION: &str = "1.44";
const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "-aenv");

pub async fn answer(engine: Rc<Engine>, request: Request) -> Response {
    let mut response = route(engine, request).await.unwrap_or_else(|error| wire::refusal(&error));
    // Builder 1 is the one before BuildKit.
    for (name, value) in [("api-version", API_VERSION), ("ostype", "linux"), ("builder-version", "1")] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn route(engine: Rc<Engine>, request: Request) -> Result<Response> {
    let path = percent_decode_str(request.uri().path()).decode_utf8_lossy().into_owned();
    let segments = Vec::from_iter(path.split('/').skip(if path.starts_with("/v1.") { 2 } else { 1 }));
    let (method, query) = (request.method().clone(), Query::of(&request));
    let container = |name| engine.container(name);
    match (method.as_str(), &segments[..]) {
        ("GET" | "HEAD", ["_ping"]) => Ok(wire::typed("text/plain", whole_body("OK"))),
        ("GET", ["version"]) => Ok(wire::json(&version())),
        ("GET", ["info"]) => Ok(wire::json(&info(&engine))),

        ("GET", ["images", "json"]) => images::list(&engine, &query),
        ("GET", ["images", name @ .., "json"]) => images::inspect(&engine, &name.join("/")).await,
        ("POST", ["images", name @ .., "tag"]) => images::tag(&engine, &name.join("/"), &query),
        ("DELETE", ["images", name @ ..]) => {
            images::remove(&engine, &name.join("/"), query.flag("force")).await
        }
        ("POST", ["images", "create"]) => builds::pull(engine, &request, &query),
        ("POST", ["build"]) => builds::build(engine, request, &query).await,
        ("POST", ["commit"]) => builds::commit(&engine, request, &query).await,

        ("GET", ["containers", "json"]) => containers::list(&engine, &query),
        ("POST", ["containers", "create"]) => containers::create(&engine, request, &query).await,
        ("GET", ["containers", name, "json"]) => Ok(wire::json(&containers::inspect(&*container(name)?))),
        ("POST", ["containers", name, "start"]) => Ok(changed(container(name)?.start(&engine).await?)),
        ("POST", ["containers", name, "stop"]) => {
            Ok(changed(containers::stop(&*container(name)?, &query).await?))
        }
        ("POST", ["containers", name, "restart"]) => {
            containers::restart(&engine, &container(name)?, &query).await
        }
        ("POST", ["containers", name, "kill"]) => containers::kill(&*container(name)?, &query).await,
        ("POST", ["containers", name, "wait"]) => containers::wait(&*container(name)?, &query),
        ("DELETE", ["containers", name]) => {
            container(name)?.remove(&engine, query.flag("force")).await.map(|()| changed(true))
        }
        ("GET", ["containers", name, "logs"]) => {
            container(name).and_then(|found| streams::logs(&found.streams, found.process().is_ok(), &query))
        }
        ("POST", ["containers", name, "attach"]) => {
            Ok(streams::attach(&container(name)?.streams, request, &query))
        }
        ("POST", ["containers", name, "resize"]) => {
            execs::resize(container(name)?.process().ok(), &query).await
        }
        ("HEAD", ["containers", name, "archive"]) => {
            archive::describe(&engine, &*container(name)?, &query).await
        }
        ("GET", ["containers", name, "archive"]) => archive::get(&engine, &*container(name)?, &query).await,
        ("PUT", ["containers", name, "archive"]) => {
            archive::put(&engine, &*container(name)?, request, &query).await
        }

        ("POST", ["containers", name, "exec"]) => execs::create(&engine, &container(name)?, request).await,
        ("POST", ["exec", id, "start"]) => execs::start(engine.exec(id)?, request).await,
        ("POST", ["exec", id, "resize"]) => execs::resize(engine.exec(id)?.process().await, &query).await,
        ("GET", ["exec", id, "json"]) => Ok(wire::json(&engine.exec(id)?.describe())),

        (_, ["session" | "grpc"]) => Err(unsupported("BuildKit; set DOCKER_BUILDKIT=0")),
        _ => Err(unsupported(format!("{method} /{}", segments.join("/")))),
    }
}

fn changed(has_changed: bool) -> Response {
    wire::empty(if has_changed { StatusCode::NO_CONTENT } else { StatusCode::NOT_MODIFIED })
}

fn version() -> Value {
    json!({
        "Platform": { "Name": "aenv" }, "Version": VERSION, "ApiVersion": API_VERSION, "MinAPIVersion": "1.30",
        "Os": "linux", "Arch": "amd64",
    })
}

fn info(engine: &Engine) -> Value {
    let containers = engine.containers.borrow();
    let running = containers.values().filter(|container| container.process().is_ok()).count();
    json!({
        "Name": "aenv", "ServerVersion": VERSION, "OSType": "linux", "Architecture": "x86_64", "Driver": "overlaybd",
        "Containers": containers.len(), "ContainersRunning": running, "ContainersStopped": containers.len() - running,
        "Images": engine.images.all().len(), "Swarm": { "LocalNodeState": "inactive" }, "MemoryLimit": true,
        "IndexServerAddress": "https://index.docker.io/v1/",
    })
}
