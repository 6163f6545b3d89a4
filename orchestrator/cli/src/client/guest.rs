//! A sandbox's daemon, reached through the node's proxy. Nothing that it answers is trusted.

use aenv_guest_protocol::ENVD_PORT;
use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::body::Incoming;
use hyper::http::request::Builder;
use hyper::upgrade::Upgraded;
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::Sandbox;
use super::http::{Body, Http, Reader, Refusal, read_json, reader, whole_body};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    r#type: String,
    size: String,
    pub mode: u32,
    pub modified_time: String,
    /// The other fields then describe what it leads to.
    pub symlink_target: Option<String>,
}

impl Entry {
    pub fn is_directory(&self) -> bool {
        self.r#type == "FILE_TYPE_DIRECTORY"
    }

    pub fn size(&self) -> Option<u64> {
        self.size.parse().ok()
    }
}

#[derive(Clone)]
pub struct Guest {
    http: Http,
    sandbox_id: String,
    token: Option<String>,
    user: Option<String>,
}

impl Guest {
    pub(super) fn new(http: Http, sandbox: &Sandbox, user: Option<String>) -> Self {
        Self { http, sandbox_id: sandbox.id.clone(), token: sandbox.envd_access_token.clone(), user }
    }

    pub fn as_user(&self, user: String) -> Self {
        Self { user: Some(user), ..self.clone() }
    }

    fn request(&self, method: Method, path: &str, query: &[(&str, &str)]) -> Builder {
        let credentials =
            self.user.as_ref().map(|user| format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:"))));
        let request = self.http.request(method, path, query);
        let mut request =
            request.header("e2b-sandbox-id", &self.sandbox_id).header("e2b-sandbox-port", ENVD_PORT);
        for (name, value) in [("x-access-token", &self.token), ("authorization", &credentials)] {
            if let Some(value) = value {
                request = request.header(name, value);
            }
        }
        request
    }

    pub(super) async fn call<T: DeserializeOwned>(&self, method: &str, message: &Value) -> Result<T> {
        read_json(self.http.send_json(self.request(Method::POST, method, &[]), message).await?).await
    }

    pub(super) async fn call_streaming(&self, method: &str, frames: Body) -> Result<Incoming> {
        let request =
            self.request(Method::POST, method, &[]).header("content-type", "application/connect+json");
        Ok(self.http.send(request, frames).await?.into_body())
    }

    pub async fn stat(&self, path: &str) -> Result<Entry> {
        #[derive(Deserialize)]
        struct Answer {
            entry: Entry,
        }
        Ok(self.call::<Answer>("/filesystem.Filesystem/Stat", &json!({ "path": path })).await?.entry)
    }

    /// Makes a directory and its parents, unless it exists.
    pub async fn ensure_directory(&self, path: &str) -> Result<()> {
        match self.call::<IgnoredAny>("/filesystem.Filesystem/MakeDir", &json!({ "path": path })).await {
            Err(error) if Refusal::has_status(&error, StatusCode::CONFLICT) => Ok(()),
            made => made.map(drop),
        }
    }

    /// A connection to a TCP port in the sandbox.
    pub async fn connect(&self, port: u16) -> Result<TokioIo<Upgraded>> {
        let request = self.request(Method::GET, "/tcp", &[("port", &port.to_string())]);
        let request = request.header("connection", "upgrade").header("upgrade", "tcp");
        Ok(TokioIo::new(hyper::upgrade::on(self.http.send(request, whole_body("")).await?).await?))
    }

    async fn transfer(&self, method: Method, route: &str, path: &str, body: Body) -> Result<Incoming> {
        let query = [("path", path), ("username", self.user.as_deref().unwrap_or_default())];
        Ok(self.http.send(self.request(method, route, &query), body).await?.into_body())
    }

    pub async fn read_file(&self, path: &str) -> Result<Reader> {
        self.transfer(Method::GET, "/files", path, whole_body("")).await.map(reader)
    }

    /// A tar stream of what is in `directory`.
    pub async fn read_archive(&self, directory: &str) -> Result<Reader> {
        self.transfer(Method::GET, "/archive", directory, whole_body("")).await.map(reader)
    }

    /// Unpacks a tar stream into `directory`, which is made if it is missing.
    pub async fn write_archive(&self, directory: &str, archive: Body) -> Result<()> {
        self.transfer(Method::POST, "/archive", directory, archive).await.map(drop)
    }
}
