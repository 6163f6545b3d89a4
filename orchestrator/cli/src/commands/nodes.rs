//! `aenv node`: a cluster's nodes.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::Api;
use crate::client::segment;
use crate::output::{self, Format};

#[derive(Subcommand)]
pub enum Command {
    /// List the nodes
    #[command(visible_alias = "ls")]
    List(Format),
    /// Move every sandbox and volume to other nodes, and place nothing new on this one
    Drain { name: String },
    /// Let a drained node take sandboxes again
    Undrain { name: String },
}

#[derive(Deserialize)]
struct Straggler {
    id: String,
    message: String,
}

#[derive(Deserialize)]
struct Drained {
    moved: u64,
    remaining: Vec<Straggler>,
}

impl Command {
    pub async fn run(self, api: &Api) -> Result<ExitCode> {
        let path = |name: &str| format!("/nodes/{}/drain", segment(name.trim()));
        match self {
            Self::List(format) => match api.get::<Vec<Value>>("/nodes", &[]).await? {
                nodes if format.is_json() => output::json(&nodes)?,
                nodes => output::table(
                    ["NAME", "STATUS", "RUNNING", "PAUSED", "CPU", "MEMORY"],
                    nodes.iter().map(row),
                )?,
            },
            Self::Undrain { name } => api.delete(&path(&name)).await?,
            Self::Drain { name } => {
                let Drained { moved, remaining } = api.post(&path(&name), &json!({})).await?;
                remaining
                    .iter()
                    .for_each(|Straggler { id, message }| output::tell(format!("{id} stays: {message}")));
                output::tell(format!("Moved off {name}: {moved}. Left there: {}.", remaining.len()));
                return Ok(if remaining.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn row(node: &Value) -> [String; 6] {
    let text = |field: &str| node[field].as_str().map_or_else(|| node[field].to_string(), str::to_owned);
    let bytes = |field: &str| output::bytes(node["metrics"][field].as_u64().unwrap_or(0));
    [
        text("id"),
        text("status"),
        text("sandboxCount"),
        text("sandboxPausedCount"),
        format!("{}%", node["metrics"]["cpuPercent"]),
        format!("{} of {}", bytes("memoryUsedBytes"), bytes("memoryTotalBytes")),
    ]
}
