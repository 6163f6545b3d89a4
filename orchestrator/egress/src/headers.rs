//! What the gateway checks and changes in the head of a request or an answer.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::uri::Authority;
use hyper::http::{request, response};
use hyper::{Method, StatusCode, Uri, Version};

use crate::failure::Failure;
use crate::protocol::Injection;

pub const MAX_HEAD_BYTES: usize = 64 << 10;

const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// Whether a rule may set this header: it is valid, and says neither where a request goes nor where it ends.
pub fn is_settable(name: &str) -> bool {
    HeaderName::try_from(name).is_ok_and(|name| {
        !HOP_BY_HOP.contains(&name.as_str()) && name != header::HOST && name != header::CONTENT_LENGTH
    })
}

/// The items of a header that is a list, in lower case.
pub fn items(headers: &HeaderMap, name: HeaderName) -> Vec<String> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(|item| item.trim().to_ascii_lowercase()).collect()
}

/// Removes what concerns only one connection, but for the headers of an upgrade that is passed on. Those that are `spared`
/// stay even if `Connection` lists them.
pub fn strip_hop_by_hop(headers: &mut HeaderMap, keeps_upgrade: bool, spared: &[&str]) {
    let upgrade = headers.get(header::UPGRADE).filter(|_| keeps_upgrade).cloned();
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    let listed = items(headers, header::CONNECTION);
    for name in listed.iter().map(String::as_str).filter(|name| !spared.contains(name)).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

/// Makes a guest's request one for `origin`, or refuses it if it names another host.
pub fn prepare_request(head: &mut request::Parts, origin: &Uri) -> Result<(), Failure> {
    let host = origin.host().unwrap_or_default();
    let in_headers = head.headers.get_all(header::HOST).into_iter().map(|value| value.as_bytes());
    let mut named = in_headers.chain(head.uri.authority().map(|authority| authority.as_str().as_bytes()));
    let is_ours = |named: &[u8]| {
        Authority::try_from(named)
            .is_ok_and(|named| named.host().trim_end_matches('.').eq_ignore_ascii_case(host))
    };
    if !named.all(is_ours) {
        let message = format!("this connection is for {host}, and the request names another host");
        return Err(Failure::new(StatusCode::MISDIRECTED_REQUEST, message));
    }
    // The one makes a tunnel to anywhere, and the other has the server send the rule's headers back.
    let is_refused = [Method::CONNECT, Method::TRACE]
        .iter()
        .any(|other| other.as_str().eq_ignore_ascii_case(head.method.as_str()));
    let target = head.uri.path_and_query().filter(|target| target.path().starts_with('/') && !is_refused);
    let mut parts = origin.clone().into_parts();
    parts.path_and_query = target.cloned();
    head.uri = target.and_then(|_| Uri::from_parts(parts).ok()).ok_or_else(|| {
        Failure::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "CONNECT, TRACE and requests without a path are not passed on",
        )
    })?;
    head.version = Version::HTTP_11;

    let headers = &mut head.headers;
    let is_chunked = headers.contains_key(header::TRANSFER_ENCODING);
    let takes_trailers = items(headers, header::TE).contains(&"trailers".into());
    // After any other upgrade, such as h2c, the guest could send requests that the gateway does not see.
    strip_hop_by_hop(headers, items(headers, header::UPGRADE) == ["websocket"], &[]);
    headers.remove(header::HOST);
    // The gateway has asked for the body by the time that it sends the head.
    headers.remove(header::EXPECT);
    if is_chunked {
        // Without it, the body of a GET would be dropped.
        headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    // HTTP/2 may split the cookies, and HTTP/1.1 must not.
    let cookies = Vec::from_iter(headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes));
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
    Ok(())
}

