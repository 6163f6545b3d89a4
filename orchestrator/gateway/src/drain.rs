//! Emptying a node. Each move is whole by itself, so a drain that is cut short can simply be asked for again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_api::{ApiError, ApiResult};
use aenv_cluster::Kind;
use aenv_common::to_the_end;
use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::Call;
use crate::placement::Need;
use crate::remote::Remote;
use crate::sandboxes::hand_over;
use crate::{Cluster, Gateway};

const MOVES_AT_ONCE: usize = 8;
const PAUSE: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
struct Listed {
    #[serde(rename = "sandboxID", alias = "volumeID")]
    id: String,
    #[serde(default)]
    state: String,
}

#[derive(Default)]
struct Progress {
    moved: usize,
    /// Why not, by ID.
    remaining: BTreeMap<String, String>,
}

impl Progress {
    fn note(&mut self, id: String, outcome: ApiResult<()>) {
        match outcome {
            Ok(()) => self.moved += 1,
            Err(error) if error.status() == StatusCode::NOT_FOUND => {}
            Err(error) => drop(self.remaining.insert(id, error.message)),
        }
    }
}

impl Gateway {
    pub(crate) async fn drain(&self, name: &str) -> ApiResult<Response> {
        let (cluster, node) = (self.0.clone(), self.0.named(name)?);
        let Progress { moved, remaining } = to_the_end(async move { cluster.empty(&node).await }).await?;
        let remaining = remaining.into_iter().map(|(id, message)| json!({ "id": id, "message": message }));
        Ok(Json(json!({ "moved": moved, "remaining": Value::from_iter(remaining) })).into_response())
    }
}

impl Cluster {
    /// The node with this name, and of several one that answers.
    pub(crate) fn named(&self, name: &str) -> ApiResult<Arc<Remote>> {
        let namesakes = self.directory.nodes_up().into_iter().filter(|node| node.name() == name);
        let node = namesakes.max_by_key(|node| node.presence.borrow().answers);
        node.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, format!("node {name} was not found")))
    }

    pub(crate) async fn undrain(&self, name: &str) -> ApiResult<Response> {
        let node = self.named(name)?;
        node.tell(&Call::own(Method::DELETE, "/cluster/cordon", Value::Null)).await?;
        node.poll().await;
        Ok(StatusCode::NO_CONTENT.into_response())
    }

    async fn empty(&self, node: &Arc<Remote>) -> ApiResult<Progress> {
        node.tell(&Call::own(Method::PUT, "/cluster/cordon", Value::Null)).await?;
        let mut progress = Progress::default();
        loop {
            // Guests that are no listed sandbox's are starting or building, and are waited for.
            node.poll().await;
            let guests = node.report().status.guests;
            let (mut left, running) = self.sandboxes_on(node).await?;
            left.retain(|sandbox| !progress.remaining.contains_key(&sandbox.id));
            if left.is_empty() && guests <= running {
                break;
            } else if left.is_empty() {
                tokio::time::sleep(PAUSE).await;
            }
            let relocate = |Listed { id, state }| async move {
                let outcome = self.relocate(&id, node, state == "paused").await.map(drop);
                (id, outcome)
            };
            let mut moves = stream::iter(left).map(relocate).buffer_unordered(MOVES_AT_ONCE);
            while let Some((id, outcome)) = moves.next().await {
                progress.note(id, outcome);
            }
        }
        for Listed { id, .. } in node.ask::<Vec<Listed>>(&Call::get("/volumes")).await? {
            let mut need = Need { is_paused: true, tried: vec![node.tag], ..Need::default() };
            let outcome =
                async { node.tell(&hand_over(Kind::Volume, &id, &*self.place(&mut need)?)).await }.await;
            progress.note(id, outcome);
        }
        node.tell(&Call::own(Method::POST, "/cluster/flush", Value::Null)).await?;
        Ok(progress)
    }

    /// All of a node's sandboxes, and how many of them run.
    async fn sandboxes_on(&self, node: &Remote) -> ApiResult<(Vec<Listed>, u64)> {
        let (mut all, mut token) = (Vec::<Listed>::new(), Some(String::new()));
        while let Some(after) = token {
            let answer = node.send(&Call::get(format!("/v2/sandboxes?limit=1000&nextToken={after}"))).await?;
            token = answer
                .response
                .headers()
                .get("x-next-token")
                .and_then(|token| Some(token.to_str().ok()?.into()));
            all.extend(answer.json::<Vec<Listed>>().await?);
        }
        let running = all.iter().filter(|sandbox| sandbox.state == "running").count() as u64;
        Ok((all, running))
    }
}
