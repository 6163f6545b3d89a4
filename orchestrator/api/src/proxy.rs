//! The proxy into sandboxes: HTTP, server-sent events and WebSockets, to the guest daemon or any port.
//!
//! Bodies stream in both directions, and a slow reader slows its writer. The guest may be hostile, so
//! tokens are checked here, before a sandbox is woken or reached, and the node's own keys never pass.

mod access;
mod frames;
#[cfg(test)]
mod fuzz;
mod guest_tls;
mod headers;
mod refusal;
mod signature;
mod steps;
mod target;

use aenv_cluster::wire::Relay;
use aenv_common::describe;
use aenv_guest_protocol::ENVD_PORT;
use aenv_sandbox::{GuestClient, GuestClientError};
use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

pub use self::headers::strip_hop_by_hop;
pub use self::refusal::Refusal;
pub(crate) use self::signature::{ScanBudget, find_signer};
use self::steps::Step;
pub use self::target::{Route, route};
use crate::Context;
use crate::listen::Client;

/// The port of the guest daemon.
const DAEMON_PORT: u16 = ENVD_PORT as u16;

/// Passes a request to its sandbox, or says why not.
pub(crate) async fn forward(context: &Context, route: Route, request: Request, client: Client) -> Response {
    let (port, is_rpc) = (route.port, route.is_rpc());
    let is_released = request.extensions().get::<Relay>().is_some_and(|relay| relay.is_released);
    let sandbox = match &route.sandbox_id {
        Some(id) if is_released => context.node.find_sandbox(id).await.map_err(Refusal::from),
        Some(id) => context.node.sandbox(id).map_err(Refusal::from),
        None => signature::find_signer(context, &route.uri, request.method().clone()).await,
    };
    let sandbox_id =
        sandbox.as_ref().map(|sandbox| sandbox.record().id.clone()).ok().or_else(|| route.sandbox_id.clone());
    let response = async { pass(context, &sandbox?, route, request, client).await };
    response.await.unwrap_or_else(|refusal| refusal.respond(sandbox_id, port, is_rpc))
}

async fn pass(
    context: &Context,
    sandbox: &aenv_sandbox::Sandbox,
    route: Route,
    request: Request,
    client: Client,
) -> Result<Response, Refusal> {
    let record = sandbox.record();
    let (mut head, body) = request.into_parts();
    let may_wake = access::check(context, &record.ingress, &route, &mut head)?;
    let guest = sandbox.client(may_wake).await?;

    let (mut step, body) = Step::of(sandbox, &route, &head.method, body);
    let downstream = head.extensions.remove::<OnUpgrade>();
    context.keys.withhold(&mut head.headers);
    headers::prepare_request(&mut head, &route, &record.ingress, client, downstream.is_some());
    let request = Request::from_parts(head, body);
    let response = match record.ingress.https_ports.contains(&route.port) {
        true => guest.send_within(route.port, request, guest_tls::connect).await,
        false => guest.send(route.port, request).await,
    };
    let mut response = match response {
        Ok(response) => response,
        Err(error) => return Err(explain(error, guest).await),
    };

    if let Some(write) = step.take_if(|step| !step.is_command()).filter(|_| response.status().is_success()) {
        write.end(&guest, None);
    }
    let is_upgrade = pass_upgrade(downstream, &mut response, guest.clone())?;
    let (mut head, body) = response.into_parts();
    headers::prepare_response(&mut head, is_upgrade);
    if route.sandbox_id.is_none() {
        headers::disown(&mut head.headers);
    }
    let is_rpc_stream = route.port == DAEMON_PORT
        && head.status == StatusCode::OK
        && !head.headers.contains_key(CONTENT_LENGTH)
        && head
            .headers
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"application/connect+"));
    let body = if is_rpc_stream { frames::ending_cleanly(body, guest, step) } else { holding(guest, body) };
    Ok((head, body).into_response())
}

/// A body that keeps its sandbox from counting as idle.
fn holding(guest: GuestClient, body: Incoming) -> Body {
    Body::new(body.map_frame(move |frame| {
        let _in_use = &guest;
        frame
    }))
}

async fn explain(error: GuestClientError, guest: GuestClient) -> Refusal {
    match error {
        GuestClientError::PortClosed => Refusal::PortClosed,
        GuestClientError::Unresponsive => Refusal::Broken(error.to_string()),
        error => guest.ending().await.map_or_else(|| Refusal::Broken(describe(&error)), Refusal::from),
    }
}

/// If `response` switches protocols, says so, and joins the two sides until both have closed or one breaks.
pub fn pass_upgrade<B>(
    client: Option<OnUpgrade>,
    response: &mut Response<B>,
    in_use: impl Send + 'static,
) -> Result<bool, Refusal> {
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Ok(false);
    }
    let client = client.ok_or_else(|| Refusal::Broken("it switched protocols unasked".into()))?;
    let guest = hyper::upgrade::on(response);
    tokio::spawn(async move {
        let _in_use = in_use;
        if let Ok((client, guest)) = tokio::try_join!(client, guest) {
            // Either side's failure closes the other, which is all that it can be told.
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest)).await;
        }
    });
    Ok(true)
}
