//! HTTP to one repository of a registry, and to its mirrors.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, SystemTime};

use aenv_common::lock;
use serde_json::Value;
use ureq::http::{Method, Request, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use super::digest::Digest;
use super::reference::{DOCKER_HUB, Reference, canonical_host};
use super::settings::{Credentials, Registries, lists};
use crate::error::{Error, Result, invalid};

const ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A registry that asks for a longer wait is given up on.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// For each stage of an exchange. A download that takes longer is taken up again where it was.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;
const MAX_ANSWER_BYTES: u64 = 64 << 10;
/// A push has a second more for so many bytes.
const SLOWEST_PUSH: u64 = 64 << 10;

type Response = ureq::http::Response<Body>;

static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    #[expect(deprecated, reason = "the provider with post-quantum algorithms is a large C build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls =
        TlsConfig::builder().root_certs(RootCerts::from(roots)).unversioned_rustls_crypto_provider(provider);
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent("aenv")
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(TIMEOUT))
        .timeout_connect(Some(TIMEOUT))
        .timeout_send_request(Some(TIMEOUT))
        .timeout_recv_response(Some(TIMEOUT))
        .timeout_recv_body(Some(TIMEOUT))
        .max_idle_connections(64)
        .max_idle_connections_per_host(16)
        .build()
        .into()
});

#[derive(Clone, Copy)]
pub enum Payload<'a> {
    Bytes(&'a [u8]),
    File(&'a File),
}

/// One request. Its target is a path within the repository, or a location that the registry gave.
pub struct Call<'a> {
    pub method: Method,
    pub target: &'a str,
    pub header: Option<(&'a str, &'a str)>,
    pub payload: Option<Payload<'a>>,
}

impl<'a> Call<'a> {
    pub fn get(target: &'a str, header: Option<(&'a str, &'a str)>) -> Self {
        Self { method: Method::GET, target, header, payload: None }
    }

    /// Follows redirects, never from TLS to plain HTTP. Only the server of `home` gets the authorization,
    /// and only its challenges are passed on: answering another's would send that one the account.
    fn send(&self, mut url: Url, home: &Url, authorization: Option<&str>) -> Result<Response, ureq::Error> {
        for _ in 0..=MAX_REDIRECTS {
            let is_home = url.origin() == home.origin();
            let mut response =
                self.send_once(&url, authorization.filter(|_| is_home), home.scheme() == "https")?;
            let location = header(&response, "location").and_then(|location| url.join(location).ok());
            if let Some(next) = location.clone().filter(|_| response.status().is_redirection()) {
                url = next;
                continue;
            }
            if !is_home {
                response.headers_mut().remove("www-authenticate");
            }
            response.extensions_mut().insert(location);
            return Ok(response);
        }
        Err(ureq::Error::TooManyRedirects)
    }

    fn send_once(
        &self,
        url: &Url,
        authorization: Option<&str>,
        needs_tls: bool,
    ) -> Result<Response, ureq::Error> {
        let mut request = Request::builder().method(self.method.clone()).uri(url.as_str());
        for (name, value) in
            self.header.into_iter().chain(authorization.map(|value| ("authorization", value)))
        {
            request = request.header(name, value);
        }
        fn run(
            request: Request<impl ureq::AsSendBody>,
            needs_tls: bool,
            bytes: u64,
        ) -> Result<Response, ureq::Error> {
            let time_limit = Some(TIMEOUT + Duration::from_secs(bytes / SLOWEST_PUSH));
            AGENT.run(
                AGENT.configure_request(request).https_only(needs_tls).timeout_send_body(time_limit).build(),
            )
        }
        match self.payload {
            None => run(request.body(())?, needs_tls, 0),
            Some(Payload::Bytes(bytes)) => run(request.body(bytes)?, needs_tls, bytes.len() as u64),
            Some(Payload::File(mut file)) => {
                file.rewind()?;
                run(request.body(file)?, needs_tls, file.metadata()?.len())
            }
        }
    }
}

/// An error, and how long the registry asked us to wait.
struct Failure(Error, Duration);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error, Duration::ZERO)
    }
}

struct Endpoint {
    host: String,
    is_plain: bool,
    /// The client's own, in place of the node's.
    credentials: Option<Credentials>,
    authorization: Mutex<Option<String>>,
}

pub struct Repository {
    pub host: String,
    pub name: String,
    settings: Registries,
    is_writable: bool,
    /// The mirrors, and then the registry itself.
    endpoints: Vec<Endpoint>,
}

impl Repository {
    pub fn new(
        settings: &Registries,
        Reference { host, name, .. }: &Reference,
        credentials: Option<Credentials>,
        is_writable: bool,
    ) -> Result<Self> {
        if !settings.allowed.is_empty() && !lists(&settings.allowed, host) {
            return Err(Error::Denied(format!("{host} is not among this node's allowed registries")));
        }
        let endpoint = |host: String, credentials| Endpoint {
            is_plain: lists(&settings.insecure, &host),
            host,
            credentials,
            authorization: Mutex::default(),
        };
        let mirrors = settings.mirrors.iter().filter(|(of, _)| !is_writable && canonical_host(of) == *host);
        let mut endpoints: Vec<_> =
            mirrors.map(|(_, mirror)| endpoint(canonical_host(mirror), None)).collect();
        endpoints.push(endpoint(host.clone(), credentials));
        Ok(Self {
            host: host.clone(),
            name: name.clone(),
            settings: settings.clone(),
            is_writable,
            endpoints,
        })
    }

