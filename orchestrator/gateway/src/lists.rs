//! Lists, merged from every node.
//!
//! A page's token names its last item, so each node can be asked for the same page, and the first items of
//! all the answers are the cluster's. If a member does not answer, the list fails: it is never short.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_api::{ApiResult, Paging};
use aenv_types::Time;
use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::Cluster;
use crate::call::{Answer, Call};
use crate::remote::Remote;

/// The fields by which a list is in order, and whether it starts with its oldest when it has no pages.
#[derive(Clone, Copy)]
pub struct Order(&'static str, &'static str, bool);

pub const SANDBOXES: Order = Order("startedAt", "sandboxID", false);
pub const SNAPSHOTS: Order = Order("createdAt", "snapshotID", false);
pub const LINEAGE: Order = Order("createdAt", "id", true);
pub const VOLUMES: Order = Order("createdAt", "volumeID", false);
const TEMPLATES: Order = Order("createdAt", "templateID", true);

#[derive(Serialize)]
#[serde(transparent)]
pub struct Item {
    #[serde(skip)]
    time: Time,
    #[serde(skip)]
    id: String,
    pub json: Value,
}

impl Item {
    pub fn new(json: Value, Order(time, id, _): Order) -> Item {
        let text = |field: &str| json[field].as_str().unwrap_or_default();
        Item { time: text(time).parse().unwrap_or_default(), id: text(id).to_owned(), json }
    }

    fn key(&self) -> (Time, &str) {
        (self.time, &self.id)
    }
}

pub fn sorted(mut items: Vec<Item>, Order(.., is_ascending): Order) -> Vec<Item> {
    items.sort_by(|a, b| if is_ascending { a.key().cmp(&b.key()) } else { b.key().cmp(&a.key()) });
    items
}

impl Cluster {
    /// What `read` makes of each node's answer.
    pub(crate) async fn gather<T>(
        &self,
        call: &Call,
        read: impl AsyncFn(Answer) -> ApiResult<T> + Sync,
    ) -> ApiResult<Vec<(Arc<Remote>, T)>> {
        let read = &read;
        let ask = |node: Arc<Remote>| async move { Ok((node.clone(), read(node.send(call).await?).await?)) };
        try_join_all(self.directory.nodes_up().into_iter().map(ask)).await
    }

    /// Every node's items, each once, and whether any node has more. The owner's copy counts.
    pub(crate) async fn merged(&self, call: &Call, order: Order) -> ApiResult<(Vec<Item>, bool)> {
        let read = async |answer: Answer| {
            let goes_on = answer.response.headers().contains_key("x-next-token");
            Ok((answer.json::<Vec<Value>>().await?, goes_on))
        };
        let (mut items, mut any_goes_on) = (HashMap::new(), false);
        for (node, (page, goes_on)) in self.gather(call, read).await? {
            any_goes_on |= goes_on;
            for item in page.into_iter().map(|json| Item::new(json, order)) {
                let is_owner = || self.directory.owner(&item.id).is_some_and(|owner| owner.node == node.tag);
                if !items.contains_key(&item.id) || is_owner() {
                    items.insert(item.id.clone(), item);
                }
            }
        }
        Ok((items.into_values().collect(), any_goes_on))
    }

    pub(crate) async fn page(&self, call: &Call, paging: &Paging, order: Order) -> ApiResult<Response> {
        let (items, goes_on) = self.merged(call, order).await?;
        paging.merge(items, goes_on, Item::key)
    }

    pub(crate) async fn whole_list(&self, call: &Call, order: Order) -> ApiResult<Response> {
        Ok(Json(sorted(self.merged(call, order).await?.0, order)).into_response())
    }

    /// Nodes differ about a template's age, since each has its own `base` and only a builder knows of a build
    /// under way. So all of them are fetched, and the description with the most builds counts.
    pub(crate) async fn templates(&self) -> ApiResult<Vec<Item>> {
        let lists = self.gather(&Call::get("/templates"), Answer::json::<Vec<Value>>).await?;
        let mut all: Vec<_> =
            lists.into_iter().flat_map(|(_, list)| list).map(|json| Item::new(json, TEMPLATES)).collect();
        all.sort_by_key(|item| {
            (item.id.clone(), std::cmp::Reverse(item.json["buildCount"].as_u64()), item.time)
        });
        all.dedup_by(|copy, kept| {
            let spawns = |item: &Item| item.json["spawnCount"].as_u64().unwrap_or(0);
            if copy.id == kept.id {
                kept.json["spawnCount"] = (spawns(kept) + spawns(copy)).into();
            }
            copy.id == kept.id
        });
        Ok(sorted(all, TEMPLATES))
    }

    pub(crate) async fn page_of_templates(&self, paging: &Paging) -> ApiResult<Response> {
        paging.merge(self.templates().await?, false, Item::key)
    }

    pub(crate) async fn sandbox_metrics(&self, call: &Call) -> ApiResult<Response> {
        let mut all = Map::new();
        for (_, mut answer) in self.gather(call, Answer::json::<Value>).await? {
            all.extend(answer["sandboxes"].as_object_mut().map(std::mem::take).unwrap_or_default());
        }
        Ok(Json(serde_json::json!({ "sandboxes": all })).into_response())
    }

    pub(crate) async fn list_nodes(&self, call: &Call) -> ApiResult<Response> {
        let lists = self.gather(call, Answer::json::<Vec<Value>>).await?;
        let mut nodes: Vec<_> = lists.into_iter().flat_map(|(_, list)| list).collect();
        nodes.sort_by_key(|node| node["id"].as_str().map(str::to_owned));
        Ok(Json(nodes).into_response())
    }
}
