//! Fuzzing harnesses for the proxy.
#![allow(clippy::unwrap_used)]

use aenv_fuzz_kit::{Choices, Harness, texts};
use aenv_sandbox::Ingress;
use aenv_types::Secret;
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method, Request};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};

use super::frames::Framer;
use super::signature::Signed;
use super::{Route, headers, route, strip_hop_by_hop};
use crate::listen::Client;

/// A request's head. A gateway and its node route it alike, the guest sees nothing that was meant for the proxy,
/// and a signature is good only for what was signed.
pub const REQUESTS: Harness = Harness { seeds: requests, run: request };
/// A guest's Connect stream passes unchanged, and stops between frames unless one is too long to hold.
pub const STREAMS: Harness = Harness::scripted(stream);

const TOKEN: &str = "token";

fn requests() -> Vec<Vec<u8>> {
    let signed = format!("a b:read:user:{TOKEN}:99999999999");
    let signature =
        BASE64_STANDARD_NO_PAD.encode(ring::digest::digest(&ring::digest::SHA256, signed.as_bytes()));
    texts(&[
        "GET /a?b\nhost:80-abcdefghijkmnpqrstuv.localhost.:8000\ncookie:a=1\ncookie:b=2\ne2b-traffic-access-token:t",
        "GET https://81-abc.SBX.example/ws\nconnection:keep-alive, upgrade\nupgrade:websocket",
        "PUT /proxy?a\nx-agentenv-sandbox-id:abc\nx-agentenv-target-port:8080\ntransfer-encoding:chunked\ncontent-length:1",
        "POST /process.Process/Start\ne2b-sandbox-id:abc\ne2b-sandbox-port:49983",
        "GET /sandboxes\ne2b-sandbox-id:abc\ne2b-sandbox-port:80\nconnection:E2b-Sandbox-Id, e2b-sandbox-port",
        &format!(
            "GET /files?path=a+b&username=user&signature_expiration=99999999999&signature=v1_{signature}"
        ),
    ])
}

/// Lines that no HTTP server would have taken are left out.
fn head(input: &[u8]) -> Option<Parts> {
    let mut lines = input.split(|byte| *byte == b'\n');
    let (method, target) = str::from_utf8(lines.next()?).ok()?.split_once(' ')?;
    let (mut head, ()) = Request::builder().method(method).uri(target).body(()).ok()?.into_parts();
    for line in lines.take(100) {
        let mut parts = line.splitn(2, |byte| *byte == b':');
        let (name, value) =
            (HeaderName::from_bytes(parts.next()?), parts.next().map(HeaderValue::from_bytes));
        if let (Ok(name), Some(Ok(value))) = (name, value) {
            head.headers.append(name, value);
        }
    }
    Some(head)
}

fn routed(head: &Parts) -> Option<Route> {
    route(&["sbx.example:8000".into()], &head.uri, &head.headers).ok()?
}

/// As a gateway passes it on.
fn relayed(head: &Parts) -> Parts {
    let (host, mut relayed) = (crate::authority(&head.uri, &head.headers), head.clone());
    strip_hop_by_hop(&mut relayed.headers, true);
    relayed.headers.insert(
        "host",
        host.and_then(|host| host.parse().ok()).unwrap_or(HeaderValue::from_static("localhost")),
    );
    relayed
}

fn request(input: &[u8]) -> bool {
    let Some(mut head) = head(input) else { return false };
    let Some(route) = routed(&head) else { return false };
    assert_eq!(routed(&relayed(&head)).as_ref(), Some(&route), "a node would route it otherwise");
    let is_plain =
        |id: &String| !id.is_empty() && id.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'));
    assert!(route.sandbox_id.iter().all(is_plain) && route.port != 0);
    assert!(route.uri.authority().is_none() && route.uri.path().starts_with('/'));
    assert_eq!(route.uri.query(), head.uri.query());

    let token: Secret = serde_json::from_value(TOKEN.into()).unwrap();
    if Signed::read(&head.method, &route.uri).is_some_and(|signed| signed.verify(&token).is_ok()) {
        let fields = form_urlencoded::parse(route.uri.query().unwrap().as_bytes());
        let mut signed = Vec::from_iter(fields.filter(|(name, _)| name == "path" || name == "username"));
        signed.sort();
        assert_eq!(signed, [("path".into(), "a b".into()), ("username".into(), "user".into())]);
        assert!([Method::GET, Method::HEAD].contains(&head.method));
    }

    let ingress = Ingress { mask_request_host: Some("localhost:${PORT}".into()), ..Ingress::default() };
    let client = Client { address: [192, 0, 2, 1].into(), is_tls: false, is_gateway: false };
    headers::prepare_request(&mut head, &route, &ingress, client, input.len().is_multiple_of(2));
    let count = |name: &str| head.headers.get_all(name).iter().count();
    let withheld =
        ["e2b-sandbox-id", "x-agentenv-sandbox-id", "e2b-traffic-access-token", "proxy-authorization"];
    assert_eq!(withheld.map(count), [0; 4]);
    assert!(
        count("host") == 1
            && count("cookie") <= 1
            && count("content-length") * count("transfer-encoding") == 0
    );
    assert!(head.headers.get_all("x-forwarded-for").iter().eq(["192.0.2.1"]));
    true
}

fn stream(script: &[u8]) -> bool {
    const MOST_HELD: usize = 256 << 10;
    let (choices, mut stream, mut frames) = (&mut Choices(script), Vec::new(), Vec::new());
    for _ in 0..=choices.below(6) {
        let usual = choices.pick(&[0, 3, 40, 40, 40, 300, MOST_HELD - 5, MOST_HELD - 4]);
        let (start, len) = (stream.len(), choices.mostly(usual as u64) as u32);
        frames.push(start..start + 5 + len as usize);
        stream.extend([choices.below(256) as u8].into_iter().chain(len.to_be_bytes()));
        stream.extend_from_slice(&vec![2; (len as usize).min(MOST_HELD)]);
        if len as usize > MOST_HELD {
            break;
        }
    }
    let (mut framer, mut given, mut passed) = (Framer::default(), 0, 0);
    while given < stream.len() {
        let len =
            if choices.remain() { choices.number() as usize } else { usize::MAX }.min(stream.len() - given);
        let ready = framer.push(&stream[given..][..len]);
        assert!(stream[passed..].starts_with(&ready));
        (given, passed) = (given + len, passed + ready.len());
        let open = frames.iter().find(|frame| frame.end > given);
        let is_held = |frame: &&std::ops::Range<usize>| frame.len() <= MOST_HELD || given < frame.start + 5;
        assert_eq!(passed, open.filter(is_held).map_or(given, |frame| frame.start));
    }
    passed > 0
}

#[test]
fn seeded_proxy() {
    aenv_fuzz_kit::target(&[(REQUESTS, 3000)]);
}

#[test]
fn seeded_guest_replies() {
    aenv_fuzz_kit::target(&[(STREAMS, 300)]);
}
