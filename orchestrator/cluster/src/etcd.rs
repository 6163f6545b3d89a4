//! A client of etcd, for the keys under one prefix.
//!
//! It speaks to the JSON gateway that every etcd serves, because the gRPC crates need `protoc` to build.
//! A request goes to the next endpoint only if it cannot have reached the last.

mod follow;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use aenv_common::describe;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response, Uri};
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

pub use self::follow::{Change, Follower};
use crate::secret::provider;
use crate::wire::connector;
use crate::{Error, Key, Result};

const TIMEOUT: Duration = Duration::from_secs(5);
const PAGE: usize = 2000;
/// In etcd's errors: the token has expired, the member has forgotten it, or the accounts have changed.
const STALE_TOKEN: [&str; 2] = ["invalid auth token", "auth store is old"];

/// How to reach etcd.
#[derive(Clone, Default)]
pub struct EtcdConfig {
    /// The URLs of its members.
    pub endpoints: Vec<String>,
    /// Keeps clusters apart that share it.
    pub cluster: String,
    /// In PEM: who signed its certificates, in place of the system's authorities.
    pub authority: Option<String>,
    /// In PEM: the client's certificate chain and key.
    pub identity: Option<(String, String)>,
    /// A user's name and password.
    pub account: Option<(String, String)>,
}

/// A key, without the cluster's prefix, and its value.
#[derive(Clone, Debug)]
pub struct Pair {
    /// The key.
    pub key: String,
    /// Its JSON.
    pub value: Vec<u8>,
    /// etcd's revision when it was last written.
    pub revision: i64,
}

impl Pair {
    /// Reads the value.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.value)
            .map_err(|error| Error::Invalid(format!("cannot read {} in etcd: {error}", self.key)))
    }
}

/// One step of a transaction.
pub(crate) enum Step {
    Get(Key),
    /// With the lease that it lasts for, or 0.
    Put(Key, Value, i64),
    Delete(Key),
}

/// A client. Clones are cheap.
#[derive(Clone)]
pub struct Etcd(Arc<Inner>);

struct Inner {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    config: EtcdConfig,
    prefix: String,
    /// Counts failures, and so chooses the endpoint.
    turn: AtomicUsize,
    token: Mutex<Option<String>>,
}

/// The gateway writes 64-bit numbers as strings, and leaves zeros out.
fn number(value: &Value) -> i64 {
    value.as_i64().or_else(|| value.as_str()?.parse().ok()).unwrap_or(0)
}

/// The message of an error, which a stream puts one level deeper.
fn complaint(answer: &Value) -> Option<&str> {
    answer.pointer("/error/message").or(answer.get("message"))?.as_str()
}

fn tls(config: &EtcdConfig) -> Result<ClientConfig, Box<dyn std::error::Error>> {
    let chain = |pem: &str| CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = match &config.authority {
        None if config.endpoints.iter().any(|url| url.starts_with("https")) => builder.with_native_roots()?,
        authority => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(chain(authority.as_deref().unwrap_or_default())?);
            if authority.is_some() && roots.is_empty() {
                return Err("the authority is not a certificate in PEM form".into());
            }
            builder.with_root_certificates(roots)
        }
    };
    Ok(match &config.identity {
        Some((certificate, key)) => builder
            .with_client_auth_cert(chain(certificate)?, PrivateKeyDer::from_pem_slice(key.as_bytes())?)?,
        None => builder.with_no_client_auth(),
    })
}

impl Etcd {
    /// Checks the settings. No request is made.
    pub fn new(mut config: EtcdConfig) -> Result<Etcd> {
        for url in &mut config.endpoints {
            *url = url.trim().trim_end_matches('/').to_ascii_lowercase();
            let is_fit = |uri: Uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.path() == "/";
            if !url.parse().is_ok_and(is_fit) {
                return Err(Error::Invalid(format!("{url:?} is not a URL of etcd, like https://etcd:2379")));
            }
        }
        if config.endpoints.is_empty() || config.cluster.contains('/') {
            return Err(Error::Invalid("a cluster needs a URL of etcd, and a name without '/'".into()));
        }
        let tls = tls(&config).map_err(|error| Error::Invalid(format!("TLS for etcd: {error}")))?;
        let https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
        let client = Client::builder(TokioExecutor::new()).build(https.wrap_connector(connector()));
        let prefix = format!("aenv/v1/{}/", config.cluster);
        Ok(Etcd(Arc::new(Inner {
            client,
            config,
            prefix,
            turn: AtomicUsize::new(0),
            token: Mutex::default(),
        })))
    }

