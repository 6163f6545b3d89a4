//! `aenv checkpoint`.

use anyhow::{Context, Result};
use clap::{Subcommand, ValueEnum};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::client::{Api, Sandbox, segment};
use crate::output::{self, Format};

/// When a sandbox takes checkpoints.
#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum After {
    /// After each command, and each write of a file
    Command,
    /// Only when asked
    Request,
}

#[derive(Subcommand)]
pub enum Command {
    /// List a sandbox's checkpoints
    #[command(visible_alias = "ls")]
    List {
        /// The sandbox's ID
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Take a checkpoint now, and print its step
    Create {
        /// The sandbox's ID
        sandbox: String,
    },
    /// Change when a sandbox takes checkpoints, and how many it keeps
    Set {
        /// The sandbox's ID
        sandbox: String,
        /// When it takes them
        #[arg(long, ignore_case = true, required_unless_present = "keep")]
        after: Option<After>,
        /// How many of the latest it keeps
        #[arg(long, value_name = "N")]
        keep: Option<u32>,
    },
    /// Make a checkpoint a snapshot, and print its ID
    Promote {
        /// The sandbox's ID
        sandbox: String,
        /// The checkpoint's step
        step: u64,
        /// A name for the snapshot
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        wait: super::repo::Wait,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Checkpoint {
    #[serde(rename = "snapshotID")]
    id: String,
    step: u64,
    command: Option<String>,
    exit_code: Option<i32>,
    #[serde(rename = "parentID")]
    parent_id: Option<String>,
    own_bytes: u64,
    created_at: String,
}

impl Command {
    pub async fn run(self, api: &Api) -> Result<()> {
        match self {
            Self::List { sandbox, format } => list(api, &api.sandbox(&sandbox).await?, &format).await?,
            Self::Create { sandbox } => {
                let path = api.sandbox(&sandbox).await?.path("/checkpoints");
                output::line(api.post::<Checkpoint>(&path, &json!({})).await?.step)?;
            }
            Self::Set { sandbox, after, keep } => {
                let sandbox = api.sandbox(&sandbox).await?;
                api.patch(&sandbox.path("/checkpoints"), &json!({ "after": after, "keep": keep })).await?;
                output::tell(format!("Changed the checkpoints of {}.", sandbox.id));
            }
            Self::Promote { sandbox, step, name, wait } => {
                let id = id_of_step(api, &api.sandbox(&sandbox).await?, step).await?;
                api.act(
                    &format!("/snapshots/{}/promote{}", segment(&id), wait.query()),
                    &json!({ "name": name }),
                )
                .await?;
                output::line(output::inert(&id))?;
            }
        }
        Ok(())
    }
}

pub async fn id_of_step(api: &Api, sandbox: &Sandbox, step: u64) -> Result<String> {
    let checkpoints: Vec<Checkpoint> = api.get(&sandbox.path("/checkpoints"), &[]).await?;
    let found =
        checkpoints.into_iter().find(|checkpoint| checkpoint.step == step).map(|checkpoint| checkpoint.id);
    found.with_context(|| {
        format!("there is no step {step}; `aenv checkpoint list {}` shows what there is", sandbox.id)
    })
}

async fn list(api: &Api, sandbox: &Sandbox, format: &Format) -> Result<()> {
    let path = sandbox.path("/checkpoints");
    if format.is_json() {
        return Ok(output::json(&api.get::<Value>(&path, &[]).await?)?);
    }
    let checkpoints: Vec<Checkpoint> = api.get(&path, &[]).await?;
    if checkpoints.is_empty() {
        output::tell(format!(
            "No checkpoints. Turn them on with `aenv checkpoint set {} --after command`.",
            sandbox.id
        ));
        return Ok(());
    }
    let row = |checkpoint: &Checkpoint| {
        let parent = checkpoints.iter().find(|other| Some(&other.id) == checkpoint.parent_id.as_ref());
        [
            checkpoint.step.to_string(),
            parent.map(|parent| parent.step.to_string()).unwrap_or_default(),
            checkpoint.id.clone(),
            checkpoint.exit_code.map(|code| code.to_string()).unwrap_or_default(),
            output::bytes(checkpoint.own_bytes),
            output::relative_time(&checkpoint.created_at),
            checkpoint.command.iter().flat_map(|command| command.trim().lines().next()).collect(),
        ]
    };
    Ok(output::table(
        ["STEP", "AFTER", "ID", "EXIT", "OWN", "CREATED", "COMMAND"],
        checkpoints.iter().map(row),
    )?)
}
