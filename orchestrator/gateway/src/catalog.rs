//! Requests about a snapshot, a template or a build.
//!
//! Any node can serve what is stored. Only its maker has a snapshot that is not stored yet, and only its
//! builder knows of a build that is under way; so each name has one node that all gateways choose for it.

use std::sync::Arc;

use aenv_api::{ApiError, ApiResult};
use aenv_cluster::Tag;
use aenv_types::{ID_LEN, Name};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use crate::Cluster;
use crate::call::{Answer, Call, segment};
use crate::remote::Remote;

fn stem(reference: &str) -> String {
    Name::parse(reference).map(|name| name.stem).unwrap_or_default()
}

impl Cluster {
    /// The node that made the snapshot with this ID, if it is up.
    pub(crate) fn home_of(&self, reference: &str) -> Option<Arc<Remote>> {
        self.directory.node_if_up(Tag::ending(&Some(stem(reference)).filter(|id| id.len() == ID_LEN)?)?)
    }

    /// Has a snapshot stored that `node` is about to need. False if that could not be done.
    pub(crate) async fn share(&self, reference: &str, node: &Remote) -> bool {
        let Some(registration) = self.home_of(reference).filter(|registration| registration.tag != node.tag)
        else {
            return true;
        };
        let stored =
            registration.send(&Call::get(format!("/snapshots/{}?wait=stored", segment(reference)))).await;
        stored.map_or(true, |answer| !answer.status().is_server_error())
    }

    pub(crate) async fn to_keeper(&self, reference: &str, call: &Call) -> ApiResult<Answer> {
        let keeper = self.home_of(reference).map_or_else(|| self.primary_of(&stem(reference)), Ok)?;
        // What a diff compares with.
        self.share(&call.parameter("from").unwrap_or_default(), &keeper).await;
        Ok(keeper.send(call).await?)
    }

    /// A name's node changes when nodes come and go, and a build stays where it began.
    pub(crate) async fn to_builder(&self, name: &str, call: &Call) -> ApiResult<Answer> {
        let primary = self.primary_of(&stem(name))?;
        self.share(call.text(&["fromTemplate"]), &primary).await;
        let first = primary.send(call).await?;
        if first.status() == StatusCode::NOT_FOUND {
            for node in self.directory.nodes_up().iter().filter(|node| node.tag != primary.tag) {
                match node.send(call).await {
                    Ok(answer) if answer.status() != StatusCode::NOT_FOUND => return Ok(answer),
                    _ => {}
                }
            }
        }
        Ok(first)
    }

    /// The link names the node that signed it.
    pub(crate) async fn upload(&self, call: Call) -> ApiResult<Response> {
        let node = call.parameter("node").and_then(|tag| self.directory.node_if_up(tag.parse().ok()?));
        let node = node
            .ok_or(ApiError::new(StatusCode::FORBIDDEN, "the link has expired, or is not this cluster's"))?;
        Ok(node.send(&call).await?.into_response())
    }
}
