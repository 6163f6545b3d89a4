//! Clients that send too much, too slowly or nothing, against a listener on loopback with short timeouts.

use futures_util::TryStreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use super::*;
use crate::body::{read_within, unstalled};

const SOON: Duration = Duration::from_millis(100);
const PATIENT: Limits =
    Limits { connections: 100, idle: IDLE_TIMEOUT, handshake: IDLE_TIMEOUT, leftover: SOON };
const GET: &str = "GET / HTTP/1.1\r\nconnection: close\r\n\r\n";

/// Takes bodies as the API's routes do.
#[derive(Clone)]
struct Sink;

impl Front for Sink {
    async fn handle(self, mut request: Request<Body>, _: Client) -> Response {
        match request.uri().path() {
            "/hurried" => read_within(request.into_body(), SOON).await.into_response(),
            "/upload" => {
                let outcome = unstalled(request.into_body(), SOON).try_for_each(async |_| Ok(())).await;
                outcome.map_err(|error| ApiError::invalid(error.to_string())).into_response()
            }
            "/refused" => StatusCode::UNAUTHORIZED.into_response(),
            "/socket" => {
                let upgrade = hyper::upgrade::on(&mut request);
                tokio::spawn(async { TokioIo::new(upgrade.await.unwrap()).read_u8().await });
                StatusCode::SWITCHING_PROTOCOLS.into_response()
            }
            _ => crate::read_body(request.into_body()).await.into_response(),
        }
    }

    fn health(&self) -> Response {
        StatusCode::NO_CONTENT.into_response()
    }
}

fn capped(test: impl Future<Output = ()>) {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    aenv_test_support::cap::capped(32, || runtime().block_on(test));
}

/// The gateway TLS makes it take TLS too.
fn listen(limits: Limits) -> SocketAddr {
    let listener = bind(([127, 0, 0, 1], 0).into()).unwrap();
    let gateway_tls = GatewayTls::new(&ClusterSecret::new(&"s".repeat(64)).unwrap(), "0000".parse().unwrap());
    let address = listener.local_addr().unwrap();
    tokio::spawn(serve_within(limits, listener, Sink, None, Some(gateway_tls)));
    address
}

async fn send(address: SocketAddr, start: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(start.as_bytes()).await.unwrap();
    stream
}

/// All that the server says before it closes, to a client that sends `start` and then `more` for ever.
async fn answer(address: SocketAddr, start: &str, more: &str, pause: Duration) -> String {
    let (mut stream, mut answer) = (send(address, start).await, Vec::new());
    let (mut reader, mut writer) = stream.split();
    let writing = async {
        while !more.is_empty() && writer.write_all(more.as_bytes()).await.is_ok() {
            sleep(pause).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        // A reset is as good an end as any.
        _ = reader.read_to_end(&mut answer) => String::from_utf8_lossy(&answer).into(),
        never = writing => never,
    }
}

#[test]
fn a_huge_head_or_body_is_refused_without_being_read() {
    capped(async {
        let (address, filling) = (listen(PATIENT), "a".repeat(0x4000));
        let too_large = r#"{"code":413,"message":"the body is over 1048576 bytes"}"#;
        for (start, more, expected) in [
            ("POST / HTTP/1.1\r\ncontent-length: 1000000000000\r\n\r\n", String::new(), too_large),
            (
                "POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n",
                format!("4000\r\n{filling}\r\n"),
                too_large,
            ),
            ("POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n", "1\r\na\r\n".repeat(10_000), too_large),
            (
                &format!("GET / HTTP/1.1\r\nlong: {}\r\n\r\n", filling.repeat(4)),
                String::new(),
                "HTTP/1.1 431",
            ),
            ("GET /", filling.clone(), "HTTP/1.1 431"),
            ("GET / HTTP/1.1\r\n", "a: b\r\n".repeat(101), "HTTP/1.1 431"),
        ] {
            let answer = answer(address, start, &more, Duration::ZERO).await;
            assert!(answer.contains(expected), "{start:.60}: {answer}");
        }
        assert!(answer(address, GET, "", SOON).await.starts_with("HTTP/1.1 200"));
    });
}

#[test]
fn a_slow_or_silent_body_is_refused() {
    capped(async {
        let address = listen(PATIENT);
        let late = r#"{"code":408,"message":"the body did not arrive within 100ms"}"#;
        for (path, more, expected) in [
            ("/hurried", "", late),
            ("/hurried", " ", late),
            ("/upload", "", "nothing of the upload arrived for 100ms"),
        ] {
            let start = format!("PUT {path} HTTP/1.1\r\ncontent-length: 1000000\r\n\r\nsome");
            let answer = answer(address, &start, more, SOON / 10).await;
            assert!(answer.contains(expected), "{path}: {answer}");
        }
    });
}

#[test]
fn a_refusal_before_the_body_keeps_the_connection_or_says_that_it_closes() {
    capped(async {
        let address = listen(Limits { leftover: IDLE_TIMEOUT, ..PATIENT });
        let mut stream = send(address, "POST /refused HTTP/1.1\r\ncontent-length: 4\r\n\r\n").await;
        stream.read_u8().await.unwrap();
        stream.write_all(format!("late{GET}").as_bytes()).await.unwrap();
        let mut rest = String::new();
        stream.read_to_string(&mut rest).await.unwrap();
        assert!(rest.contains("HTTP/1.1 200"), "{rest}");

        let long = "POST /refused HTTP/1.1\r\ncontent-length: 2000000\r\n\r\n";
        assert!(answer(address, long, "", SOON).await.contains("connection: close"));
    });
}

#[test]
fn a_connection_that_asks_nothing_is_closed() {
    capped(async {
        let address = listen(Limits { idle: SOON, ..PATIENT });
        for (start, more) in [("", ""), ("GET / HT", ""), ("GET / HTTP/1.1\r\nslow: ", "a")] {
            assert_eq!(answer(address, start, more, SOON / 10).await, "", "{start}");
        }
        assert!(answer(address, "GET / HTTP/1.1\r\n\r\n", "", SOON).await.starts_with("HTTP/1.1 200"));

        // The start of a TLS record of 16 KiB.
        let address = listen(Limits { handshake: SOON, ..PATIENT });
        for more in ["", "\0"] {
            assert_eq!(answer(address, "\x16\x03\x01\x40\0", more, SOON).await, "");
        }

        let (_silent, stream) = tokio::io::duplex(4096);
        let client = Client { address: address.ip(), is_tls: true, is_gateway: false };
        let ended = speak_http(Limits { idle: SOON, ..PATIENT }, stream, true, client, true, Sink).await;
        assert_eq!(ended.unwrap_err().kind(), io::ErrorKind::TimedOut);
    });
}

#[test]
fn connections_past_the_limit_are_turned_away_until_one_closes() {
    capped(async {
        let address = listen(Limits { connections: 2, ..PATIENT });
        let _silent = send(address, "").await;
        let mut socket =
            send(address, "GET /socket HTTP/1.1\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n").await;
        socket.read_u8().await.unwrap();
        for _ in 0..500 {
            let refusal = answer(address, GET, "", SOON).await;
            assert!(
                refusal.ends_with(r#"{"code":503,"message":"the server has its limit of 2 connections"}"#),
                "{refusal}"
            );
        }
        drop(socket);
        while !answer(address, GET, "", SOON).await.starts_with("HTTP/1.1 200") {
            sleep(SOON).await;
        }
    });
}