    /// A successful response. What may pass is tried again, a few times.
    pub fn call(&self, call: &Call) -> Result<Response> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            match self.call_each(call) {
                Err(Failure(Error::Unavailable(_), asked))
                    if attempts < ATTEMPTS && asked <= LONGEST_PAUSE =>
                {
                    std::thread::sleep(asked.max(FIRST_PAUSE * (1 << (attempts - 1))));
                }
                outcome => return outcome.map_err(|Failure(error, _)| error),
            }
        }
    }

    /// Only the registry itself can say that there is no such image.
    fn call_each(&self, call: &Call) -> Result<Response, Failure> {
        let (mut outcome, mut wait) = (Err(invalid("there is no registry").into()), Duration::ZERO);
        for endpoint in &self.endpoints {
            outcome = self.call_once(endpoint, call);
            let Err(Failure(_, asked)) = &mut outcome else { break };
            wait = wait.max(*asked);
            *asked = wait;
        }
        outcome
    }

    fn call_once(&self, endpoint: &Endpoint, call: &Call) -> Result<Response, Failure> {
        let host = if endpoint.host == DOCKER_HUB { "registry-1.docker.io" } else { &endpoint.host };
        let scheme = if endpoint.is_plain { "http" } else { "https" };
        let home = parse_url(&format!("{scheme}://{host}/v2/{}/", self.name))?;
        // A digest's colon would make a path read as a URL.
        let is_location = call.target.contains("://");
        let url =
            parse_url(&if is_location { call.target.to_owned() } else { format!("{home}{}", call.target) })?;
        let authorization = || lock(&endpoint.authorization);
        let send = || {
            let authorization = authorization().clone();
            call.send(url.clone(), &home, authorization.as_deref())
                .map_err(|error| endpoint.unreachable(&error))
        };
        let was_authorized = authorization().is_some();
        let mut response = send()?;
        // ECR answers 403, with no challenge, to a token that has expired.
        if was_authorized && response.status() == StatusCode::FORBIDDEN {
            *authorization() = None;
            response = call.send(url.clone(), &home, None).map_err(|error| endpoint.unreachable(&error))?;
        }
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(challenge) = header(&response, "www-authenticate")
            && let Some(answer) = self.authorize(endpoint, challenge)?
        {
            *authorization() = Some(answer);
            response = send()?;
        }
        self.successful(endpoint, response)
    }

    fn authorize(&self, endpoint: &Endpoint, challenge: &str) -> Result<Option<String>, Failure> {
        let account = match &endpoint.credentials {
            Some(credentials) => Some(credentials.clone()),
            None => self.settings.credentials(&endpoint.host)?,
        };
        let basic = account.as_ref().map(Credentials::header);
        let is_bearer = challenge.get(..6).is_some_and(|scheme| scheme.eq_ignore_ascii_case("bearer"));
        let parameter = |name: &str| challenge.split_once(&format!("{name}=\""))?.1.split('"').next();
        let Some(realm) = parameter("realm").filter(|_| is_bearer) else { return Ok(basic) };
        let scope =
            format!("repository:{}:{}", self.name, if self.is_writable { "pull,push" } else { "pull" });
        let mut url = parse_url(realm)?;
        if !endpoint.is_plain && url.scheme() != "https" {
            return Err(Error::Denied(format!("{} gives out its tokens without TLS", endpoint.host)).into());
        }
        let wanted =
            parameter("service").map(|service| ("service", service)).into_iter().chain([("scope", &*scope)]);
        let response = match account.as_ref().and_then(Credentials::identity_token) {
            // A redirect would take the token in the body along, so none is followed.
            Some(token) => {
                let grant =
                    [("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "aenv")];
                let form = url::form_urlencoded::Serializer::new(String::new())
                    .extend_pairs(wanted.chain(grant))
                    .finish();
                let header = Some(("content-type", "application/x-www-form-urlencoded"));
                let payload = Some(Payload::Bytes(form.as_bytes()));
                Call { method: Method::POST, target: "", header, payload }.send_once(
                    &url,
                    None,
                    !endpoint.is_plain,
                )
            }
            None => {
                url.query_pairs_mut().extend_pairs(wanted);
                Call::get("", None).send(url.clone(), &url, basic.as_deref())
            }
        };
        let answer =
            short_json(self.successful(endpoint, response.map_err(|error| endpoint.unreachable(&error))?)?);
        Ok(answer["token"]
            .as_str()
            .or(answer["access_token"].as_str())
            .map(|token| format!("Bearer {token}")))
    }

    fn successful(&self, endpoint: &Endpoint, response: Response) -> Result<Response, Failure> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let wait = header(&response, "retry-after").and_then(|text| match text.trim().parse() {
            Ok(seconds) => Some(Duration::from_secs(seconds)),
            Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok(),
        });
        // Only a registry's own kind of error is quoted, so that no other server can be read through us.
        let answer = short_json(response);
        let said = |field: &str| answer["errors"][0][field].as_str().filter(|text| !text.is_empty());
        let reason = said("message").or(said("code")).map(|reason| format!(": {reason:.300}"));
        let message =
            format!("{} answered {status} for {}{}", endpoint.host, self.name, reason.unwrap_or_default());
        let error = match status.as_u16() {
            401 | 403 => Error::Denied(format!("{message}; the image does not exist, or needs credentials")),
            404 => Error::NotFound(message),
            408 | 429 | 500.. => Error::Unavailable(message),
            _ => Error::Invalid(message),
        };
        Err(Failure(error, wait.unwrap_or_default()))
    }
}

