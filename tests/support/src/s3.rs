//! A real S3 server on loopback, behind a proxy that misbehaves on demand.

use std::io::{self, BufRead, BufReader};
use std::net::Ipv4Addr;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, PoisonError, RwLock};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

/// The server's one key, and its secret.
pub const KEY: (&str, &str) = ("aenv-test", "aenv-test-secret");

/// What the proxy does to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Nothing.
    None,
    /// It answers 503.
    Error,
    /// It answers with this status and body.
    Answer(u16, &'static str),
    /// It closes the connection.
    Absent,
    /// It never answers.
    Silent,
    /// The server acts on it, and the answer is lost.
    LostAnswer,
    /// The answer's body ends half-way.
    ShortBody,
}

/// Is told each request's method and target, and may take its time.
type Rule = Arc<dyn Fn(&str, &str) -> Fault + Send + Sync>;
type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The server and its proxy, which end when this is dropped.
pub struct Server {
    script: Child,
    port: u16,
    rule: Arc<RwLock<Rule>>,
    runtime: Option<Runtime>,
}

impl Server {
    /// Starts an empty one.
    pub fn start() -> io::Result<Self> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/s3/serve");
        let mut script = Command::new(script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let line = script.stdout.take().and_then(|out| BufReader::new(out).lines().next()?.ok());
        let upstream: u16 = (line.and_then(|line| line.split(' ').next()?.parse().ok()))
            .ok_or_else(|| io::Error::other("the S3 server did not start; `make s3-server` installs it"))?;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let port = listener.local_addr()?.port();
        let rule: Arc<RwLock<Rule>> = Arc::new(RwLock::new(Arc::new(|_, _| Fault::None)));
        runtime.spawn(accept(listener, upstream, rule.clone()));
        Ok(Self { script, port, rule, runtime: Some(runtime) })
    }

    /// A repository's URL, for a client to whom this machine's loopback is `host`.
    pub fn url(&self, host: &str, prefix: &str) -> String {
        format!("s3://aenv/{prefix}?endpoint=http://{host}:{}&region=us-east-1", self.port)
    }

    /// Decides the fate of every request from now on.
    pub fn set_rule(&self, rule: impl Fn(&str, &str) -> Fault + Send + Sync + 'static) {
        *self.rule.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(rule);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
        // This closes its standard input.
        let _ = self.script.wait();
    }
}

async fn accept(listener: TcpListener, upstream: u16, rule: Arc<RwLock<Rule>>) {
    while let Ok((client, _)) = listener.accept().await {
        let (rule, _) = (rule.clone(), client.set_nodelay(true));
        let service = hyper::service::service_fn(move |request| {
            relay(request, upstream, rule.read().unwrap_or_else(PoisonError::into_inner).clone())
        });
        tokio::spawn(
            hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(client), service),
        );
    }
}

async fn relay(
    request: Request<Incoming>,
    upstream: u16,
    rule: Rule,
) -> Result<Response<Full<Bytes>>, Failure> {
    let (head, body) = request.into_parts();
    let (body, method, target) =
        (body.collect().await?.to_bytes(), head.method.clone(), head.uri.to_string());
    let fault = tokio::task::spawn_blocking(move || rule(method.as_str(), &target)).await?;
    match fault {
        Fault::Error => {
            return Ok(Response::builder().status(StatusCode::SERVICE_UNAVAILABLE).body("".into())?);
        }
        Fault::Answer(status, body) => return Ok(Response::builder().status(status).body(body.into())?),
        Fault::Absent => return Err("absent".into()),
        Fault::Silent => std::future::pending().await,
        Fault::None | Fault::LostAnswer | Fault::ShortBody => {}
    }
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, upstream)).await?;
    stream.set_nodelay(true)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (mut head, body) =
        sender.send_request(Request::from_parts(head, Full::new(body))).await?.into_parts();
    let mut body = body.collect().await?.to_bytes();
    if fault == Fault::LostAnswer {
        return Err("lost".into());
    }
    if fault == Fault::ShortBody && body.len() > 1 {
        body.truncate(body.len() / 2);
        head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(Response::from_parts(head, Full::new(body)))
}