/// Sets the rules' headers, each in place of all that the guest sent under its name.
pub fn inject(headers: &mut HeaderMap, injections: &[Injection]) -> Result<(), Failure> {
    for Injection { name, value, replaces } in injections {
        let invalid = || Failure::bad_gateway(format!("the rule's header {name} is not valid"));
        let name = HeaderName::try_from(name).map_err(|_| invalid())?;
        let mut value = HeaderValue::from_bytes(value.as_bytes()).map_err(|_| invalid())?;
        // Otherwise HTTP/2 would compress it against what the guest sends.
        value.set_sensitive(true);
        let sent = Vec::from_iter(headers.get_all(&name).iter().map(HeaderValue::as_bytes));
        if replaces.as_ref().is_none_or(|expected| sent == [expected.as_bytes()]) {
            headers.try_insert(name, value).map_err(|_| invalid())?;
        } else {
            headers.remove(name);
        }
    }
    Ok(())
}

pub fn prepare_response(head: &mut response::Parts) {
    strip_hop_by_hop(&mut head.headers, head.status == StatusCode::SWITCHING_PROTOCOLS, &[]);
    // It would lead the guest to HTTP/3, which goes past the gateway.
    head.headers.remove(header::ALT_SVC);
    head.version = Version::HTTP_11;
}

/// Headers as text, for storing. Each byte is one character.
pub fn to_pairs(headers: &HeaderMap) -> Vec<(String, String)> {
    let text = |value: &HeaderValue| value.as_bytes().iter().copied().map(char::from).collect();
    headers.iter().map(|(name, value)| (name.to_string(), text(value))).collect()
}

pub fn from_pairs(pairs: &[(String, String)]) -> HeaderMap {
    let header = |(name, value): &(String, String)| {
        let bytes = Vec::from_iter(value.chars().map(|c| c as u8));
        Some((HeaderName::try_from(name).ok()?, HeaderValue::from_bytes(&bytes).ok()?))
    };
    pairs.iter().filter_map(header).collect()
}

#[cfg(test)]
mod tests {
    use hyper::Request;

    use super::*;

    fn prepared(method: &str, target: &str, headers: &[(&str, &str)]) -> Result<request::Parts, StatusCode> {
        let request =
            headers.iter().fold(Request::builder(), |request, (name, value)| request.header(*name, *value));
        let mut head = request.method(method).uri(target).body(()).unwrap().into_parts().0;
        prepare_request(&mut head, &Uri::from_static("https://a.test:8443"))
            .map_err(|failure| failure.status)?;
        Ok(head)
    }

    #[test]
    fn a_request_goes_to_its_connections_host_or_nowhere() {
        let head = prepared("GET", "//b.test/x?y", &[("host", "A.test.:1")]).unwrap();
        assert_eq!(
            (head.uri.to_string().as_str(), head.headers.len()),
            ("https://a.test:8443//b.test/x?y", 0)
        );
        for (target, hosts) in [
            ("/", &["b.test"][..]),
            ("/", &["a.test", "b.test"]),
            ("/", &["a.test@b.test"]),
            ("https://b.test/", &["a.test"]),
        ] {
            let headers = Vec::from_iter(hosts.iter().map(|host| ("host", *host)));
            assert_eq!(prepared("GET", target, &headers).err(), Some(StatusCode::MISDIRECTED_REQUEST));
        }
        for (method, target) in [("TRACE", "/"), ("trace", "/"), ("CONNECT", "a.test:22"), ("OPTIONS", "*")] {
            assert_eq!(prepared(method, target, &[]).err(), Some(StatusCode::METHOD_NOT_ALLOWED));
        }
    }

    #[test]
    fn only_a_websocket_may_take_the_connection_over() {
        for (protocol, is_kept) in [("WebSocket", true), ("h2c", false), ("websocket, h2c", false)] {
            let head = prepared("GET", "/", &[("upgrade", protocol), ("connection", "upgrade")]).unwrap();
            assert_eq!(head.headers.contains_key("upgrade"), is_kept);
        }
    }
}
