//! Request IDs: each request to the API has one, which its answer and the log lines about it carry.

use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, Method};
use axum::response::Response;
use tokio::time::Instant;
use tracing::Instrument;

const REQUEST_ID: &str = "x-request-id";
/// Where an answer names the sandbox that it has made.
const SANDBOX_ID: &str = "x-agentenv-sandbox-id";

/// The client's own ID, if it can do no harm in a log.
fn offered(request: &Request) -> Option<&str> {
    let is_plain = |id: &&str| {
        (1..=128).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
    };
    request.headers().get(REQUEST_ID)?.to_str().ok().filter(is_plain)
}

/// Has `handle` answer a request, under its ID, and logs that.
pub async fn traced<F: Future<Output = Response>>(
    mut request: Request,
    handle: impl FnOnce(Request) -> F,
) -> Response {
    let id = offered(&request).map_or_else(aenv_types::new_id, str::to_owned);
    // A gateway passes it on.
    request
        .headers_mut()
        .extend(HeaderValue::try_from(&id).ok().map(|id| (HeaderName::from_static(REQUEST_ID), id)));
    // The query is left out: it may hold a signature.
    let (method, path, began) = (request.method().clone(), request.uri().path().to_owned(), Instant::now());
    let span = tracing::error_span!("request", request = id);
    let mut response = handle(request).instrument(span).await;

    let in_path = path
        .split('/')
        .skip_while(|part| *part != "sandboxes")
        .nth(1)
        .filter(|id| id.len() == aenv_types::ID_LEN);
    let sandbox = in_path.or_else(|| response.headers().get(SANDBOX_ID)?.to_str().ok());
    let (status, ms) = (response.status().as_u16(), began.elapsed().as_millis() as u64);
    if method == Method::GET && status < 500 {
        tracing::debug!(request = id, sandbox, %method, path, status, ms, "answered");
    } else {
        tracing::info!(request = id, sandbox, %method, path, status, ms, "answered");
    }
    if let Ok(id) = HeaderValue::try_from(id) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}
