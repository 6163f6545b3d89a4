//! `aenv snapshot` and `aenv rewind`.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::checkpoint::id_of_step;
use super::{for_each, id_even_if_gone, running_sandbox};
use crate::client::segment;
use crate::client::{Api, Snapshot};
use crate::output::{self, Format};

#[derive(Subcommand)]
pub enum Command {
    /// Take a snapshot of a sandbox, which runs on, and print its ID
    Create {
        /// The sandbox's ID
        sandbox: String,
        /// A name for it, which `aenv start` and `aenv rewind` take too
        #[arg(long)]
        name: Option<String>,
        /// Keep only the disk, so that its sandboxes boot
        #[arg(long)]
        no_memory: bool,
        #[command(flatten)]
        wait: super::repo::Wait,
    },
    /// List snapshots
    #[command(visible_alias = "ls")]
    List {
        /// Only those of this sandbox
        #[arg(long, value_name = "ID")]
        sandbox_id: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Push the disk of a snapshot or a template to a registry, and print the image's name
    Export {
        /// Its ID or name
        snapshot: String,
        /// Where to push it, as HOST/NAME:TAG
        image: String,
    },
    /// Delete snapshots; what descends from them stays whole
    #[command(visible_alias = "rm")]
    Delete {
        /// Their IDs or names
        #[arg(required = true)]
        snapshots: Vec<String>,
    },
}

impl Command {
    pub async fn run(self, api: &Api) -> Result<ExitCode> {
        match self {
            Self::Create { sandbox, name, no_memory, wait } => {
                let path = running_sandbox(api, &sandbox).await?.path("/snapshots") + wait.query();
                let snapshot: Snapshot =
                    api.post(&path, &json!({ "name": name, "memory": !no_memory })).await?;
                output::line(output::inert(&snapshot.id))?;
            }
            Self::List { sandbox_id, format } => list(api, sandbox_id, &format).await?,
            Self::Export { snapshot, image } => {
                let path = format!("/snapshots/{}/export", segment(&api.snapshot(&snapshot).await?.id));
                let exported: Value = api.post(&path, &json!({ "image": image })).await?;
                output::line(output::inert(exported["imageRef"].as_str().unwrap_or_default()))?;
            }
            Self::Delete { snapshots } => {
                let delete = async |reference: &str| {
                    let id = api.snapshot(reference).await?.id;
                    api.delete(&format!("/templates/{}", segment(&id)))
                        .await
                        .map(|()| format!("Deleted {id}."))
                };
                return Ok(for_each(&snapshots, delete).await);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn list(api: &Api, sandbox: Option<String>, format: &Format) -> Result<()> {
    let sandbox = match sandbox {
        Some(reference) => Some(id_even_if_gone(api, reference).await?),
        None => None,
    };
    let query = Vec::from_iter(sandbox.as_deref().map(|id| ("sandboxID", id)));
    if format.is_json() {
        return Ok(output::json(&api.list::<Value>("/snapshots", &query).await?)?);
    }
    let snapshots: Vec<Snapshot> = api.list("/snapshots", &query).await?;
    if snapshots.is_empty() {
        output::tell("No snapshots. Take one with `aenv snapshot create SANDBOX`.");
        return Ok(());
    }
    let row = |Snapshot { id, names, sandbox_id, own_bytes, shared_bytes, created_at }| {
        let (own, shared) = (output::bytes(own_bytes), output::bytes(shared_bytes));
        [id, names.join(" "), sandbox_id, own, shared, output::relative_time(&created_at)]
    };
    Ok(output::table(["ID", "NAME", "SANDBOX", "OWN", "SHARED", "CREATED"], snapshots.into_iter().map(row))?)
}

#[derive(Args)]
pub struct Rewind {
    /// The sandbox's ID
    sandbox: String,
    /// The snapshot's ID or name
    #[arg(required_unless_present = "step", conflicts_with = "step")]
    snapshot: Option<String>,
    /// The step of one of its checkpoints
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// Also put its volumes back, and erase what has been written to them since
    #[arg(long)]
    volumes: bool,
}

impl Rewind {
    pub async fn run(self, api: &Api) -> Result<()> {
        let sandbox = api.sandbox(&self.sandbox).await?;
        let target = match self.step {
            Some(step) => id_of_step(api, &sandbox, step).await?,
            None => api.snapshot(&self.snapshot.unwrap_or_default()).await?.id,
        };
        api.act(&sandbox.path("/rewind"), &json!({ "snapshotID": target, "volumes": self.volumes })).await?;
        output::tell(format!("Rewound {} to {target}.", sandbox.id));
        Ok(())
    }
}
