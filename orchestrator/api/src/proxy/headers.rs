//! What the proxy changes in a message's head. The guest is always spoken to in HTTP/1.1.

use aenv_sandbox::Ingress;
use axum::http::header::{COOKIE, HOST, TRANSFER_ENCODING};
use axum::http::{HeaderMap, HeaderValue, Version, request, response};

use super::access::TRAFFIC_TOKEN;
use super::target::{ID_HEADERS, PORT_HEADERS};
use super::{DAEMON_PORT, Route};
use crate::extract::authority;
use crate::listen::Client;

/// Removes what concerns only one connection, but for the headers of an upgrade that is passed on.
pub fn strip_hop_by_hop(headers: &mut HeaderMap, keep_upgrade: bool) {
    // A node must route a request as its gateway did, or traffic for a sandbox could become a call of its API.
    let routing = [ID_HEADERS, PORT_HEADERS];
    aenv_egress::strip_hop_by_hop(headers, keep_upgrade, routing.as_flattened());
}

pub(super) fn prepare_request(
    head: &mut request::Parts,
    route: &Route,
    ingress: &Ingress,
    client: Client,
    can_upgrade: bool,
) {
    let host = authority(&head.uri, &head.headers).unwrap_or("localhost").to_owned();
    let headers = &mut head.headers;
    let is_chunked = headers.contains_key(TRANSFER_ENCODING);
    strip_hop_by_hop(headers, can_upgrade);
    if is_chunked {
        // Without it, the body of a GET would be dropped.
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    for name in ID_HEADERS.into_iter().chain(PORT_HEADERS).chain([TRAFFIC_TOKEN]) {
        headers.remove(name);
    }
    // HTTP/2 may split the cookies, and HTTP/1.1 must not.
    let cookies: Vec<&[u8]> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
    let mask = ingress.mask_request_host.as_ref().filter(|_| route.port != DAEMON_PORT);
    let added = [
        (
            HOST.as_str(),
            mask.map_or_else(|| host.clone(), |mask| mask.replace("${PORT}", &route.port.to_string())),
        ),
        ("x-forwarded-for", client.address.to_string()),
        ("x-forwarded-host", host),
        ("x-forwarded-proto", if client.is_tls { "https" } else { "http" }.to_owned()),
        ("x-forwarded-method", head.method.to_string()),
        ("x-forwarded-uri", head.uri.path_and_query().map(ToString::to_string).unwrap_or_default()),
    ];
    for (name, value) in added {
        if let Ok(value) = HeaderValue::try_from(value) {
            headers.insert(name, value);
        }
    }
    head.uri = route.uri.clone();
    head.version = Version::HTTP_11;
}

pub(super) fn prepare_response(head: &mut response::Parts, is_upgrade: bool) {
    strip_hop_by_hop(&mut head.headers, is_upgrade);
    // A guest's HTTP/1.0 must not end the client's connection.
    head.version = Version::HTTP_11;
    head.extensions.clear();
    head.headers.remove(aenv_cluster::wire::HINT);
}

/// A signed URL is the one way for a browser to open a guest's answer on the node's own origin, which is
/// the console's. This takes that origin, and scripts, from it.
pub(super) fn disown(headers: &mut HeaderMap) {
    headers.insert("content-security-policy", HeaderValue::from_static("sandbox allow-downloads"));
    headers.insert("x-content-type-options", HeaderValue::from_static("nosniff"));
}
