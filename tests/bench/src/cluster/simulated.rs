//! A node with no guests and no repository. Towards etcd and gateways it runs the real node's code.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_api::{ApiError, ApiResult, Client, Front, GatewayTls};
use aenv_cluster::wire::Status;
use aenv_cluster::{ClusterSecret, Etcd, Key, Kind, Member, OwnershipEntry, OwnershipRecord, Registration};
use aenv_common::lock;
use aenv_sandbox::Error;
use aenv_types::{ID_LEN, Time, new_id, now};
use anyhow::{Result, ensure};
use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde_json::json;

const GUEST_BYTES: u64 = 32 << 20;
/// As many as a real node reports.
const CACHED: u64 = 256;

pub struct Simulated {
    member: Member,
    permits: usize,
    /// When each was made, and the epoch of its ownership record, or 0.
    sandboxes: Mutex<HashMap<String, (Time, u64)>>,
    by_age: Mutex<BTreeSet<(Time, String)>>,
}

#[derive(Clone)]
struct Handler(Arc<Simulated>);

impl Simulated {
    pub async fn start(
        number: usize,
        permits: usize,
        etcd: Etcd,
        secret: &ClusterSecret,
    ) -> Result<Arc<Simulated>> {
        let (listener, tag) = (aenv_api::bind(([127, 0, 0, 1], 0).into())?, format!("{number:04}").parse()?);
        let registration = Registration {
            name: format!("simulated-{number}"),
            address: listener.local_addr()?,
            is_peer: false,
            is_inherited: false,
        };
        let member = Member { etcd, tag, registration, lease: Duration::from_secs(10) };
        let lease = member.enter().await?;
        for folder in [Key::held_by(tag), Key::Changed.to_string()] {
            let mut follower = member.etcd.follow(&folder);
            tokio::spawn(async move {
                loop {
                    follower.next().await;
                }
            });
        }
        let node =
            Arc::new(Simulated { member, permits, sandboxes: Mutex::default(), by_age: Mutex::default() });
        tokio::spawn(aenv_api::serve(
            listener,
            Handler(node.clone()),
            None,
            Some(GatewayTls::new(secret, tag)),
        ));
        let present = node.clone();
        tokio::spawn(async move { present.member.stay(lease).await });
        Ok(node)
    }

    /// Gives every sandbox an ownership record, many at a time, as if each had been stored and resumed.
    pub async fn record_ownership(&self) -> Result<()> {
        let ids: Vec<_> = lock(&self.sandboxes).keys().cloned().collect();
        let ownership = OwnershipRecord { node: self.member.tag, epoch: 1, since: None, volume: None };
        for ids in ids.chunks(50) {
            let transfers =
                ids.iter().map(|id| (OwnershipEntry::blank(Kind::Sandbox, id), Some(ownership.clone())));
            ensure!(
                self.member.change(transfers.collect(), None).await?,
                "a sandbox had an ownership record already"
            );
        }
        Ok(())
    }

    fn create(&self) -> ApiResult<Response> {
        let (mut sandboxes, tag) = (lock(&self.sandboxes), self.member.tag.to_string());
        if sandboxes.len() >= self.permits {
            return Err(Error::Full("it is simulated".into()).into());
        }
        let id = format!("{}{tag}", &new_id()[..ID_LEN - tag.len()]);
        let time = now();
        sandboxes.insert(id.clone(), (time, 0));
        lock(&self.by_age).insert((time, id.clone()));
        Ok((StatusCode::CREATED, Json(json!({ "sandboxID": id }))).into_response())
    }

    fn status(&self) -> Status {
        let (guests, permits) = (lock(&self.sandboxes).len() as u64, self.permits as u64);
        let (room, cached) = (permits - guests, (0..CACHED).map(aenv_cluster::wire::mix).collect());
        let (memory_bytes, available_bytes) = (2 * permits * GUEST_BYTES, (permits + room) * GUEST_BYTES);
        Status { guests, room, memory_bytes, available_bytes, processors: 64, cached, ..Status::default() }
    }

    /// The newest, each about as long as a real node's.
    fn list(&self, limit: usize) -> Response {
        let by_age = lock(&self.by_age);
        let show = |(time, id): &(Time, String)| json!({ "sandboxID": id, "startedAt": time, "metadata": { "filler": "x".repeat(280) } });
        let next = AppendHeaders((by_age.len() > limit).then_some(("x-next-token", "more")));
        (next, Json(Vec::from_iter(by_age.iter().rev().take(limit).map(show)))).into_response()
    }

    async fn answer(
        &self,
        method: &str,
        path: &[&str],
        target: Option<&str>,
        limit: usize,
    ) -> ApiResult<Response> {
        let id = match (method, path, target) {
            (.., Some(id)) | (_, &["sandboxes", id, ..], _) => id,
            ("POST", ["v2", "sandboxes"], _) => return self.create(),
            ("GET", ["v2", "sandboxes"], _) => return Ok(self.list(limit)),
            _ => return Ok(Json(self.status()).into_response()),
        };
        let found = lock(&self.sandboxes).get(id).copied();
        let (time, epoch) =
            found.ok_or(ApiError::new(StatusCode::NOT_FOUND, "it was routed to the wrong node"))?;
        match (method, path.last()) {
            ("POST", Some(&"pause")) => {
                let epoch = self.member.release(id).await?;
                lock(&self.sandboxes).insert(id.into(), (time, epoch));
            }
            ("POST", Some(&"connect")) if !self.member.acquire(id, epoch).await? => {
                return Err(ApiError::new(StatusCode::CONFLICT, "its ownership record is gone"));
            }
            ("DELETE", _) => {
                lock(&self.sandboxes).remove(id);
                lock(&self.by_age).remove(&(time, id.to_owned()));
                if epoch > 0 {
                    self.member
                        .change(vec![(self.member.read(Kind::Sandbox, id).await?, None)], None)
                        .await?;
                }
            }
            _ => {}
        }
        Ok(StatusCode::NO_CONTENT.into_response())
    }
}

impl Front for Handler {
    async fn handle(self, request: Request, _: Client) -> Response {
        let (head, body) = request.into_parts();
        let _ = aenv_api::read_body(body).await;
        let path: Vec<_> = head.uri.path().split('/').skip(1).collect();
        let target = head.headers.get("e2b-sandbox-id").and_then(|id| id.to_str().ok());
        let limit = head.uri.query().and_then(|query| query.strip_prefix("limit=")?.parse().ok());
        self.0.answer(head.method.as_str(), &path, target, limit.unwrap_or(100)).await.into_response()
    }

    fn health(&self) -> Response {
        StatusCode::NO_CONTENT.into_response()
    }
}
