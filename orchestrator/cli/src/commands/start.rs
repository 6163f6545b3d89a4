//! `aenv start` and `aenv run`: the commands that create a sandbox.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;

use super::attach::Interruptions;
use super::exec::{CommandLine, Session};
use super::template::image_for_node;
use super::{DEFAULT_LIFETIME_SECONDS, LEASE_SECONDS, values};
use crate::client::{Api, Refusal, Sandbox};
use crate::output;

#[derive(Args)]
struct Blueprint {
    /// A template or a snapshot, by name or ID; an image, as docker://REF; with --cold, any OCI image
    target: String,
    /// Boot an OCI image
    #[arg(long)]
    cold: bool,
    /// Its vCPUs [default: the template's]
    #[arg(long, visible_alias = "cpu-count", value_name = "N")]
    cpu: Option<u32>,
    /// Its memory, in MiB or as in 2GiB [default: the template's]
    #[arg(long, visible_aliases = ["memory-mb", "mem"], value_name = "SIZE", value_parser = values::mebibytes)]
    memory: Option<u32>,
    /// The size of the disk that --cold makes
    #[arg(long, visible_alias = "disk-mb", value_name = "SIZE", value_parser = values::mebibytes, requires = "cold")]
    disk_size_mb: Option<u32>,
    /// Set a variable for all of its commands
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::pair)]
    env: Vec<(String, String)>,
    /// Label it
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
    /// Mount a volume, by its name or ID
    #[arg(short, long, value_name = "PATH=NAME", value_parser = values::pair)]
    volume: Vec<(String, String)>,
    /// Cut it off from the internet
    #[arg(long)]
    no_internet: bool,
    #[command(flatten)]
    recording: super::recording::Choice,
    /// Take a checkpoint after each command, and keep this many
    #[arg(long, value_name = "N")]
    checkpoints: Option<u32>,
    /// AgentENV's flag. Here every sandbox has an access token.
    #[arg(long, hide = true)]
    secure: bool,
}

impl Blueprint {
    async fn create(&self, api: &Api, lifetime: u32, pauses: bool) -> Result<Sandbox> {
        let mut request = json!({
            "timeout": lifetime,
            "autoPause": pauses,
            "secure": true,
            "cpuCount": self.cpu,
            "memoryMB": self.memory,
            "envVars": self.env.iter().cloned().collect::<BTreeMap<_, _>>(),
            "metadata": self.metadata.iter().cloned().collect::<BTreeMap<_, _>>(),
            "volumeMounts": Vec::from_iter(self.volume.iter().map(|(path, name)| json!({ "path": path, "name": name }))),
            "checkpoints": self.checkpoints.map(|keep| json!({ "after": "command", "keep": keep })),
            "allowInternetAccess": self.no_internet.then_some(false),
            "network": self.recording.network(),
        });
        if self.cold {
            request["image"] = image_for_node(api, &self.target).await?.into();
            request["diskSizeMB"] = self.disk_size_mb.into();
            return api.post("/sandboxes-cold", &request).await.context("the node did not boot the image");
        }
        request["templateID"] = self.target.as_str().into();
        match api.post("/v2/sandboxes", &request).await {
            // It may be the start of a snapshot's ID, which an image's name never is.
            Err(error) if Refusal::is_not_found(&error) && !self.target.contains("://") => {
                request["templateID"] = api.snapshot(&self.target).await?.id.into();
                api.post("/v2/sandboxes", &request).await
            }
            created => created,
        }
    }
}

#[derive(Args)]
pub struct Start {
    #[command(flatten)]
    blueprint: Blueprint,
    /// How long it runs before it is paused, in seconds or as in 10m
    #[arg(long, value_name = "TIME", default_value_t = DEFAULT_LIFETIME_SECONDS, value_parser = values::seconds)]
    timeout: u32,
    /// Print its ID instead of opening a shell
    #[arg(short, long, conflicts_with_all = ["user", "workdir"])]
    detach: bool,
    #[command(flatten)]
    session: Session,
}

impl Start {
    pub async fn run(self, api: &Api) -> Result<ExitCode> {
        let sandbox = self.blueprint.create(api, self.timeout, true).await?;
        let id = &sandbox.id;
        if self.detach {
            output::line(output::inert(id))?;
            return Ok(ExitCode::SUCCESS);
        }
        output::tell(format!("Started sandbox {id}."));
        let interruptions = &mut Interruptions::catch()?;
        let code =
            self.session.run(api, &sandbox, CommandLine::shell(), BTreeMap::new(), interruptions).await?;
        output::tell(format!("The sandbox stays. Go back with `aenv connect {id}`, or `aenv delete` it."));
        Ok(code)
    }
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    blueprint: Blueprint,
    #[command(flatten)]
    session: Session,
    #[command(flatten)]
    command_line: CommandLine,
}

impl Run {
    /// Should this process be killed, the sandbox goes when its lease runs out.
    pub async fn run(self, api: &Api) -> Result<ExitCode> {
        let sandbox = self.blueprint.create(api, LEASE_SECONDS, false).await?;
        let interruptions = &mut Interruptions::catch()?;
        let outcome =
            self.session.run(api, &sandbox, self.command_line, BTreeMap::new(), interruptions).await;
        if let Ok(Err(error)) = interruptions.unless_stopped(api.delete(&sandbox.path(""))).await
            && !Refusal::is_not_found(&error)
        {
            output::complain(&error.context(format!("sandbox {} is left to expire", sandbox.id)));
        }
        outcome
    }
}
