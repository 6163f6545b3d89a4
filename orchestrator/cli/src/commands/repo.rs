//! `aenv repo`: looking after the node's repository.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::Api;
use crate::output::{self, inert};

#[derive(Subcommand)]
pub enum Command {
    /// Read everything in the repository and the node's own layers, and name what is damaged
    Check {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete the layers that no snapshot and no node needs
    Gc {
        /// Only say what would go
        #[arg(long)]
        dry_run: bool,
        /// First drop the holds of this node, which must never come back
        #[arg(long, value_name = "NODE", conflicts_with = "dry_run")]
        forget_node: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Until {
    /// It would survive the death of any process
    Local,
    /// It is on the node's disk
    Synced,
    /// It is in the repository
    Stored,
}

/// The flag of the commands that capture.
#[derive(Args)]
pub struct Wait {
    /// When to return
    #[arg(long, value_name = "UNTIL", default_value = "synced", ignore_case = true)]
    wait: Until,
}

impl Wait {
    /// What to append to a route's path.
    pub fn query(&self) -> &'static str {
        match self.wait {
            Until::Local => "?wait=local",
            Until::Synced => "",
            Until::Stored => "?wait=stored",
        }
    }
}

/// What the commands use of an item in either report.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Item {
    key: String,
    node: String,
    problem: String,
    needed_by: Vec<String>,
    layers: u64,
    bytes: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Report {
    records: u64,
    layers: u64,
    bytes: u64,
    damage: Vec<Item>,
    garbage: Vec<Item>,
    held: Vec<Item>,
}

impl Command {
    pub async fn run(self, api: &Api) -> Result<ExitCode> {
        let answer: Value = match &self {
            Self::Check { .. } => api.post("/repository/check", &json!({})).await?,
            Self::Gc { dry_run, forget_node, .. } => {
                api.post("/repository/gc", &json!({ "dryRun": dry_run, "forgetNode": forget_node })).await?
            }
        };
        let report = Report::deserialize(&answer)?;
        match self {
            Self::Check { json: true } | Self::Gc { json: true, .. } => output::json(&answer)?,
            Self::Check { .. } => print_check(&report)?,
            Self::Gc { dry_run, .. } => print_collection(&report, dry_run)?,
        }
        Ok(if report.damage.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn print_check(Report { records, layers, bytes, damage, .. }: &Report) -> Result<()> {
    for item in damage {
        output::line(inert(&item.problem))?;
        for user in &item.needed_by {
            output::line(format!("  needed by {}", inert(user)))?;
        }
    }
    let verdict = if damage.is_empty() { "all whole".into() } else { format!("{} damaged", damage.len()) };
    output::tell(format!("Records: {records}. Layers: {layers}, {}; {verdict}.", output::bytes(*bytes)));
    Ok(())
}

fn print_collection(Report { garbage, held, .. }: &Report, dry_run: bool) -> Result<()> {
    for layer in garbage {
        output::line(format!("{}  {}", inert(&layer.key), output::bytes(layer.bytes)))?;
    }
    let total = output::bytes(garbage.iter().map(|layer| layer.bytes).sum());
    let verb = if dry_run { "that would go" } else { "deleted" };
    output::tell(format!("Layers {verb}: {}, {total}.", garbage.len()));
    for Item { node, layers, bytes, .. } in held {
        output::tell(format!(
            "Layers kept only for node {}: {layers}, {}.",
            inert(node),
            output::bytes(*bytes)
        ));
    }
    Ok(())
}
