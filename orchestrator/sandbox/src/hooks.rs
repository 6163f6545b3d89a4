//! The operator's extension: an HTTP service that hears of each start and stop of a guest, as AgentENV
//! defines it. Any failure but that of `stop` fails the operation.

use std::time::Duration;

use aenv_common::describe;
use aenv_network::Uplink;
use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::{Request, Uri};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::error::{Error, Result};
use crate::http::{self, BoxError};
use crate::record::Record;
use aenv_types::{ExtensionParams, new_id};

const HOOK_TIMEOUT: Duration = Duration::from_secs(5);

/// Where the extension is.
#[derive(Clone, Debug)]
pub struct Hooks {
    authority: String,
    address: String,
    prefix: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    extra_boot_args: Option<String>,
    custom_extension_params: Option<ExtensionParams>,
}

/// One run of a guest that the extension was told of. Dropping it sends `stop`, without waiting.
pub(crate) struct Announced {
    pub extra_boot_args: String,
    pub instance_id: String,
    sandbox_id: String,
    hooks: Hooks,
}

impl Announced {
    fn identity(&self) -> Value {
        json!({ "sandboxId": self.sandbox_id, "sandboxInstanceId": self.instance_id })
    }
}

impl Hooks {
    /// The extension at an `http://` URL.
    pub fn new(url: &str) -> Result<Hooks> {
        let invalid =
            || Error::Invalid(format!("the extension's URL must be http://HOST[:PORT][/PATH], not {url:?}"));
        let uri: Uri = url.trim().parse().map_err(|_| invalid())?;
        let authority = uri.authority().filter(|_| uri.scheme_str() == Some("http")).ok_or_else(invalid)?;
        Ok(Hooks {
            authority: authority.to_string(),
            address: format!("{}:{}", authority.host(), authority.port_u16().unwrap_or(80)),
            prefix: uri.path().trim_end_matches('/').to_owned(),
        })
    }

    async fn call(&self, hook: &'static str, body: &Value) -> Result<Bytes> {
        let call = async {
            let request = Request::post(format!("{}/sandbox-hook/{hook}", self.prefix))
                .header(HOST, &self.authority)
                .header(CONTENT_TYPE, "application/json")
                .body(Full::from(body.to_string()))?;
            let stream = TcpStream::connect(&self.address).await?;
            http::read_success(http::exchange(stream, request).await?).await
        };
        let answer = tokio::time::timeout(HOOK_TIMEOUT, call).await;
        answer
            .unwrap_or_else(|_| Err(BoxError::from(format!("no answer within {HOOK_TIMEOUT:?}"))))
            .map_err(|error| Error::Hook { hook, reason: describe(&*error) })
    }

    async fn ask(&self, hook: &'static str, body: &Value) -> Result<Answer> {
        let answer = self.call(hook, body).await?;
        if answer.trim_ascii().is_empty() {
            return Ok(Answer::default());
        }
        let answer: Option<Answer> = serde_json::from_slice(&answer)
            .map_err(|error| Error::Hook { hook, reason: error.to_string() })?;
        Ok(answer.unwrap_or_default())
    }

    /// A run of a guest that the extension knows of.
    pub(crate) fn announced(&self, sandbox_id: &str, instance_id: String) -> Announced {
        Announced {
            extra_boot_args: String::new(),
            instance_id,
            sandbox_id: sandbox_id.into(),
            hooks: self.clone(),
        }
    }

    /// Announces a guest that is about to boot, or to be restored.
    pub(crate) async fn start(
        &self,
        sandbox: &Record,
        uplink: Option<&Uplink>,
        boots: bool,
    ) -> Result<Announced> {
        // Made first: an extension whose answer was lost must still hear `stop`.
        let mut announced = self.announced(&sandbox.id, new_id());
        let mut body = announced.identity();
        body["networkNamespacePath"] = uplink.and_then(Uplink::namespace_path).unwrap_or_default().into();
        body["hostInteractionIp"] =
            uplink.map(|uplink| uplink.address().to_string()).unwrap_or_default().into();
        body["customExtensionParams"] = sandbox.extension_params.clone().into();
        if boots {
            announced.extra_boot_args =
                self.ask("start-fresh", &body).await?.extra_boot_args.unwrap_or_default();
        } else {
            self.call("start-resume", &body).await?;
        }
        Ok(announced)
    }

    /// Has the extension apply a client's patch; returns the whole parameters.
    pub(crate) async fn patch(&self, sandbox_id: &str, patch: ExtensionParams) -> Result<ExtensionParams> {
        let answer = self.ask("patch-params", &json!({ "sandboxId": sandbox_id, "patch": patch })).await?;
        let params = answer.custom_extension_params.unwrap_or_default();
        aenv_types::check_params(&params)?;
        Ok(params)
    }
}

impl Drop for Announced {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let (hooks, instance) = (self.hooks.clone(), self.identity());
            runtime.spawn(async move {
                if let Err(error) = hooks.call("stop", &instance).await {
                    tracing::warn!("{error}");
                }
            });
        }
    }
}
