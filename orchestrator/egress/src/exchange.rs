//! One request of a guest's, from its head to the end of its answer.
//!
//! The sandbox's rules are asked for anew each time, so a change holds from the next request on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aenv_common::describe;
use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::sync::{Semaphore, oneshot};

use crate::body::{self, Body, BoxError, Observer};
use crate::broker::{Broker, unexpected};
use crate::cache::{Cache, Share};
use crate::failure::Failure;
use crate::headers;
use crate::protocol::{Answer, Call, Grant, Mode, Outcome, Service, Setup, Source};
use crate::recording::{self, Recorder};
use crate::tls::Connectors;
use crate::upstream::Client;

/// Marks an answer that is the gateway's own.
const ERROR_HEADER: &str = "x-aenv-egress-error";
const MAX_LOGGED_CHARS: usize = 256;
/// The requests that one connection has under way.
pub const MAX_STREAMS: u32 = 128;

/// What all connections share.
pub struct Shared {
    pub setup: Setup,
    pub connectors: Arc<Connectors>,
    pub cache: Cache,
}

/// What one connection's requests share.
pub struct Session {
    pub is_http2: bool,
    /// Whether the guest has sent any.
    pub is_used: AtomicBool,
    origin: Uri,
    mode: Mode,
    client: Client,
    /// Other sandboxes wait for what this fetches, so it shares no HTTP/2 window with what the guest leaves unread.
    for_cache: Option<(Client, Share)>,
    recordings: Arc<Semaphore>,
    broker: Broker,
    shared: Arc<Shared>,
}

impl Session {
    pub fn new(
        service: Service,
        port: u16,
        is_tls: bool,
        is_http2: bool,
        broker: &Broker,
        shared: Arc<Shared>,
    ) -> Result<Arc<Session>, BoxError> {
        let Service { host, mode, is_cached, guest, .. } = service;
        let origin = match (is_tls, port) {
            (true, 443) => format!("https://{host}"),
            (false, 80) => format!("http://{host}"),
            (true, _) => format!("https://{host}:{port}"),
            (false, _) => format!("http://{host}:{port}"),
        };
        let client = |offers_http2| Client::new(&host, offers_http2, broker, &shared.connectors);
        let (client, for_cache) =
            (client(is_http2), is_cached.then(|| (client(false), shared.cache.share_of(guest))));
        let (origin, broker, is_used) = (origin.parse()?, broker.clone(), AtomicBool::new(false));
        let recordings = Arc::new(Semaphore::new(MAX_STREAMS as usize));
        Ok(Arc::new(Session {
            recordings,
            is_http2,
            is_used,
            origin,
            mode,
            client,
            for_cache,
            broker,
            shared,
        }))
    }

