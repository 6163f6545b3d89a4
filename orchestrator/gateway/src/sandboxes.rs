//! Requests about one sandbox: finding its owner, and giving it another that has room.

use std::sync::Arc;

use aenv_api::{ApiError, ApiResult};
use aenv_cluster::Kind;
use aenv_cluster::wire::{HandOver, Hint};
use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::Cluster;
use crate::call::{Answer, Call, segment};
use crate::directory::Owner;
use crate::placement::{MOST_ATTEMPTS, Need, full};
use crate::remote::Remote;

/// How often a request follows something that keeps moving.
pub const MOST_HOPS: usize = 4;

pub fn hand_over(kind: Kind, id: &str, to: &Remote) -> Call {
    let body = HandOver { node: to.tag, cpu: to.report().status.cpu.clone() };
    Call::own(Method::POST, format!("/cluster/{}/{}/hand-over", kind.folder(), segment(id)), json!(body))
}

pub fn unsettled(id: &str) -> ApiError {
    ApiError::new(
        StatusCode::SERVICE_UNAVAILABLE,
        format!("{id} is changing nodes, or its node cannot be reached"),
    )
}

impl Cluster {
    /// The owner, or else the node that is to take over, or to say why it cannot.
    pub(crate) fn node_for(&self, id: &str, owner: Option<Owner>) -> ApiResult<Arc<Remote>> {
        owner.and_then(|owner| self.directory.node_if_up(owner.node)).map_or_else(|| self.primary_of(id), Ok)
    }

    pub(crate) async fn to_owner(&self, id: &str, call: &Call) -> ApiResult<(Arc<Remote>, Answer)> {
        self.starting_at(self.node_for(id, self.directory.owner(id))?, id, call).await
    }

    async fn starting_at(
        &self,
        mut node: Arc<Remote>,
        id: &str,
        call: &Call,
    ) -> ApiResult<(Arc<Remote>, Answer)> {
        for _ in 0..MOST_HOPS {
            let answer = node.send(call).await?;
            if answer.hint != Some(Hint::Moved) {
                return Ok((node, answer));
            }
            node = self.node_for(id, self.directory.ask_owner(id).await?)?;
        }
        Err(unsettled(id))
    }

    /// Passes a sandbox from `from` to the best other node, and gives that.
    async fn pass_on(&self, id: &str, from: &Arc<Remote>, need: &mut Need) -> ApiResult<Arc<Remote>> {
        need.tried.push(from.tag);
        loop {
            let to = self.place(need)?;
            let (_, answer) = self.starting_at(from.clone(), id, &hand_over(Kind::Sandbox, id, &to)).await?;
            if !need.learn(to.tag, answer.hint.as_ref()) {
                return answer.bytes().await.map(|_| to);
            }
        }
    }

    /// Sends a request that starts a guest to `node`, and moves the sandbox on for as long as nodes refuse.
    async fn until_started(
        &self,
        id: &str,
        mut node: Arc<Remote>,
        call: &Call,
        mut need: Need,
    ) -> ApiResult<(Arc<Remote>, Answer)> {
        for _ in 0..MOST_ATTEMPTS {
            let (owner, answer) = self.starting_at(node, id, call).await?;
            if !need.learn(owner.tag, answer.hint.as_ref()) {
                return Ok((owner, answer));
            }
            node = self.pass_on(id, &owner, &mut need).await?;
        }
        Err(full())
    }

    /// A connect, a resume or a rewind.
    pub(crate) async fn start(&self, id: &str, call: &Call) -> ApiResult<Answer> {
        let node = self.node_for(id, self.directory.owner(id))?;
        self.share(call.text(&["snapshotID"]), &node).await;
        Ok(self.until_started(id, node, call, Need::default()).await?.1)
    }

    /// Moves a sandbox off `from`. Unless it is paused, it then runs on the node that this gives.
    pub(crate) async fn relocate(
        &self,
        id: &str,
        from: &Arc<Remote>,
        is_paused: bool,
    ) -> ApiResult<Arc<Remote>> {
        let mut need = Need { is_paused, ..Need::default() };
        let to = self.pass_on(id, from, &mut need).await?;
        let arrive =
            Call::own(Method::POST, format!("/cluster/sandboxes/{}/arrive", segment(id)), Value::Null);
        let (node, answer) = self.until_started(id, to, &arrive, need).await?;
        answer.bytes().await.map(|_| node)
    }

    /// The parent's node starts as many children as it has room for, and the rest are moved.
    pub(crate) async fn fork(&self, id: &str, call: &mut Call) -> ApiResult<Response> {
        let owner = self.node_for(id, self.directory.owner(id))?;
        call.relay.spill = self.room_beside(owner.tag).try_into().unwrap_or(usize::MAX);
        let (node, answer) = self.starting_at(owner, id, call).await?;
        let parked = match &answer.hint {
            Some(Hint::Parked(ids)) => ids.clone(),
            Some(Hint::Full) => return Err(full()),
            _ => return Ok(answer.into_response()),
        };
        let timing =
            answer.response.headers().get("server-timing").map(|timing| [("server-timing", timing.clone())]);
        let spill = |mut child: Value| async {
            let id = child["sandbox"]["sandboxID"].as_str().unwrap_or_default().to_owned();
            if !parked.contains(&id) {
                return child;
            }
            match self.relocate(&id, &node, false).await {
                Ok(to) => child["sandbox"]["clientID"] = to.name().into(),
                Err(error) => {
                    // If this fails too, the child ends at its deadline.
                    let _ = self
                        .to_owner(&id, &Call::own(Method::DELETE, format!("/sandboxes/{id}"), Value::Null))
                        .await;
                    child = json!({ "error": error });
                }
            }
            child
        };
        let children = join_all(answer.json::<Vec<Value>>().await?.into_iter().map(spill)).await;
        Ok((StatusCode::CREATED, timing, Json(children)).into_response())
    }
}
