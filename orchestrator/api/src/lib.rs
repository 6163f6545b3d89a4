//! The E2B API, AgentENV's additions to it, and the proxy into sandboxes.
//!
//! Every listener serves both: a request that names a sandbox by its host name or its headers goes to
//! that guest, and any other to the API. The SDKs retry 429, 502, 503 and 504, so the API never answers
//! with one of those after a side effect.
//!
//! What a gateway needs in order to look like a node is public.

mod body;
mod budget;
mod error;
mod extract;
mod fields;
mod history;
mod host_info;
mod idempotency;
mod keys;
mod listen;
mod paging;
mod proxy;
mod recents;
mod routes;
mod tls;
mod trace;

use std::path::PathBuf;
use std::sync::Arc;

use aenv_build::Builder;
use aenv_catalog::EgressRecords;
use aenv_cluster::wire::{RELAY, Relay};
use aenv_sandbox::{Node, Seconds};
use aenv_types::Secret;
use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{Extensions, HeaderMap, Method};
use axum::response::{IntoResponse, Response};
use tower_service::Service;

pub use body::read_body;
pub use budget::Budget;
pub use error::{ApiError, ApiResult};
pub use extract::{Query, authority, parse_json, parse_request};
pub use history::Interval;
pub use keys::{Key, Keys};
pub use listen::{Client, Front, GatewayTls, bind, serve};
pub use paging::Paging;
pub use proxy::{Refusal, Route, pass_upgrade, route, strip_hop_by_hop};
pub use recents::affinity;
pub use routes::{
    KeyInfo, KeyRequest, OPEN_METRICS, content_refusal, named_image, volume_token, wrong_volume_token,
};
pub use tls::{Tls, TlsError};
pub use trace::traced;

/// How the API behaves.
#[derive(Clone, Debug)]
pub struct Config {
    /// The node's data directory, whose file system `/nodes` reports.
    pub data_dir: PathBuf,
    /// Domains whose subdomains `{port}-{id}` lead here; clients are told the first.
    pub domains: Vec<String>,
    /// Whether a lifetime's end pauses, for requests that do not say; if absent, their route decides.
    pub pause_on_timeout: Option<bool>,
    /// The longest lifetime that one request may ask for.
    pub max_timeout: Option<Seconds>,
    /// How long a sandbox with `autoResume` may be idle before it is paused, unless its request says.
    pub idle_timeout: Option<Seconds>,
    /// The key of a create's `metadata` whose value names the image to start from.
    pub image_metadata_key: Option<String>,
    /// The node's name.
    pub node_id: String,
    /// Its cluster's name.
    pub cluster_id: String,
}

/// What all handlers share.
struct Context {
    node: Node,
    builder: Builder,
    egress: Arc<EgressRecords>,
    /// Signs the links for uploads.
    upload_key: Secret,
    keys: Keys,
    config: Config,
    instance_id: String,
    replays: idempotency::Replays,
    scan_budget: proxy::ScanBudget,
    cpu_meter: host_info::CpuMeter,
    recents: recents::Recents,
    history: history::History,
}

impl Context {
    /// Whether a request carries a live API key, or did when it reached its gateway.
    fn admits(&self, headers: &HeaderMap, extensions: &Extensions) -> bool {
        extensions.get::<Relay>().map_or_else(|| self.keys.admit(headers), |relay| relay.is_admitted)
    }
}

/// The node's HTTP service.
#[derive(Clone)]
pub struct Api {
    context: Arc<Context>,
    router: Router,
}

impl Api {
    /// The service for `node`.
    pub fn new(node: Node, builder: Builder, egress: Arc<EgressRecords>, keys: Keys, config: Config) -> Api {
        let context = Arc::new(Context {
            node,
            builder,
            egress,
            upload_key: Secret::generate(),
            keys,
            config,
            instance_id: aenv_types::new_id(),
            replays: Default::default(),
            scan_budget: Default::default(),
            cpu_meter: Default::default(),
            recents: Default::default(),
            history: Default::default(),
        });
        tokio::spawn(history::record(Arc::downgrade(&context)));
        Api { router: routes::router(context.clone()), context }
    }
}

impl Front for Api {
    fn health(&self) -> Response {
        routes::health_of(&self.context).into_response()
    }

    async fn handle(mut self, mut request: Request, mut client: Client) -> Response {
        if let Some(relay) = request.headers_mut().remove(RELAY).filter(|_| client.is_gateway) {
            let Ok(relay) = serde_json::from_slice::<Relay>(relay.as_bytes()) else {
                return ApiError::invalid("the gateway's header cannot be read").into_response();
            };
            (client.address, client.is_tls) = (relay.client.unwrap_or(client.address), relay.is_tls);
            request.extensions_mut().insert(relay);
        }
        match proxy::route(&self.context.config.domains, request.uri(), request.headers()) {
            Ok(Some(route)) => proxy::forward(&self.context, route, request, client).await,
            Ok(None)
                if request.method() == Method::GET
                    && let Some(page) = aenv_console::page(request.uri().path()) =>
            {
                page.map(Body::from)
            }
            Ok(None) => {
                request.extensions_mut().insert(client);
                self.router.call(request).await.into_response()
            }
            Err(error) => error.into_response(),
        }
    }
}
