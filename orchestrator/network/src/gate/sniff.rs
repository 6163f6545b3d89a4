//! Finding the name that a client asks for, in the first bytes of a TLS or HTTP connection.

use rustls::server::Acceptor;

use crate::policy::Name;

const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Debug, PartialEq, Eq)]
pub enum Sniffed {
    Named(Name),
    /// More bytes may tell.
    Incomplete,
    Nameless,
}

pub fn sniff(opening: &[u8]) -> Sniffed {
    match opening.first() {
        None => Sniffed::Incomplete,
        Some(&TLS_HANDSHAKE) => server_name(opening),
        Some(_) => host_header(opening),
    }
}

fn server_name(mut opening: &[u8]) -> Sniffed {
    let mut acceptor = Acceptor::default();
    while !opening.is_empty() {
        match acceptor.read_tls(&mut opening).ok().and_then(|_| acceptor.accept().ok()) {
            Some(Some(accepted)) => return named(accepted.client_hello().server_name()),
            Some(None) => {}
            None => return Sniffed::Nameless,
        }
    }
    Sniffed::Incomplete
}

fn host_header(opening: &[u8]) -> Sniffed {
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(opening) {
        Ok(httparse::Status::Complete(_)) => {}
        Ok(httparse::Status::Partial) => return Sniffed::Incomplete,
        Err(_) => return Sniffed::Nameless,
    }
    // A second `Host`, or a target with an authority, could make the server see another name than we do.
    let is_plain = request.path.is_some_and(|target| target.starts_with('/') || target == "*");
    let mut hosts = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    let (Some(host), None, true) = (hosts.next(), hosts.next(), is_plain) else { return Sniffed::Nameless };
    let without_port = |host| match str::split_once(host, ':') {
        Some((name, port)) => port.parse::<u16>().is_ok().then_some(name),
        None => Some(host),
    };
    named(str::from_utf8(host.value).ok().and_then(without_port))
}

fn named(name: Option<&str>) -> Sniffed {
    name.and_then(Name::parse).map_or(Sniffed::Nameless, Sniffed::Named)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::client_hello;

    #[test]
    fn finds_the_name_once_it_has_all_arrived() {
        for opening in [client_hello("A.test", 30), b"GET / HTTP/1.1\r\nhOST: a.TEST:8080\r\n\r\n".to_vec()] {
            assert_eq!(sniff(&opening), named(Some("a.test")));
            assert!((0..opening.len()).all(|len| sniff(&opening[..len]) == Sniffed::Incomplete));
        }
    }

    #[test]
    fn an_absent_or_ambiguous_name_is_none() {
        for opening in [
            &client_hello("192.0.2.1", 30)[..],
            b"SSH-2.0-OpenSSH\r\n",
            b"GET / HTTP/1.0\r\n\r\n",
            b"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
            b"GET / HTTP/1.1\r\nHost: a.test:x@b.test\r\n\r\n",
            b"GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
            b"CONNECT b.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n",
        ] {
            assert_eq!(sniff(opening), Sniffed::Nameless);
        }
    }
}
