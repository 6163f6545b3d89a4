//! envd's HTTP/1.1 port: checks a request's credentials, and routes it.

use crate::error::{Code, Result};
use crate::http::{Query, Request, Response, auth, connect, json, no_content};
use crate::identity::{Caller, Identity};
use crate::{Daemon, files, metrics, process, tunnel};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use std::convert::Infallible;
use std::rc::Rc;
use tokio::net::UnixStream;

pub async fn serve(daemon: Rc<Daemon>, stream: UnixStream) -> hyper::Result<()> {
    let service =
        hyper::service::service_fn(|request| async { Ok::<_, Infallible>(route(&daemon, request).await) });
    hyper::server::conn::http1::Builder::new()
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await
}

async fn route(daemon: &Rc<Daemon>, mut request: Request) -> Response {
    let uri = request.uri().clone();
    if !matches!(uri.path(), "/health" | "/metrics") {
        daemon.note_activity();
    }
    let Some((service @ ("/process.Process" | "/filesystem.Filesystem"), method)) =
        uri.path().rsplit_once('/')
    else {
        let outcome = plain(daemon, &mut request).await;
        return match outcome {
            Ok(response) => response,
            Err(error) => {
                discard(request.into_body());
                let status = error.code.status();
                json(status, &serde_json::json!({ "code": status.as_u16(), "message": error.message }))
            }
        };
    };
    let is_streaming = connect::is_streaming(&request);
    let call = async {
        let identity = identity(daemon)?;
        auth::check_token(&identity, &request)?;
        let user = auth::basic_user(&request)?;
        let caller = || Caller::new(identity, user.as_deref());
        match service {
            "/process.Process" => process::call(daemon, method, &mut request, caller).await,
            _ => files::call(daemon, method, &mut request, caller()?).await,
        }
    };
    let outcome = call.await;
    discard(request.into_body());
    outcome.unwrap_or_else(|error| connect::failure(error, is_streaming))
}

async fn plain(daemon: &Daemon, request: &mut Request) -> Result<Response> {
    if request.uri().path() == "/health" {
        return Ok(no_content());
    }
    let identity = identity(daemon)?;
    let query = Query::of(request);
    if request.uri().path() == "/files" {
        auth::check_token_or_signature(&identity, request, &query)?;
    } else {
        auth::check_token(&identity, request)?;
    }
    let uri = request.uri().clone();
    if let Some((position, resource)) =
        uri.path().strip_prefix("/drives/").and_then(|rest| rest.split_once('/'))
        && let Some(root) = position.parse().ok().and_then(|position| daemon.drives.root(position))
    {
        return files::content(root, resource, request, &query).await;
    }
    if let Some((resource, root)) = uri.path().strip_prefix("/snapshot/").zip(daemon.drives.root(0)) {
        return files::snapshot::serve(root, daemon.drives.root(1), resource, request, &query).await;
    }
    let caller = || Caller::new(identity.clone(), query.get("username"));
    let path = query.get("path").unwrap_or_default();
    match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/files") => files::download(request, caller()?.resolve(path)).await,
        (&Method::POST, "/files") => files::upload(request, &caller()?, path).await,
        (&Method::GET, "/archive") => files::pack(caller()?.resolve(path)).await,
        (&Method::POST, "/archive") => files::unpack(request, &caller()?, path).await,
        (&Method::GET, "/tcp") => tunnel::upgrade(daemon, request, &query).await,
        (&Method::GET, "/envs") => Ok(json(StatusCode::OK, &identity.variables)),
        (&Method::GET, "/metrics") => Ok(json(StatusCode::OK, &metrics::measure(&daemon.cpu_meter)?)),
        (_, route) if route.starts_with("/build/") => {
            files::build::serve(daemon, request, &query, caller()?).await
        }
        (method, path) => Err(Code::NotFound.because(format_args!("there is no route {method} {path}"))),
    }
}

fn identity(daemon: &Daemon) -> Result<Rc<Identity>> {
    daemon
        .identity
        .borrow()
        .clone()
        .ok_or_else(|| Code::FailedPrecondition.because("the sandbox is still starting"))
}

/// Reads the rest of a request: a client that is cut off while it sends never sees the answer.
fn discard(mut body: Incoming) {
    if !hyper::body::Body::is_end_stream(&body) {
        tokio::task::spawn_local(async move { while let Some(Ok(_)) = body.frame().await {} });
    }
}
