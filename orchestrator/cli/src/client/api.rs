//! The node's API, and finding sandboxes and snapshots by the start of their IDs.

use anyhow::{Result, anyhow, bail, ensure};
use hyper::body::Incoming;
use hyper::{Method, Response, StatusCode};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio_util::io::ReaderStream;

use super::http::{Http, Reader, Refusal, read_json, reader, segment, streamed_body, whole_body};
use super::sandbox::Sandbox;
use super::{Credentials, Guest};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Snapshot {
    #[serde(rename = "snapshotID")]
    pub id: String,
    pub names: Vec<String>,
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    pub own_bytes: u64,
    pub shared_bytes: u64,
    pub created_at: String,
}

impl Snapshot {
    /// The path of one of its routes: `rest` starts with a slash.
    pub fn path(&self, rest: &str) -> String {
        format!("/snapshots/{}{rest}", segment(&self.id))
    }
}

#[derive(Clone)]
pub struct Api {
    http: Http,
    key: String,
}

impl Api {
    pub fn new(credentials: &Credentials) -> Result<Self> {
        Ok(Self { http: Http::new(&credentials.url)?, key: credentials.api_key.clone() })
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> Result<Response<Incoming>> {
        let request = self.http.request(method, path, query).header("x-api-key", &self.key);
        let sent = match body {
            Some(body) => self.http.send_json(request, body).await,
            None => self.http.send(request, whole_body("")).await,
        };
        if let Some(nodes) = sent.as_ref().ok().and_then(|response| response.headers().get("x-missing-nodes"))
        {
            static WARNING: std::sync::Once = std::sync::Once::new();
            WARNING.call_once(|| {
                eprintln!("aenv: lists lack what is on these nodes, which did not answer: {nodes:?}")
            });
        }
        sent.map_err(|error| {
            let is_refused = Refusal::has_status(&error, StatusCode::UNAUTHORIZED);
            if is_refused {
                anyhow!("the node refuses the API key; set E2B_API_KEY, or run `aenv auth`")
            } else {
                error
            }
        })
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<T> {
        read_json(self.send(Method::GET, path, query, None).await?).await
    }

    /// The body of a GET, as it comes.
    pub async fn stream(&self, path: &str, query: &[(&str, &str)]) -> Result<Reader> {
        Ok(reader(self.send(Method::GET, path, query, None).await?.into_body()))
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        read_json(self.send(Method::POST, path, &[], Some(body)).await?).await
    }

    /// A POST's answer, with the node's own account of where the time went: stages and their milliseconds.
    pub async fn post_timed<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &Value,
    ) -> Result<(T, Vec<(String, f64)>)> {
        let response = self.send(Method::POST, path, &[], Some(body)).await?;
        let header = response.headers().get("server-timing").and_then(|value| value.to_str().ok());
        let stages = header.unwrap_or_default().split(',').filter_map(|stage| {
            let (name, milliseconds) = stage.trim().split_once(";dur=")?;
            Some((name.to_owned(), milliseconds.parse().ok()?))
        });
        let stages = stages.collect();
        Ok((read_json(response).await?, stages))
    }

    /// A POST whose answer does not matter.
    pub async fn act(&self, path: &str, body: &Value) -> Result<()> {
        self.post::<IgnoredAny>(path, body).await.map(drop)
    }

    pub async fn patch(&self, path: &str, body: &Value) -> Result<()> {
        self.send(Method::PATCH, path, &[], Some(body)).await.map(drop)
    }

    /// Sends a file to a signed link.
    pub async fn put_file(&self, path_and_query: &str, file: std::fs::File) -> Result<()> {
        let body = streamed_body(ReaderStream::with_capacity(tokio::fs::File::from_std(file), 256 << 10));
        self.http.send(self.http.request(Method::PUT, path_and_query, &[]), body).await.map(drop)
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.send(Method::DELETE, path, &[], None).await.map(drop)
    }

    /// Every page of a list.
    pub async fn list<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<Vec<T>> {
        let (mut items, mut token) = (Vec::new(), None::<String>);
        loop {
            let mut query = query.to_vec();
            query.extend(token.as_deref().map(|token| ("nextToken", token)));
            let response = self.send(Method::GET, path, &query, None).await?;
            token = response
                .headers()
                .get("x-next-token")
                .and_then(|token| Some(token.to_str().ok()?.to_owned()));
            items.extend(read_json::<Vec<T>>(response).await?);
            if token.is_none() {
                return Ok(items);
            }
        }
    }

    /// The sandbox whose ID is, or starts with, `reference`.
    pub async fn sandbox(&self, reference: &str) -> Result<Sandbox> {
        let reference = reference.trim().to_ascii_lowercase();
        let id = |sandbox: Sandbox| sandbox.id;
        self.find("sandbox", "/sandboxes", "/v2/sandboxes", &reference, id, "aenv list").await
    }

    /// The snapshot or template that `reference` names, or whose ID starts with it.
    pub async fn snapshot(&self, reference: &str) -> Result<Snapshot> {
        let id = |snapshot: Snapshot| snapshot.id;
        self.find("snapshot", "/snapshots", "/snapshots", reference.trim(), id, "aenv tree").await
    }

    async fn find<T: DeserializeOwned>(
        &self,
        noun: &str,
        route: &str,
        list_route: &str,
        reference: &str,
        id_of: fn(T) -> String,
        listing_command: &str,
    ) -> Result<T> {
        ensure!(!reference.is_empty(), "the {noun}'s ID is empty");
        let fetch = async |id: &str| self.get(&format!("{route}/{}", segment(id)), &[]).await;
        let mut refusal = match fetch(reference).await {
            Err(error) if Refusal::is_not_found(&error) => error.downcast::<Refusal>()?,
            found => return found,
        };
        let mut ids: Vec<_> = self.list(list_route, &[]).await?.into_iter().map(id_of).collect();
        ids.retain(|id| id.starts_with(reference));
        match ids.as_slice() {
            [id] => fetch(id).await,
            [] => {
                refusal.message += &format!("; `{listing_command}` shows what there is");
                Err(refusal.into())
            }
            [a, b, ..] => bail!(
                "{} IDs start with {reference}, such as {a} and {b}; give more of the {noun}'s",
                ids.len()
            ),
        }
    }

    /// Resumes it if it is paused, and has it live for at least `seconds`.
    pub async fn connect(&self, sandbox: &Sandbox, seconds: u32) -> Result<Sandbox> {
        self.post(&format!("/v2{}", sandbox.path("/connect")), &json!({ "timeout": seconds })).await
    }

    /// The daemon of a running sandbox, acting as `user`.
    pub fn guest(&self, sandbox: &Sandbox, user: Option<String>) -> Guest {
        Guest::new(self.http.clone(), sandbox, user)
    }
}