impl Endpoint {
    fn unreachable(&self, error: &ureq::Error) -> Error {
        let message = format!("cannot reach {}: {error}", self.host);
        match error {
            ureq::Error::Io(error) if error.kind() == io::ErrorKind::InvalidData => {
                Error::Denied(format!("{message}; if it has no TLS, the node must list it as insecure"))
            }
            _ => Error::Unavailable(message),
        }
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Where a successful response points to.
pub fn location(response: &Response) -> Option<Url> {
    response.extensions().get().cloned().flatten()
}

fn parse_url(text: &str) -> Result<Url> {
    Url::parse(text).map_err(|error| invalid(format!("{text:.300?} is not a URL: {error}")))
}

fn short_json(response: Response) -> Value {
    serde_json::from_reader(response.into_body().into_reader().take(MAX_ANSWER_BYTES)).unwrap_or_default()
}

/// A blob from its start. A connection that breaks is taken up again where it was.
pub struct Download {
    repository: Arc<Repository>,
    target: String,
    remaining: Range<u64>,
    body: Option<ureq::BodyReader<'static>>,
}

impl Download {
    pub fn new(repository: Arc<Repository>, digest: &Digest, size: u64) -> Self {
        Self { repository, target: format!("blobs/{digest}"), remaining: 0..size, body: None }
    }

    fn connect(&self) -> Result<ureq::BodyReader<'static>> {
        let range = format!("bytes={}-", self.remaining.start);
        let header = (self.remaining.start > 0).then_some(("range", range.as_str()));
        let response = self.repository.call(&Call::get(&self.target, header))?;
        let repeated =
            if response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { self.remaining.start };
        let mut body = response.into_body().into_reader();
        // If this fails, so does the next read.
        let _ = io::copy(&mut (&mut body).take(repeated), &mut io::sink());
        Ok(body)
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.remaining.end - self.remaining.start).min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        for _ in 0..ATTEMPTS {
            let mut body = self.body.take().map_or_else(|| self.connect(), Ok)?;
            if let Ok(len @ 1..) = body.read(&mut buffer[..wanted]) {
                self.remaining.start += len as u64;
                self.body = Some(body);
                return Ok(len);
            }
        }
        let Self { repository, target, remaining, .. } = self;
        Err(Error::Unavailable(format!(
            "{} breaks off {target} at byte {}",
            repository.host, remaining.start
        ))
        .into())
    }
}

/// A blob that is read by ranges.
pub struct RemoteBlob {
    repository: Repository,
    target: String,
}

impl RemoteBlob {
    /// How the origin of a [`Layer`](super::Layer) begins.
    pub const SCHEME: &str = "oci://";

    /// Finds a layer by its origin and digest. Nothing is sent yet.
    pub fn open(settings: &Registries, origin: &str, digest: &str) -> Result<Self> {
        let reference = Reference::parse(origin.trim_start_matches(Self::SCHEME), DOCKER_HUB)?;
        let target = format!("blobs/{}", Digest::try_from(digest.to_owned())?);
        Ok(Self { repository: Repository::new(settings, &reference, None, false)?, target })
    }

    /// One attempt to read a range. If the registry asks for a pause, this takes it before it fails.
    pub fn fetch(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let (len, span) =
            (range.end - range.start, format!("bytes={}-{}", range.start, range.end.saturating_sub(1)));
        let response = self.repository.call_each(&Call::get(&self.target, Some(("range", &span))));
        let response = response.map_err(|Failure(error, asked)| {
            std::thread::sleep(asked.min(LONGEST_PAUSE));
            error
        })?;
        if response.status() != StatusCode::PARTIAL_CONTENT && range.start > 0 {
            return Err(Error::Denied(format!("{} does not serve ranges", self.repository.host)));
        }
        let mut bytes = Vec::with_capacity(len as usize);
        // Reading to the end keeps the connection for the next range.
        let read = response.into_body().into_reader().take(len + 1).read_to_end(&mut bytes);
        bytes.truncate(len as usize);
        if read.is_err() || (bytes.len() as u64) < len {
            return Err(Error::Unavailable(format!("{} broke off {}", self.repository.host, self.target)));
        }
        Ok(bytes)
    }
}
