//! One node, as a gateway sees it: the way to it, and what it last said of itself.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use aenv_api::{ApiError, ApiResult};
use aenv_cluster::wire::{RELAY, Status, connector};
use aenv_cluster::{ClusterSecret, Registration, Tag};
use aenv_common::{describe, lock};
use axum::http::{Method, Request, StatusCode};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::call::{Answer, Call};
use crate::replay::Reader;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const POLL_TIMEOUT: Duration = Duration::from_secs(5);
/// A node without a lease that stays silent for this long is left alone until it has one again.
const LAST_HOPE: Duration = Duration::from_secs(60);

/// Whether a node is there.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Presence {
    pub has_lease: bool,
    /// A node that is cut off from etcd alone still serves its sandboxes.
    pub answers: bool,
}

impl Presence {
    pub fn is_up(self) -> bool {
        self.has_lease || self.answers
    }
}

/// A node's last status.
#[derive(Default)]
pub struct Report {
    pub status: Status,
    pub cached: HashSet<u64>,
    /// The guests that this gateway has sent there since.
    pub placed: AtomicU64,
}

pub struct Remote {
    pub tag: Tag,
    registration: Mutex<Registration>,
    pub presence: watch::Sender<Presence>,
    report: Mutex<Arc<Report>>,
    client: Client<HttpsConnector<HttpConnector>, Reader>,
}

/// A request got no answer.
pub struct Silence {
    /// Whether the node cannot have seen it.
    pub is_unsent: bool,
    pub error: ApiError,
}

impl From<Silence> for ApiError {
    fn from(silence: Silence) -> ApiError {
        silence.error
    }
}

impl Report {
    pub fn room(&self) -> u64 {
        self.status.room.saturating_sub(self.placed.load(Ordering::Relaxed))
    }
}

impl Remote {
    pub fn new(tag: Tag, registration: Registration, secret: &ClusterSecret) -> Remote {
        let https = HttpsConnectorBuilder::new().with_tls_config(secret.client()).https_only();
        let https = match ClusterSecret::server_name(tag).try_into() {
            Ok(name) => https.with_server_name_resolver(FixedServerNameResolver::new(name)),
            Err(_) => https,
        };
        let mut client = Client::builder(TokioExecutor::new());
        let client =
            client.pool_timer(TokioTimer::new()).build(https.enable_http1().wrap_connector(connector()));
        Remote {
            tag,
            registration: Mutex::new(registration),
            presence: Default::default(),
            report: Default::default(),
            client,
        }
    }

    pub fn name(&self) -> String {
        lock(&self.registration).name.clone()
    }

    pub fn move_to(&self, registration: Registration) {
        *lock(&self.registration) = registration;
    }

    pub fn is_up(&self) -> bool {
        self.presence.borrow().is_up()
    }

    /// Whether it can be given something to own.
    pub fn is_taking(&self) -> bool {
        *self.presence.borrow() == Presence { has_lease: true, answers: true }
            && !self.report().status.is_draining
    }

    pub fn report(&self) -> Arc<Report> {
        lock(&self.report).clone()
    }

    /// Sends a request, and waits for its answer's head for as long as the node is up.
    pub async fn send(&self, call: &Call) -> Result<Answer, Silence> {
        let mut presence = self.presence.subscribe();
        tokio::select! {
            biased;
            _ = presence.wait_for(|presence| !presence.is_up()) => Err(self.silence(call, false, "it is gone")),
            answer = self.exchange(call) => answer,
        }
    }

    /// The JSON of a request's success.
    pub async fn ask<T: DeserializeOwned>(&self, call: &Call) -> ApiResult<T> {
        self.send(call).await?.json().await
    }

    /// Has a request carried out.
    pub async fn tell(&self, call: &Call) -> ApiResult<()> {
        self.send(call).await?.bytes().await.map(drop)
    }

    async fn exchange(&self, call: &Call) -> Result<Answer, Silence> {
        let body =
            call.body.rewind().ok_or_else(|| self.silence(call, true, "the body cannot be sent twice"))?;
        let uri = format!("https://{}{}", lock(&self.registration).address, call.target);
        let relay = serde_json::to_vec(&call.relay).unwrap_or_default();
        let request = Request::builder().method(&call.method).uri(uri).header(RELAY, relay).body(body);
        let mut request = request
            .map_err(|error| Silence { is_unsent: false, error: ApiError::invalid(error.to_string()) })?;
        request.headers_mut().extend(call.headers.clone());
        let response = self.client.request(request).await;
        response.map(Answer::new).map_err(|error| self.silence(call, error.is_connect(), &describe(&error)))
    }

    /// The SDKs retry a 503, so that is only for what can be done twice.
    fn silence(&self, call: &Call, is_unsent: bool, cause: &str) -> Silence {
        let message = format!("node {} did not answer: {cause}", self.name());
        let error = match is_unsent || matches!(call.method, Method::GET | Method::DELETE) {
            true => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message),
            false => ApiError::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                message + "; it may have done what was asked",
            ),
        };
        Silence { is_unsent, error }
    }

    /// Asks the node how it is.
    pub async fn poll(&self) {
        let ask = async { self.exchange(&Call::get("/cluster/status")).await?.json::<Status>().await };
        let answer =
            timeout(POLL_TIMEOUT, ask).await.unwrap_or_else(|_| Err(ApiError::invalid("it is silent")));
        let answers = answer.is_ok();
        match answer {
            Ok(mut status) => {
                let cached = status.cached.drain(..).collect();
                *lock(&self.report) = Arc::new(Report { status, cached, placed: AtomicU64::new(0) });
            }
            Err(error) if self.presence.borrow().answers => {
                tracing::warn!(node = self.name(), "{}", error.message)
            }
            Err(error) => tracing::debug!(node = self.name(), "{}", error.message),
        }
        self.presence
            .send_if_modified(|presence| std::mem::replace(&mut presence.answers, answers) != answers);
    }

    pub async fn keep_polling(this: Weak<Remote>) {
        let mut last_up = Instant::now();
        while let Some(remote) = this.upgrade() {
            remote.poll().await;
            let mut presence = remote.presence.subscribe();
            if remote.is_up() {
                last_up = Instant::now();
            }
            drop(remote);
            if last_up.elapsed() > LAST_HOPE {
                let _ = presence.wait_for(|presence| presence.has_lease).await;
            } else {
                // A node that has just got its lease is asked at once.
                let _ = timeout(POLL_INTERVAL, presence.changed()).await;
            }
        }
    }
}
