//! Lists, merged from every node.
//!
//! A page's token names its last item, so each node can be asked for the same page, and the first items of
//! all the answers are the cluster's. Each node is first asked only for about its share of the page.

use std::collections::HashMap;

use aenv_api::{ApiResult, Paging};
use aenv_types::Time;
use axum::Json;
use axum::response::Response;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::Cluster;
use crate::call::{Answer, Call};
use crate::survey::{Answers, Survey};

/// Added to twice a node's share of a page, so that few have to be asked again.
const SPARE_ITEMS: usize = 2;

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

/// One node's items, and whether it has more.
struct Page {
    items: Vec<Item>,
    goes_on: bool,
}

async fn read_page(answer: Answer) -> ApiResult<(Vec<Value>, bool)> {
    let goes_on = answer.response.headers().contains_key("x-next-token");
    Ok((answer.json().await?, goes_on))
}

fn pages_in(order: Order, answers: Answers<(Vec<Value>, bool)>) -> Answers<Page> {
    let items = |list: Vec<Value>| list.into_iter().map(|json| Item::new(json, order)).collect();
    answers.into_iter().map(|(node, (list, goes_on))| (node, Page { items: items(list), goes_on })).collect()
}

/// For each of `pages`, whether its node may have more items that are among the first `limit` of all.
fn may_lack_items(pages: &[&Page], limit: usize, is_ascending: bool) -> Vec<bool> {
    let compare = |a: &(Time, &str), b: &(Time, &str)| if is_ascending { a.cmp(b) } else { b.cmp(a) };
    let mut keys = Vec::from_iter(pages.iter().flat_map(|page| &page.items).map(Item::key));
    keys.sort_unstable_by(compare);
    keys.dedup();
    let ends_early = |page: &Page| {
        page.items.last().zip(keys.get(limit - 1)).is_none_or(|(own, last)| compare(&own.key(), last).is_lt())
    };
    pages.iter().map(|page| page.goes_on && ends_early(page)).collect()
}

impl Cluster {
    /// The items of all pages, each once. The owner's copy counts.
    fn merge(&self, pages: Answers<Page>) -> Vec<Item> {
        let mut items = HashMap::new();
        for (node, page) in pages {
            for item in page.items {
                let is_owner = || self.directory.owner(&item.id).is_some_and(|owner| owner.node == node.tag);
                if !items.contains_key(&item.id) || is_owner() {
                    items.insert(item.id.clone(), item);
                }
            }
        }
        items.into_values().collect()
    }

    pub(crate) async fn merged(
        &self,
        survey: &mut Survey,
        call: &Call,
        order: Order,
    ) -> ApiResult<Vec<Item>> {
        Ok(self.merge(pages_in(order, survey.ask_all(self, call, read_page).await?)))
    }

    pub(crate) async fn page(&self, call: &Call, paging: &Paging, order: Order) -> ApiResult<Response> {
        let (mut survey, limit) = (Survey::default(), paging.limit()?);
        let share = limit.min(2 * limit / self.directory.nodes_up().len().max(1) + SPARE_ITEMS);
        let mut pages = pages_in(
            order,
            survey.ask_all(self, &call.with_parameter("limit", &share.to_string()), read_page).await?,
        );
        let lacking = may_lack_items(
            &Vec::from_iter(pages.iter().map(|(_, page)| page)),
            limit,
            paging.is_ascending()?,
        );
        let mut lacking = lacking.into_iter();
        let again = pages.extract_if(.., |_| lacking.next() == Some(true)).map(|(node, _)| node).collect();
        pages.extend(pages_in(order, survey.ask(again, call, read_page).await?));
        let goes_on = pages.iter().any(|(_, page)| page.goes_on);
        Ok(survey.respond(paging.merge(self.merge(pages), goes_on, Item::key)?))
    }

    pub(crate) async fn whole_list(&self, call: &Call, order: Order) -> ApiResult<Response> {
        let mut survey = Survey::default();
        let items = self.merged(&mut survey, call, order).await?;
        Ok(survey.respond(Json(sorted(items, order))))
    }

    /// Nodes differ about a template's age, since each has its own `base` and only a builder knows of a build
    /// under way. So all of them are fetched, and the description with the most builds counts.
    pub(crate) async fn templates(&self, call: &Call, paging: Option<&Paging>) -> ApiResult<Response> {
        let mut survey = Survey::default();
        let include_failed = call.parameter("includeFailed").unwrap_or_default();
        let call = Call::get("/templates").with_parameter("includeFailed", &include_failed);
        let lists = survey.ask_all(self, &call, Answer::json::<Vec<Value>>).await?;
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
        Ok(match paging {
            Some(paging) => survey.respond(paging.merge(all, false, Item::key)?),
            None => survey.respond(Json(sorted(all, TEMPLATES))),
        })
    }

    pub(crate) async fn sandbox_metrics(&self, call: &Call) -> ApiResult<Response> {
        let (mut survey, mut all) = (Survey::default(), Map::new());
        for (_, mut answer) in survey.ask_all(self, call, Answer::json::<Value>).await? {
            all.extend(answer["sandboxes"].as_object_mut().map(std::mem::take).unwrap_or_default());
        }
        Ok(survey.respond(Json(serde_json::json!({ "sandboxes": all }))))
    }

    pub(crate) async fn list_nodes(&self, call: &Call) -> ApiResult<Response> {
        let mut survey = Survey::default();
        let lists = survey.ask_all(self, call, Answer::json::<Vec<Value>>).await?;
        let mut nodes: Vec<_> = lists.into_iter().flat_map(|(_, list)| list).collect();
        nodes.sort_by_key(|node| node["id"].as_str().map(str::to_owned));
        Ok(survey.respond(Json(nodes)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn asking_again_only_those_that_may_lack_items_gives_the_whole_page(
            nodes in prop::collection::vec(prop::collection::btree_set(0..60i64, 0..20), 1..6),
            (share, more) in (1..6usize, 0..9usize),
            is_ascending: bool,
        ) {
            let first = |times: Vec<i64>, count| {
                let mut times = Vec::from_iter(std::collections::BTreeSet::from_iter(times));
                times.sort_by_key(|time| if is_ascending { *time } else { -time });
                times.into_iter().take(count).collect::<Vec<_>>()
            };
            let item = |time| Item { time: Time::from_timestamp_micros(time).unwrap(), id: String::new(), json: Value::Null };
            let (limit, nodes) = (share + more, Vec::from_iter(nodes.into_iter().map(Vec::from_iter)));
            let page = |all: &Vec<i64>| Page { items: first(all.clone(), share).into_iter().map(item).collect(), goes_on: all.len() > share };
            let pages = Vec::from_iter(nodes.iter().map(page));
            let lacking = may_lack_items(&Vec::from_iter(&pages), limit, is_ascending);
            let heard = nodes.iter().zip(lacking).flat_map(|(all, lacks)| first(all.clone(), if lacks { limit } else { share }));
            prop_assert_eq!(first(heard.collect(), limit), first(nodes.concat(), limit));
        }
    }
}
