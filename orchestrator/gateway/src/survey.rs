//! Asking many nodes the same thing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_api::{ApiError, ApiResult};
use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse, Response};
use futures_util::future::{join_all, try_join_all};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::time::timeout;

use crate::Cluster;
use crate::call::{Answer, Call};
use crate::remote::Remote;

/// How long a list waits for a node, and for one that did not answer its last poll either.
const LIST_TIMEOUT: Duration = Duration::from_secs(5);
const SILENT_LIST_TIMEOUT: Duration = Duration::from_secs(1);
const NOT_IN_A_NAME: &AsciiSet = &CONTROLS.add(b',').add(b'%').add(b' ');

pub type Answers<T> = Vec<(Arc<Remote>, T)>;

/// The making of one list, which does without the nodes that do not answer in time, and names them.
#[derive(Default)]
pub struct Survey {
    missing: BTreeSet<String>,
}

impl Survey {
    /// What `read` makes of each answer. It fails if a node refuses the request itself. One that is missing
    /// already is not waited for again.
    pub async fn ask<T>(
        &mut self,
        mut nodes: Vec<Arc<Remote>>,
        call: &Call,
        read: impl AsyncFn(Answer) -> ApiResult<T> + Sync,
    ) -> ApiResult<Answers<T>> {
        nodes.retain(|node| self.missing.is_empty() || !self.missing.contains(&node.name()));
        let read = &read;
        let ask = |node: Arc<Remote>| async move {
            let limit = if node.presence.borrow().answers { LIST_TIMEOUT } else { SILENT_LIST_TIMEOUT };
            let outcome = timeout(limit, async { read(node.send(call).await?).await }).await;
            (node, outcome)
        };
        let mut answers = Vec::new();
        for (node, outcome) in join_all(nodes.into_iter().map(ask)).await {
            match outcome {
                Ok(Ok(answer)) => answers.push((node, answer)),
                Ok(Err(error)) if error.status().is_client_error() => return Err(error),
                _ => drop(self.missing.insert(node.name())),
            }
        }
        Ok(answers)
    }

    /// The same of every node. An empty list would mislead, so it also fails if none answers.
    pub async fn ask_all<T>(
        &mut self,
        cluster: &Cluster,
        call: &Call,
        read: impl AsyncFn(Answer) -> ApiResult<T> + Sync,
    ) -> ApiResult<Answers<T>> {
        let answers = self.ask(cluster.directory.nodes_up(), call, read).await?;
        match self.missing.first() {
            Some(name) if answers.is_empty() => Err(ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("node {name} did not answer, nor did any other"),
            )),
            _ => Ok(answers),
        }
    }

    pub fn respond(self, list: impl IntoResponse) -> Response {
        let names = Vec::from_iter(
            self.missing.iter().map(|name| utf8_percent_encode(name, NOT_IN_A_NAME).to_string()),
        );
        (AppendHeaders((!names.is_empty()).then(|| ("x-missing-nodes", names.join(",")))), list)
            .into_response()
    }
}

impl Cluster {
    /// What `read` makes of each node's answer, for a decision that needs them all.
    pub(crate) async fn gather<T>(
        &self,
        call: &Call,
        read: impl AsyncFn(Answer) -> ApiResult<T> + Sync,
    ) -> ApiResult<Answers<T>> {
        let read = &read;
        let ask = |node: Arc<Remote>| async move { Ok((node.clone(), read(node.send(call).await?).await?)) };
        try_join_all(self.directory.nodes_up().into_iter().map(ask)).await
    }
}