    pub async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        self.is_used.store(true, Ordering::Relaxed);
        let [method, path] = [request.method().as_str(), request.uri().path()]
            .map(|text| format!("{text:.MAX_LOGGED_CHARS$}"));
        let grant = match self.broker.call(Call::Begin { method, path }, None).await {
            Ok((Answer::Begun(grant), _)) => grant,
            other => return refusal(&other.err().unwrap_or_else(unexpected)),
        };
        let mut report = Report { outcome: Outcome::of(grant.id), broker: self.broker.clone() };
        let response = match self.pass(request, &grant).await {
            Ok((response, source)) => {
                report.outcome.source = Some(source);
                response
            }
            Err(failure) => {
                report.outcome.error = Some(failure.message.clone());
                refusal(&failure)
            }
        };
        report.outcome.status = Some(response.status().as_u16());
        response.map(|body| body::observed(body, report))
    }

    async fn pass(
        &self,
        request: Request<Incoming>,
        grant: &Grant,
    ) -> Result<(Response<Body>, Source), Failure> {
        let (mut head, body) = request.into_parts();
        let (upgrade, mut body) = (head.extensions.remove::<OnUpgrade>(), body::boxed(body));
        headers::prepare_request(&mut head, &self.origin)?;
        let upgrade = upgrade.filter(|_| head.headers.contains_key(header::UPGRADE));
        if let Mode::Replay(name) = &self.mode {
            return Ok((recording::replay(name, &head, body, &self.broker).await?, Source::Recording));
        }
        let is_bare = hyper::body::Body::is_end_stream(&body) && grant.headers.is_empty();
        let (mut recorder, mut place) = (None, None);
        if self.mode == Mode::Record && upgrade.is_none() {
            place = self.recordings.clone().acquire_owned().await.ok();
            body = recorder.insert(Recorder::new(&mut head, grant)).watch_request(body);
        }
        headers::inject(&mut head.headers, &grant.headers)?;

        let (setup, mut cached) = (&self.shared.setup, None);
        if let Some((client, share)) = self.for_cache.as_ref().filter(|_| is_bare) {
            cached = self.shared.cache.fetch(&head, client, share, setup.timeout).await?;
        }
        let (response, source) = match cached {
            Some(cached) => cached,
            None => (self.ask_server(Request::from_parts(head, body), upgrade).await?, Source::Server),
        };
        match recorder {
            Some(recorder) => {
                Ok((recorder.keep(response, &self.broker, setup.keep_free_bytes, place).await?, source))
            }
            None => Ok((response, source)),
        }
    }

    async fn ask_server(
        &self,
        request: Request<Body>,
        upgrade: Option<OnUpgrade>,
    ) -> Result<Response<Body>, Failure> {
        let (sending, sent) = oneshot::channel();
        let request = request.map(|body| body::observed(body, Sending(Some(sending))));
        let mut response = self.client.send(request, sent, self.shared.setup.timeout).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let guest =
                upgrade.ok_or_else(|| Failure::bad_gateway("the server switched protocols unasked"))?;
            tokio::spawn(join(guest, hyper::upgrade::on(&mut response), self.broker.clone()));
        }
        let (mut head, body) = response.into_parts();
        headers::prepare_response(&mut head);
        Ok(Response::from_parts(head, body::boxed(body)))
    }
}

/// Relays a WebSocket until either side, or the node, ends it.
async fn join(guest: OnUpgrade, server: OnUpgrade, broker: Broker) -> Result<(), BoxError> {
    let relay = async {
        let (guest, server) = tokio::try_join!(guest, server)?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(guest), &mut TokioIo::new(server)).await?;
        Ok(())
    };
    tokio::select! {
        biased;
        () = broker.closed() => Ok(()),
        ended = relay => ended,
    }
}

fn refusal(failure: &Failure) -> Response<Body> {
    let mut response = Response::new(body::whole(format!("aenv: {failure}\n")));
    *response.status_mut() = failure.status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(ERROR_HEADER, HeaderValue::from_static("true"));
    // Package managers show the status line, and not the body.
    if let Ok(reason) = hyper::ext::ReasonPhrase::try_from(format!("aenv: {:.500}", failure.message)) {
        response.extensions_mut().insert(reason);
    }
    response
}

/// Hangs up once a request's body has been sent.
struct Sending(Option<oneshot::Sender<()>>);

impl Observer for Sending {
    fn data(&mut self, _: &Bytes) {}

    fn end(&mut self) {
        self.0 = None;
    }
}

/// Tells the server how a request ended, however it does.
struct Report {
    outcome: Outcome,
    broker: Broker,
}

impl Observer for Report {
    fn data(&mut self, bytes: &Bytes) {
        self.outcome.bytes += bytes.len() as u64;
    }

    fn error(&mut self, error: &BoxError) {
        self.outcome.error = Some(format!("the answer was cut short: {}", describe(&**error)));
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        let error = self.outcome.error.take().map(|error| format!("{error:.0$}", 2 * MAX_LOGGED_CHARS));
        self.broker.tell(Call::End(Outcome { error, ..self.outcome.clone() }));
    }
}
