//! Which node, or nodes, each of the API's routes goes to.

use aenv_api::{ApiError, ApiResult, Client, Front, KeyInfo, KeyRequest, Query, parse_request};
use aenv_cluster::Key;
use axum::Json;
use axum::extract::{FromRequestParts, Request};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use serde_json::json;

use crate::call::Call;
use crate::lists::{LINEAGE, SANDBOXES, SNAPSHOTS};
use crate::{Cluster, Gateway};

impl Gateway {
    pub(crate) async fn dispatch(&self, request: Request, client: Client) -> ApiResult<Response> {
        let cluster = &self.0;
        let (mut head, body) = request.into_parts();
        let paging = Query::from_request_parts(&mut head, &()).await.map(|Query(paging)| paging);
        let decode = |segment| percent_decode_str(segment).decode_utf8_lossy().into_owned();
        let segments: Vec<String> = head.uri.path().split('/').skip(1).map(decode).collect();
        let (method, path) = (head.method.clone(), segments.iter().map(String::as_str).collect::<Vec<_>>());
        let (call, body, _) = cluster.relayed(Request::from_parts(head, body), client);
        let route = (method.as_str(), path.as_slice());
        let mut call = match route {
            ("GET" | "HEAD", ["health"]) => return Ok(self.health()),
            ("GET" | "HEAD", ["livez"]) => return Ok(StatusCode::NO_CONTENT.into_response()),
            (_, ["uploads", _]) => return cluster.upload(call.streaming(body)).await,
            (_, ["volumecontent", id, _]) => {
                return Ok(cluster.volume_content(id, call.streaming(body)).await);
            }
            _ if call.relay.is_admitted || path == ["openapi.json"] => call.reading(body).await?,
            _ => {
                let message = "the header X-API-Key is missing, or is not a key of this cluster";
                return Err(ApiError::new(StatusCode::UNAUTHORIZED, message));
            }
        };
        let answer = match route {
            ("POST", ["sandboxes" | "sandboxes-cold"] | ["v2", "sandboxes"]) => cluster.create(&call).await?,
            ("GET", ["v2", "sandboxes"]) => return cluster.page(&call, &paging?, SANDBOXES).await,
            ("GET", ["sandboxes"]) => return cluster.whole_list(&call, SANDBOXES).await,
            ("GET", ["sandboxes", "metrics"]) => return cluster.sandbox_metrics(&call).await,
            ("POST", ["sandboxes", id, "fork"]) => return cluster.fork(id, &mut call).await,
            (
                "POST",
                ["sandboxes", id, "connect" | "resume" | "rewind"] | ["v2", "sandboxes", id, "connect"],
            ) => cluster.start(id, &call).await?,
            (_, ["sandboxes", id, ..] | ["v2", "sandboxes", id, ..]) => cluster.to_owner(id, &call).await?.1,

            ("GET", ["snapshots"]) => match call.parameter("name") {
                Some(name) => cluster.to_keeper(&name, &call).await?,
                None => return cluster.page(&call, &paging?, SNAPSHOTS).await,
            },
            ("GET", ["lineage"]) => return cluster.whole_list(&call, LINEAGE).await,
            ("GET", ["templates"]) => return cluster.templates(&call, None).await,
            ("GET", ["v2", "templates"]) => return cluster.templates(&call, Some(&paging?)).await,
            ("POST", ["v3", "templates"]) | (_, ["templates", "tags"]) => {
                cluster.to_keeper(call.text(&["target", "name", "alias"]), &call).await?
            }
            (_, ["templates", name, "builds", _, ..] | ["v2", "templates", name, "builds", _]) => {
                cluster.to_builder(name, &call).await?
            }
            (
                _,
                ["templates", "aliases", name]
                | ["templates" | "snapshots", name, ..]
                | ["v2", "templates", name, ..],
            ) => cluster.to_keeper(name, &call).await?,
            ("DELETE", ["build-cache"]) => {
                cluster.gather(&call, async |answer| answer.bytes().await).await?;
                return Ok(StatusCode::NO_CONTENT.into_response());
            }

            ("GET", ["volumes"]) => return cluster.list_volumes(&call).await,
            ("POST", ["volumes"]) => cluster.create_volume(&call).await?,
            (_, ["volumes", reference]) => return cluster.volume(reference, &call).await,

            ("GET", ["metrics"]) => return cluster.metrics(&call).await,
            ("GET", ["metrics", "history"]) => return cluster.metrics_history(&call).await,
            ("GET", ["nodes"]) => return cluster.list_nodes(&call).await,
            ("GET", ["nodes", name]) => cluster.named(name)?.send(&call).await?,
            ("POST", ["nodes", name, "drain"]) => return self.drain(name).await,
            ("DELETE", ["nodes", name, "drain"]) => return cluster.undrain(name).await,
            ("GET", ["api-keys"]) => {
                return Ok(
                    Json(Vec::from_iter(cluster.keys.live().into_iter().map(KeyInfo::from))).into_response()
                );
            }
            ("POST", ["api-keys"]) => return cluster.issue_key(&call).await,
            ("DELETE", ["api-keys", id]) => return cluster.revoke_key(id).await,
            // The repository is shared, and any node can say that there is no such route.
            _ => cluster.any_node()?.send(&call).await?,
        };
        Ok(answer.into_response())
    }
}

impl Cluster {
    async fn issue_key(&self, call: &Call) -> ApiResult<Response> {
        let (key, answer) =
            parse_request::<KeyRequest>(call.json.to_string().as_bytes())?.grant(&self.keys)?;
        self.directory.etcd.put(Key::ApiKey(key.id().into()), json!(key)).await?;
        Ok(answer.into_response())
    }

    async fn revoke_key(&self, id: &str) -> ApiResult<Response> {
        let key =
            self.keys.revoke(id)?.ok_or(ApiError::new(StatusCode::NOT_FOUND, "no API key has this ID"))?;
        self.directory.etcd.put(Key::ApiKey(id.into()), json!(key)).await?;
        Ok(StatusCode::NO_CONTENT.into_response())
    }
}
