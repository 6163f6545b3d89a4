//! Finding the name that a client asks for, in the first bytes of a TLS or HTTP connection.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_rustls::rustls::server::Acceptor;

use crate::name::Name;
use crate::protocol::Protocol;
use crate::tls::{HTTP1, HTTP2};

const TLS_HANDSHAKE: u8 = 0x16;
const MAX_OPENING_BYTES: usize = 32 << 10;
/// After each, all that has come is parsed anew.
const MAX_OPENING_READS: usize = 256;

#[derive(Debug, PartialEq, Eq)]
pub struct Opening {
    pub protocol: Protocol,
    pub name: Option<Name>,
}

impl Opening {
    pub const UNKNOWN: Opening = Opening { protocol: Protocol::Other, name: None };
}

/// Reads into `bytes` until they tell what they are, or never will. Safe to drop.
pub async fn read_opening(guest: &mut (impl AsyncRead + Unpin), bytes: &mut Vec<u8>) -> io::Result<Opening> {
    for _ in 0..MAX_OPENING_READS {
        bytes.reserve(2048);
        if bytes.len() >= MAX_OPENING_BYTES || guest.read_buf(bytes).await? == 0 {
            break;
        }
        if let Some(opening) = sniff(bytes) {
            return Ok(opening);
        }
    }
    let is_http = bytes.split(|&byte| byte == b'\r').next().is_some_and(|line| line.ends_with(b" HTTP/1.1"));
    Ok(if is_http { Opening { protocol: Protocol::Http, name: None } } else { Opening::UNKNOWN })
}

/// `None` if more bytes may tell.
pub fn sniff(bytes: &[u8]) -> Option<Opening> {
    if *bytes.first()? == TLS_HANDSHAKE { server_name(bytes) } else { host_header(bytes) }
}

fn server_name(mut bytes: &[u8]) -> Option<Opening> {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        let Some(accepted) = acceptor.read_tls(&mut bytes).ok().and_then(|_| acceptor.accept().ok()) else {
            return Some(Opening::UNKNOWN);
        };
        if let Some(hello) = accepted.as_ref().map(|accepted| accepted.client_hello()) {
            let is_http =
                hello.alpn().is_none_or(|mut offered| offered.any(|one| one == HTTP1 || one == HTTP2));
            let protocol = if is_http { Protocol::Https } else { Protocol::Other };
            return Some(Opening { protocol, name: hello.server_name().and_then(Name::parse) });
        }
    }
    None
}

fn host_header(bytes: &[u8]) -> Option<Opening> {
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Complete(_)) => {}
        Ok(httparse::Status::Partial) => return None,
        Err(_) => return Some(Opening::UNKNOWN),
    }
    // A second `Host`, or a target with an authority, could make the server see another name than we do.
    let is_plain = request.path.is_some_and(|target| target.starts_with('/') || target == "*");
    let mut hosts = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    let (Some(host), None, true) = (hosts.next(), hosts.next(), is_plain) else {
        return Some(Opening::UNKNOWN);
    };
    let without_port = |host| match str::split_once(host, ':') {
        Some((name, port)) => port.parse::<u16>().is_ok().then_some(name),
        None => Some(host),
    };
    let name = str::from_utf8(host.value).ok().and_then(without_port).and_then(Name::parse);
    Some(Opening { protocol: Protocol::Http, name })
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::fuzz::client_hello;

    #[test]
    fn finds_the_name_once_it_has_all_arrived() {
        for (protocol, bytes) in [
            (Protocol::Https, client_hello("A.test", 30)),
            (Protocol::Http, b"GET / HTTP/1.1\r\nhOST: a.TEST:8080\r\n\r\n".to_vec()),
        ] {
            assert_eq!(sniff(&bytes), Some(Opening { protocol, name: Name::parse("a.test") }));
            assert!((0..bytes.len()).all(|len| sniff(&bytes[..len]).is_none()));
        }
    }

    #[test]
    fn an_absent_or_ambiguous_name_is_none() {
        for bytes in [
            &client_hello("192.0.2.1", 30)[..],
            b"SSH-2.0-OpenSSH\r\n",
            b"GET / HTTP/1.0\r\n\r\n",
            b"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
            b"GET / HTTP/1.1\r\nHost: a.test:x@b.test\r\n\r\n",
            b"GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
            b"CONNECT b.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n",
        ] {
            assert_eq!(sniff(bytes).unwrap().name, None);
        }
    }

    #[tokio::test]
    async fn an_opening_may_not_be_endless_or_come_in_endless_pieces() {
        for (piece, padding, is_taken) in
            [(1, 100, true), (1, 300, false), (536, 30_000, true), (536, 70_000, false)]
        {
            let (mut guest, mut gate) = tokio::io::duplex(piece);
            let opening = format!("GET / HTTP/1.1\r\nhost: a.test\r\npad: {}\r\n\r\n", "x".repeat(padding));
            tokio::spawn(async move { guest.write_all(opening.as_bytes()).await });
            let name = read_opening(&mut gate, &mut Vec::new()).await.unwrap().name;
            assert_eq!(name.is_some(), is_taken, "{padding} in pieces of {piece}");
        }
    }
}
