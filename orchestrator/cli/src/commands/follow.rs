//! A build on the node: starting it, following its log, and cancelling it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::attach::Interruptions;
use crate::client::segment;
use crate::client::{Api, Refusal};
use crate::output;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a node that has stopped answering is waited for, since its server may be restarting.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// A signal ended the command, which has cleared up. It exits with this code.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted(pub u8);

#[derive(Clone, Deserialize)]
pub struct BuildId {
    #[serde(rename = "templateID", default)]
    pub template: String,
    #[serde(rename = "buildID")]
    id: String,
}

impl std::fmt::Display for BuildId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.template, self.id)
    }
}

impl BuildId {
    fn path(&self) -> String {
        format!("/templates/{}/builds/{}", segment(&self.template), segment(&self.id))
    }

    /// The builds that `NAME`, `NAME:TAG` or `NAME:BUILD` means, latest first: at least one.
    pub async fn find(api: &Api, reference: &str, only_unfinished: bool) -> Result<Vec<BuildId>> {
        let reference = reference.trim().to_ascii_lowercase();
        let (name, tag) = reference.split_once(':').unwrap_or((&reference, ""));
        let path = format!("/templates/{}/builds", segment(name));
        let statuses = ("statuses", if only_unfinished { "waiting,building" } else { "" });
        let mut builds: Vec<BuildId> = api.list(&path, &[statuses]).await?;
        if !tag.is_empty() {
            builds.retain(|build| build.id == tag);
            builds.extend(api.list::<BuildId>(&path, &[statuses, ("tags", tag)]).await?);
        }
        ensure!(
            !builds.is_empty(),
            "{reference} has no build{}",
            if only_unfinished { " under way" } else { "" }
        );
        Ok(builds.into_iter().map(|build| BuildId { template: name.into(), ..build }).collect())
    }

    /// Asks for a build, which then waits to be started.
    pub async fn register(api: &Api, request: &Value) -> Result<BuildId> {
        api.post("/v3/templates", request).await
    }

    pub async fn start(&self, api: &Api, plan: &Value) -> Result<()> {
        api.act(&format!("/v2{}", self.path()), plan).await
    }

    /// Asks for a build and starts it. Unless `wait` is absent, it is followed for up to so long. A signal
    /// meanwhile cancels it.
    pub async fn run(api: &Api, request: &Value, plan: &Value, wait: Option<Duration>) -> Result<BuildId> {
        let build = BuildId::register(api, request).await?;
        let mut interruptions = Interruptions::catch()?;
        let work = async {
            build.start(api, plan).await?;
            let Some(wait) = wait else { return Ok(()) };
            let outcome = tokio::time::timeout(wait, build.follow(api)).await;
            outcome
                .ok()
                .with_context(|| format!("it is still building; see `aenv template watch {build}`"))?
        };
        let code = match interruptions.unless_stopped(work).await {
            Ok(outcome) => return outcome.map(|()| build),
            Err(code) => code,
        };
        // A second signal gives up on a node that does not answer.
        match interruptions.unless_stopped(build.cancel(api)).await {
            Ok(Ok(report)) => output::tell(report),
            Ok(Err(error)) => output::complain(&error.context(format!("{build} was not cancelled"))),
            Err(_) => output::tell(format!("It may still be building; see `aenv template cancel {build}`.")),
        }
        Err(Interrupted(code).into())
    }

    /// Returns once the build has ended, with what to tell the user.
    pub async fn cancel(&self, api: &Api) -> Result<String> {
        api.act(&format!("{}/cancel", self.path()), &json!({})).await?;
        Ok(format!("Cancelled {self}."))
    }

    /// Prints the log until the build has ended.
    pub async fn follow(&self, api: &Api) -> Result<()> {
        self.follow_with(api, |line| output::tell(line)).await
    }

    /// The same, but gives each line to `log`.
    pub async fn follow_with(&self, api: &Api, mut log: impl FnMut(&str)) -> Result<()> {
        let mut offset = 0;
        loop {
            let report = self.report(api, offset).await?;
            let entries = report["logEntries"].as_array().map_or(&[][..], Vec::as_slice);
            offset += entries.len();
            for entry in entries.iter().filter(|entry| entry["level"] != "error") {
                // Of a progress bar, the last state.
                let line = entry["message"].as_str().and_then(|line| line.rsplit('\r').next());
                log(&console::strip_ansi_codes(line.unwrap_or_default()).replace('\t', "    "));
            }
            match report["status"].as_str() {
                _ if !entries.is_empty() => {}
                Some("ready") => return Ok(()),
                Some("error") => {
                    bail!("{}", report["reason"]["message"].as_str().unwrap_or("the build failed"))
                }
                _ => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    }

    async fn report(&self, api: &Api, offset: usize) -> Result<Value> {
        let (path, offset, began) = (format!("{}/status", self.path()), offset.to_string(), Instant::now());
        let may_pass = |error: &anyhow::Error| {
            !error.is::<Refusal>() || Refusal::has_status(error, StatusCode::SERVICE_UNAVAILABLE)
        };
        loop {
            match api.get(&path, &[("logsOffset", &offset)]).await {
                Err(error) if may_pass(&error) && began.elapsed() < RECONNECT_TIMEOUT => {
                    tokio::time::sleep(POLL_INTERVAL).await;
                }
                outcome => return outcome,
            }
        }
    }
}
