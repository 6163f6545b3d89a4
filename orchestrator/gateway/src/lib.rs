//! The gateway: one address for a cluster, which answers as a single node would.
//!
//! It keeps nothing of its own. It follows etcd to know who owns what, and asks each node how it is; both
//! only make it guess well. Nodes decide, and tell it by a [`Hint`](aenv_cluster::wire::Hint) when it has
//! guessed wrong, before anything has happened. Traffic to sandboxes never waits for etcd.

mod call;
mod catalog;
mod create;
mod directory;
mod dispatch;
mod drain;
mod lists;
mod metrics;
mod placement;
mod remote;
mod replay;
mod sandboxes;
mod survey;
mod traffic;
mod volumes;

use std::sync::Arc;

use aenv_api::{Client, Front, Keys};
use aenv_cluster::{ClusterSecret, Etcd};
use axum::body::Body;
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};

use self::directory::Directory;
use self::placement::Placer;
pub use self::placement::Policy;

/// How a gateway is set up.
pub struct Config {
    /// The cluster's etcd.
    pub etcd: Etcd,
    /// What its nodes know it by.
    pub secret: ClusterSecret,
    /// The configured API keys. Those that were issued or revoked come from etcd.
    pub keys: Keys,
    /// Domains whose subdomains `{port}-{id}` lead here; clients are told the first.
    pub domains: Vec<String>,
    /// How nodes are chosen.
    pub policy: Policy,
}

/// The gateway's HTTP service.
#[derive(Clone)]
pub struct Gateway(Arc<Cluster>);

/// What all handlers share.
struct Cluster {
    directory: Arc<Directory>,
    placer: Placer,
    keys: Keys,
    domains: Vec<String>,
    searches: traffic::SearchBudget,
}

impl Gateway {
    /// Waits until etcd has been read once: before that, a revoked key would be taken for a live one.
    pub async fn start(config: Config) -> Gateway {
        let Config { etcd, secret, keys, domains, policy } = config;
        let directory = Directory::open(etcd, secret, keys.clone()).await;
        Gateway(Arc::new(Cluster {
            directory,
            placer: Placer::new(policy),
            keys,
            domains,
            searches: Default::default(),
        }))
    }
}

impl Front for Gateway {
    fn health(&self) -> Response {
        self.0.any_node().map(|_| StatusCode::NO_CONTENT).into_response()
    }

    async fn handle(self, request: Request, client: Client) -> Response {
        match aenv_api::route(&self.0.domains, request.uri(), request.headers()) {
            Ok(Some(route)) => self.0.traffic(route, request, client).await,
            Ok(None)
                if request.method() == Method::GET
                    && let Some(page) = aenv_console::page(request.uri().path()) =>
            {
                page.map(Body::from)
            }
            Ok(None) => {
                let dispatch = async |request| self.dispatch(request, client).await.into_response();
                aenv_api::traced(request, dispatch).await
            }
            Err(error) => error.into_response(),
        }
    }
}
