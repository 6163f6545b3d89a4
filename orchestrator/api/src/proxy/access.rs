//! Whether a request may reach a port of a sandbox.

use aenv_sandbox::Ingress;
use aenv_types::Secret;
use axum::http::request::Parts;

use super::refusal::Refusal;
use super::signature::Signed;
use super::{DAEMON_PORT, Route};
use crate::Context;
use crate::keys::API_KEY;

const ACCESS_TOKEN: &str = "x-access-token";
pub(super) const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

/// Refuses a request, or says whether it has shown enough to wake a paused sandbox.
pub(super) fn check(
    context: &Context,
    ingress: &Ingress,
    route: &Route,
    head: &mut Parts,
) -> Result<bool, Refusal> {
    let offers = |name: &str, token: &Secret| {
        head.headers.get(name).is_some_and(|value| token.matches(value.as_bytes()))
    };
    if route.port != DAEMON_PORT {
        return match &ingress.traffic_token {
            Some(token) if !offers(TRAFFIC_TOKEN, token) => {
                Err(Refusal::TrafficToken { is_missing: !head.headers.contains_key(TRAFFIC_TOKEN) })
            }
            _ => Ok(true),
        };
    }
    let verdict = match (&ingress.access_token, Signed::read(&head.method, &route.uri)) {
        (None, _) => Ok(true),
        (Some(token), _) if offers(ACCESS_TOKEN, token) => Ok(true),
        // Whoever has an API key could fetch the token anyway.
        (Some(token), _)
            if !head.headers.contains_key(ACCESS_TOKEN)
                && context.admits(&head.headers, &head.extensions) =>
        {
            if let Ok(token) = token.expose().parse() {
                head.headers.insert(ACCESS_TOKEN, token);
            }
            Ok(true)
        }
        (Some(token), Some(signed)) => signed.verify(token).map(|()| true),
        (Some(_), None) if route.uri.path() == "/health" => Ok(false),
        (Some(_), None) => {
            Err(Refusal::Unauthenticated("the access token is missing, or is not this sandbox's"))
        }
    };
    // The daemon has no use for any key, even a mistyped one of ours.
    head.headers.remove(API_KEY);
    verdict
}