    async fn post(&self, path: &str, body: &Value, token: Option<&str>) -> Result<Response<Incoming>> {
        let (endpoints, first) = (&self.0.config.endpoints, self.turn());
        let mut failure = String::new();
        for turn in first..first + endpoints.len() {
            let endpoint = &endpoints[turn % endpoints.len()];
            // A member that is cut off from the others then fails, where it would have kept silent.
            let mut request =
                Request::post(format!("{endpoint}/v3/{path}")).header("grpc-metadata-hasleader", "true");
            if let Some(token) = token {
                request = request.header("authorization", token);
            }
            let request =
                request.body(Full::from(body.to_string())).map_err(|error| Error::Etcd(error.to_string()))?;
            let (cause, may_have_arrived) =
                match tokio::time::timeout(TIMEOUT, self.0.client.request(request)).await {
                    Ok(Ok(response)) => return Ok(response),
                    Ok(Err(error)) => (describe(&error), !error.is_connect()),
                    Err(_) => ("no answer came in time".into(), true),
                };
            self.0.turn.fetch_max(turn + 1, Ordering::Relaxed);
            failure = format!("{endpoint}: {cause}");
            if may_have_arrived {
                break;
            }
        }
        Err(Error::Etcd(failure))
    }

    /// An answer's JSON, which may be an error's.
    async fn read(response: Response<Incoming>) -> Result<Value> {
        let body = tokio::time::timeout(TIMEOUT, response.into_body().collect()).await;
        let body =
            body.ok().and_then(Result::ok).ok_or(Error::Etcd("its answer broke off".into()))?.to_bytes();
        serde_json::from_slice(&body)
            .map_err(|_| Error::Etcd(format!("{:.200}", String::from_utf8_lossy(&body).trim())))
    }

    /// Turns an error's JSON into the error, after which the next endpoint is tried.
    fn check(&self, answer: Value) -> Result<Value> {
        let Some(message) = complaint(&answer) else { return Ok(answer) };
        self.0.turn.fetch_add(1, Ordering::Relaxed);
        Err(Error::Etcd(message.into()))
    }

    /// The account's token, which is fetched anew if it is `stale`.
    async fn token(&self, stale: Option<&str>) -> Result<Option<String>> {
        let Some((name, password)) = &self.0.config.account else { return Ok(None) };
        let mut token = self.0.token.lock().await;
        if token.is_none() || token.as_deref() == stale {
            let account = json!({ "name": name, "password": password });
            let answer =
                self.check(Self::read(self.post("auth/authenticate", &account, None).await?).await?)?;
            *token = answer["token"].as_str().map(Into::into);
        }
        Ok(token.clone())
    }

    async fn call(&self, path: &str, body: Value) -> Result<Value> {
        let token = self.token(None).await?;
        let mut answer = Self::read(self.post(path, &body, token.as_deref()).await?).await?;
        let is_stale =
            complaint(&answer).is_some_and(|text| STALE_TOKEN.iter().any(|words| text.contains(words)));
        if token.is_some() && is_stale {
            let token = self.token(token.as_deref()).await?;
            answer = Self::read(self.post(path, &body, token.as_deref()).await?).await?;
        }
        self.check(answer)
    }

    fn encode(&self, key: &str) -> String {
        BASE64_STANDARD.encode(format!("{}{key}", self.0.prefix))
    }

    /// The bounds of all keys that begin with `folder`. No key has a byte as high as the end's.
    fn range(&self, folder: &str) -> Value {
        json!({ "key": self.encode(folder), "range_end": self.encode(&format!("{folder}\u{10ffff}")) })
    }

