//! Requests about volumes. They go to the owner; only a read-only volume has mounts on other nodes.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_api::{ApiError, ApiResult, content_refusal, volume_token, wrong_volume_token};
use aenv_cluster::wire::Hint;
use aenv_common::sha256;
use aenv_types::Time;
use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::Cluster;
use crate::call::{Answer, Call};
use crate::directory::Volume;
use crate::lists::{Item, VOLUMES, sorted};
use crate::placement::Need;
use crate::sandboxes::{MOST_HOPS, unsettled};
use crate::survey::Survey;

/// How long a volume that another gateway has just made may take to be heard of.
const NEWS_TIMEOUT: Duration = Duration::from_secs(1);

fn readers_of(volume: &str) -> Call {
    Call::get(format!("/cluster/volumes/{volume}/readers"))
}

impl Cluster {
    async fn to_volume(&self, reference: &str, call: &Call) -> ApiResult<Answer> {
        let mut volume = self.directory.volume(reference);
        for _ in 0..MOST_HOPS {
            let owner = volume.as_ref().and_then(|volume| self.directory.node_if_up(volume.node));
            let answer = owner.map_or_else(|| self.primary_of(reference), Ok)?.send(call).await?;
            if answer.hint != Some(Hint::Moved) {
                return Ok(answer);
            }
            volume = self.directory.ask_volume(reference).await?;
        }
        Err(unsettled(reference))
    }

    /// The sandboxes, on all nodes, that have a read-only volume mounted.
    async fn readers(&self, id: &str) -> ApiResult<Vec<String>> {
        let lists = self.gather(&readers_of(id), Answer::json::<Vec<String>>).await?;
        Ok(lists.into_iter().flat_map(|(_, ids)| ids).collect())
    }

    async fn refuse_if_read(&self, volume: Option<Arc<Volume>>) -> ApiResult<()> {
        let Some(volume) = volume.filter(|volume| volume.about.is_read_only) else { return Ok(()) };
        self.readers(&volume.id).await?.first().map_or(Ok(()), |reader| {
            let message = format!("volume '{}' is mounted by sandbox {reader}", volume.about.name);
            Err(ApiError::new(StatusCode::CONFLICT, message))
        })
    }

    async fn add_readers(&self, survey: &mut Survey, shown: &mut Value) -> ApiResult<()> {
        if let Some(id) = shown["volumeID"].as_str().filter(|_| shown["mode"] == "ro") {
            let lists =
                survey.ask(self.directory.nodes_up(), &readers_of(id), Answer::json::<Vec<String>>).await?;
            shown["mountedBy"] = lists.into_iter().flat_map(|(_, ids)| ids).collect();
        }
        Ok(())
    }

    pub(crate) async fn create_volume(&self, call: &Call) -> ApiResult<Answer> {
        match call.text(&["fromVolume"]) {
            "" => Ok(self.place(&mut Need { is_paused: true, ..Need::default() })?.send(call).await?),
            origin => self.to_volume(origin, call).await,
        }
    }

    pub(crate) async fn volume(&self, reference: &str, call: &Call) -> ApiResult<Response> {
        if call.method == Method::DELETE {
            self.refuse_if_read(self.directory.volume(reference)).await?;
        }
        let answer = self.to_volume(reference, call).await?;
        if call.method != Method::GET {
            return Ok(answer.into_response());
        }
        let mut shown = answer.json().await?;
        let mut survey = Survey::default();
        self.add_readers(&mut survey, &mut shown).await.map(|()| survey.respond(Json(shown)))
    }

    /// A volume whose node is away is shown from its ownership record: looking at it must not take it from its writer.
    pub(crate) async fn list_volumes(&self, call: &Call) -> ApiResult<Response> {
        let mut survey = Survey::default();
        let mut items = self.merged(&mut survey, call, VOLUMES).await?;
        let listed: HashSet<_> =
            items.iter().filter_map(|item| item.json["volumeID"].as_str().map(str::to_owned)).collect();
        for Volume { id, node, about } in self.directory.volumes().iter().map(Arc::as_ref) {
            if self.directory.node_if_up(*node).is_none() && !listed.contains(id) {
                let shown = json!({
                    "volumeID": id, "name": about.name, "sizeMB": about.bytes >> 20,
                    "mode": if about.is_read_only { "ro" } else { "exclusive" }, "status": "away",
                    "storage": "local", "createdAt": Time::from_timestamp_micros(about.created_at), "mountedBy": [],
                });
                items.push(Item::new(shown, VOLUMES));
            }
        }
        for item in &mut items {
            self.add_readers(&mut survey, &mut item.json).await?;
        }
        Ok(survey.respond(Json(sorted(items, VOLUMES))))
    }

    pub(crate) async fn volume_content(&self, reference: &str, mut call: Call) -> Response {
        let serve = async {
            let volume = self.directory.wait_for(NEWS_TIMEOUT, || self.directory.volume(reference)).await;
            let offered = volume_token(&call.headers).zip(volume.as_ref());
            call.relay.is_admitted |=
                offered.is_some_and(|(token, volume)| sha256(token) == volume.about.token_digest);
            if !call.relay.is_admitted {
                return Err(wrong_volume_token());
            }
            if call.method != Method::GET {
                self.refuse_if_read(volume).await?;
            }
            self.to_volume(reference, &call).await
        };
        serve
            .await
            .map_or_else(|error| content_refusal(ApiError { hint: None, ..error }), Answer::into_response)
    }
}
