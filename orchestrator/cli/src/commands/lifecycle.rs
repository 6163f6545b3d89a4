//! `aenv pause`, `resume`, `timeout`, `delete` and `fork`.

use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::{DEFAULT_LIFETIME_SECONDS, for_each, running_sandbox, values};
use crate::client::{Api, Refusal, Sandbox};
use crate::output;

#[derive(Args)]
pub struct Pause {
    /// The sandboxes' IDs
    #[arg(required = true)]
    sandboxes: Vec<String>,
    /// Keep only the disk, so that resuming is a reboot
    #[arg(long)]
    no_memory: bool,
    #[command(flatten)]
    wait: super::repo::Wait,
}

impl Pause {
    pub async fn run(self, api: &Api) -> ExitCode {
        let pause = async |reference: &str| {
            let sandbox = api.sandbox(reference).await?;
            let path = sandbox.path("/pause") + self.wait.query();
            match api.act(&path, &json!({ "memory": !self.no_memory })).await {
                Err(error) if Refusal::has_status(&error, StatusCode::CONFLICT) => {
                    Ok(format!("{} was paused already.", sandbox.id))
                }
                paused => paused.map(|()| format!("Paused {}.", sandbox.id)),
            }
        };
        for_each(&self.sandboxes, pause).await
    }
}

#[derive(Args)]
pub struct Resume {
    /// The sandboxes' IDs
    #[arg(required = true)]
    sandboxes: Vec<String>,
    /// How long they run from now, in seconds or as in 10m
    #[arg(long, value_name = "TIME", default_value_t = DEFAULT_LIFETIME_SECONDS, value_parser = values::seconds)]
    timeout: u32,
}

impl Resume {
    pub async fn run(self, api: &Api) -> ExitCode {
        let resume = async |reference: &str| {
            let sandbox = api.sandbox(reference).await?;
            let id = api.connect(&sandbox, self.timeout).await?.id;
            Ok(if sandbox.is_paused() {
                format!("Resumed {id}.")
            } else {
                format!("{id} was running already.")
            })
        };
        for_each(&self.sandboxes, resume).await
    }
}

#[derive(Args)]
pub struct Timeout {
    /// The sandbox's ID
    sandbox: String,
    /// In seconds, or as in 10m
    #[arg(value_parser = values::seconds)]
    time: u32,
}

impl Timeout {
    pub async fn run(self, api: &Api) -> Result<()> {
        let (sandbox, seconds) = (api.sandbox(&self.sandbox).await?, self.time);
        let id = &sandbox.id;
        ensure!(!sandbox.is_paused(), "{id} is paused; use `aenv resume {id} --timeout {seconds}`");
        api.act(&sandbox.path("/timeout"), &json!({ "timeout": seconds })).await?;
        output::tell(format!("{id} runs for another {seconds} s."));
        Ok(())
    }
}

#[derive(Args)]
pub struct Delete {
    /// The sandboxes' IDs
    #[arg(required = true)]
    sandboxes: Vec<String>,
}

impl Delete {
    pub async fn run(self, api: &Api) -> ExitCode {
        let delete = async |reference: &str| {
            let sandbox = api.sandbox(reference).await?;
            api.delete(&sandbox.path("")).await.map(|()| format!("Deleted {}.", sandbox.id))
        };
        for_each(&self.sandboxes, delete).await
    }
}

#[derive(Args)]
pub struct Fork {
    /// The parent's ID
    sandbox: String,
    /// How many children
    #[arg(short = 'n', long, default_value_t = 1, value_name = "N")]
    count: u32,
    /// How long they run, in seconds or as in 10m
    #[arg(long, value_name = "TIME", default_value_t = DEFAULT_LIFETIME_SECONDS, value_parser = values::seconds)]
    timeout: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Child {
    Sandbox(Box<Sandbox>),
    Error { message: String },
}

impl Child {
    pub fn started(self) -> Result<Sandbox> {
        match self {
            Self::Sandbox(sandbox) => Ok(*sandbox),
            Self::Error { message } => Err(anyhow!("a child did not start: {message}")),
        }
    }
}

impl Fork {
    pub async fn run(self, api: &Api) -> Result<ExitCode> {
        let parent = running_sandbox(api, &self.sandbox).await?;
        let request = json!({ "count": self.count, "timeout": self.timeout });
        let mut code = ExitCode::SUCCESS;
        for child in api.post::<Vec<Child>>(&parent.path("/fork"), &request).await? {
            match child.started() {
                Ok(sandbox) => output::line(output::inert(&sandbox.id))?,
                Err(error) => {
                    output::complain(&error);
                    code = ExitCode::FAILURE;
                }
            }
        }
        Ok(code)
    }
}