    fn pair(&self, json: &Value) -> Option<Pair> {
        let decode = |name: &str| BASE64_STANDARD.decode(json[name].as_str().unwrap_or_default()).ok();
        let key = String::from_utf8(decode("key")?).ok()?.strip_prefix(&self.0.prefix)?.to_owned();
        Some(Pair { key, value: decode("value")?, revision: number(&json["mod_revision"]) })
    }

    /// Takes all the steps at once, if each of the keys is still at its revision, which is 0 for one that
    /// is absent. Gives what each step read.
    pub(crate) async fn transact(
        &self,
        unchanged: &[(Key, i64)],
        steps: &[Step],
    ) -> Result<Option<Vec<Option<Pair>>>> {
        let encode = |key: &Key| self.encode(&key.to_string());
        let compare = unchanged.iter().map(|(key, revision)| {
            json!({ "key": encode(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision.to_string() })
        });
        let success = steps.iter().map(|step| match step {
            Step::Get(key) => json!({ "request_range": { "key": encode(key) } }),
            Step::Delete(key) => json!({ "request_delete_range": { "key": encode(key) } }),
            Step::Put(key, value, lease) => {
                let value = BASE64_STANDARD.encode(value.to_string());
                json!({ "request_put": { "key": encode(key), "value": value, "lease": lease.to_string() } })
            }
        });
        let body = json!({ "compare": Value::from_iter(compare), "success": Value::from_iter(success) });
        let answer = self.call("kv/txn", body).await?;
        let read = |step| self.pair(&answer["responses"][step]["response_range"]["kvs"][0]);
        Ok((answer["succeeded"] == true).then(|| (0..steps.len()).map(read).collect()))
    }

    /// The keys as they all are at one moment.
    pub async fn get<const N: usize>(&self, keys: [Key; N]) -> Result<[Option<Pair>; N]> {
        let pairs = self.transact(&[], &keys.map(Step::Get)).await?;
        pairs.and_then(|pairs| pairs.try_into().ok()).ok_or(Error::Etcd("it refused a read".into()))
    }

    /// The ID of the volume with this name, or else `reference` itself.
    pub async fn volume_id(&self, reference: &str) -> Result<String> {
        let [id] = self.get([Key::VolumeName(reference.into())]).await?;
        id.map_or_else(|| Ok(reference.into()), |id| id.parse())
    }

    /// Writes a key, whatever it held.
    pub async fn put(&self, key: Key, value: Value) -> Result<()> {
        self.transact(&[], &[Step::Put(key, value, 0)]).await.map(drop)
    }

    /// All keys that begin with `folder`, and the revision at which they were so.
    pub async fn list(&self, folder: &str) -> Result<(Vec<Pair>, i64)> {
        let (mut request, mut pairs, mut revision) = (self.range(folder), Vec::new(), 0);
        loop {
            (request["limit"], request["revision"]) = (PAGE.into(), revision.to_string().into());
            let answer = self.call("kv/range", request.clone()).await?;
            if revision == 0 {
                revision = number(&answer["header"]["revision"]);
            }
            pairs.extend(answer["kvs"].as_array().into_iter().flatten().filter_map(|pair| self.pair(pair)));
            match pairs.last().filter(|_| answer["more"] == true) {
                Some(Pair { key, .. }) => request["key"] = self.encode(&format!("{key}\0")).into(),
                None => return Ok((pairs, revision)),
            }
        }
    }

    pub(crate) async fn grant(&self, lifetime: Duration) -> Result<i64> {
        Ok(number(&self.call("lease/grant", json!({ "TTL": lifetime.as_secs() })).await?["ID"]))
    }

    /// Says whether the lease was still there. An endpoint that takes longer than `time_limit` is left.
    pub(crate) async fn renew(&self, lease: i64, time_limit: Duration) -> Result<bool> {
        let turn = self.turn();
        let call = self.call("lease/keepalive", json!({ "ID": lease.to_string() }));
        let answer = tokio::time::timeout(time_limit, call).await.map_err(|_| {
            self.0.turn.fetch_max(turn + 1, Ordering::Relaxed);
            Error::Etcd("no answer came in time".into())
        });
        Ok(number(&answer??["result"]["TTL"]) > 0)
    }

    fn turn(&self) -> usize {
        self.0.turn.load(Ordering::Relaxed)
    }
}
