//! Traffic to sandboxes. It is routed from memory alone, and its node checks its tokens.

use std::time::{Duration, Instant};

use aenv_api::{Client, Refusal, Route, pass_upgrade};
use aenv_cluster::wire::Hint;
use aenv_sandbox::Cause;
use axum::extract::Request;
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{FuturesUnordered, StreamExt};
use serde_json::json;

use crate::Cluster;
use crate::call::{Answer, Call};
use crate::sandboxes::MOST_HOPS;

/// How long a request waits to hear where its sandbox has gone.
const NEWS_TIMEOUT: Duration = Duration::from_secs(5);
/// What strangers may have the gateway ask of nodes, with signed URLs that name no sandbox.
pub type SearchBudget = aenv_api::Budget<2000>;

impl Cluster {
    pub(crate) async fn traffic(&self, route: Route, request: Request, client: Client) -> Response {
        let (call, body, upgrade) = self.relayed(request, client);
        let serve = async {
            let mut call = call.streaming(body);
            let id = match &route.sandbox_id {
                Some(id) => id.clone(),
                None => self.signer(&call).await?,
            };
            let mut answer = self.deliver(&id, &mut call).await?;
            pass_upgrade(upgrade, &mut answer.response, ()).map(|_| answer.into_response())
        };
        serve
            .await
            .unwrap_or_else(|refusal| refusal.respond(route.sandbox_id.clone(), route.port, route.is_rpc()))
    }

    async fn deliver(&self, id: &str, call: &mut Call) -> Result<Answer, Refusal> {
        for _ in 0..MOST_HOPS {
            let owner = self.directory.owner(id).filter(|owner| self.directory.node(owner.node).is_some());
            let Some(known) = owner else { return Err(Refusal::Gone(None)) };
            if !known.is_released && self.directory.node_if_up(known.node).is_none() {
                return Err(Refusal::Gone(Some(Cause::Lost)));
            }
            call.relay.is_released = known.is_released;
            let node = self.node_for(id, owner).map_err(|error| Refusal::Broken(error.message))?;
            let answer = node.send(call).await.map_err(|silence| Refusal::Broken(silence.error.message))?;
            let has_moved = || (self.directory.owner(id) != owner).then_some(());
            if answer.hint != Some(Hint::Moved)
                || self.directory.wait_for(NEWS_TIMEOUT, has_moved).await.is_none()
            {
                return Ok(answer);
            }
        }
        Err(Refusal::Gone(Some(Cause::Moved)))
    }

    /// The sandbox whose token signed the request's URL.
    async fn signer(&self, call: &Call) -> Result<String, Refusal> {
        if call.parameter("signature").is_none() {
            return Err(Refusal::Unauthenticated("/files needs a signature, or the header E2b-Sandbox-Id"));
        }
        let nodes = self.directory.nodes_up();
        if !self.searches.spend(nodes.len(), Instant::now()) {
            return Err(Refusal::Busy);
        }
        let question = json!({ "method": call.method.as_str(), "target": call.target });
        let question = Call::own(Method::POST, "/cluster/signer", question);
        let mut answers: FuturesUnordered<_> =
            nodes.iter().map(|node| node.ask::<Option<String>>(&question)).collect();
        while let Some(answer) = answers.next().await {
            if let Ok(Some(id)) = answer {
                return Ok(id);
            }
        }
        Err(Refusal::Unauthenticated("invalid signature"))
    }
}
