//! Servers that speak S3 with a difference, as their makers document it.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener};

use aenv_common::sha256;
use aenv_repo::Backend;
use aenv_s3::S3;

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    /// Google's XML API takes these headers for reads alone.
    IgnoresConditions,
    IgnoresIfMatch,
    /// Alibaba's answer to a condition in a write.
    RefusesConditions,
    /// And to a bucket's name in the path.
    RefusesPathStyle,
}

fn answer(
    dialect: Dialect,
    objects: &mut HashMap<String, Vec<u8>>,
    head: &[String],
    body: Vec<u8>,
) -> (u16, Vec<u8>) {
    let error = |status, code| (status, format!("<Error><Code>{code}</Code></Error>").into_bytes());
    let header = |name| head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    let mut words = head[0].split([' ', '?']);
    let (method, key) = (words.next().unwrap(), words.next().unwrap().to_owned());
    let tag = objects.get(&key).map(|bytes| format!("\"{}\"", sha256(bytes)));
    let is_unmet = header("if-none-match").is_some() && tag.is_some()
        || dialect != Dialect::IgnoresIfMatch
            && header("if-match").is_some_and(|wanted| Some(wanted) != tag.as_deref());
    match (method, dialect) {
        (_, Dialect::RefusesPathStyle) if !header("host").unwrap().starts_with("bucket.") => {
            error(403, "SecondLevelDomainForbidden")
        }
        ("PUT", Dialect::RefusesConditions) if header("if-none-match").or(header("if-match")).is_some() => {
            error(400, "NotImplemented")
        }
        ("PUT", _) if is_unmet && dialect != Dialect::IgnoresConditions => error(412, "PreconditionFailed"),
        ("PUT", _) => {
            objects.insert(key, body);
            (200, Vec::new())
        }
        ("DELETE", _) => {
            objects.remove(&key);
            (204, Vec::new())
        }
        _ => objects.get(&key).map_or(error(404, "NoSuchKey"), |bytes| (200, bytes.clone())),
    }
}

fn bucket(dialect: Dialect, options: &str) -> S3 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url =
        format!("s3://bucket?endpoint=http://s3.test:{}{options}", listener.local_addr().unwrap().port());
    std::thread::spawn(move || {
        let mut objects = HashMap::new();
        for mut client in listener.incoming().flatten() {
            let mut reader = BufReader::new(&client);
            let head = Vec::from_iter(
                reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
            );
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut body = vec![0; length.unwrap_or(0)];
            reader.read_exact(&mut body).unwrap();
            let (status, body) = answer(dialect, &mut objects, &head, body);
            let (tag, length) = (sha256(&body), body.len());
            let head = format!(
                "HTTP/1.1 {status} -\r\netag: \"{tag}\"\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n"
            );
            client.write_all(&[head.into_bytes(), body].concat()).unwrap();
        }
    });
    S3::new(&url).unwrap().with_key("id", "secret").with_address(Ipv4Addr::LOCALHOST.into())
}

#[test]
fn a_server_without_conditional_writes_is_found_out_and_serves_one_node_on_request() {
    for (dialect, word) in [
        (Dialect::IgnoresConditions, "ignores"),
        (Dialect::IgnoresIfMatch, "ignores"),
        (Dialect::RefusesConditions, "refuses"),
    ] {
        let error = bucket(dialect, "").check_conditional_writes().unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(word), "{error}");

        let alone = bucket(dialect, "&conditional-writes=false");
        alone.check_conditional_writes().unwrap();
        assert!(alone.put_if("a", b"one", None).unwrap() && !alone.put_if("a", b"two", None).unwrap());
        assert!(!alone.can_be_shared() && alone.get("a").unwrap().bytes == b"one");
    }
}

#[test]
fn a_server_that_wants_the_bucket_in_the_host_gets_it_there() {
    bucket(Dialect::RefusesPathStyle, "").check_conditional_writes().unwrap();
    bucket(Dialect::RefusesPathStyle, "&path-style=false").put("a", b"one").unwrap();
    assert!(bucket(Dialect::RefusesPathStyle, "&path-style=true").check_conditional_writes().is_err());
}
