//! `aenv recording`, and the flags by which other commands record and replay.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde::Deserialize;
use serde_json::{Value, json};

use super::for_each;
use crate::client::{Api, segment};
use crate::output::{self, Format};

#[derive(Args, Clone)]
pub struct Choice {
    /// Add its HTTP and HTTPS exchanges to this recording
    #[arg(long, value_name = "NAME")]
    record: Option<String>,
    /// Answer its requests from this recording, and let nothing out
    #[arg(long, value_name = "NAME", conflicts_with = "record")]
    replay: Option<String>,
}

impl Choice {
    /// The `network` of a create or a build.
    pub fn network(&self) -> Value {
        let of = |name: &Option<String>, mode| {
            Some(json!({ "recording": { "name": name.as_ref()?, "mode": mode } }))
        };
        of(&self.record, "record").or_else(|| of(&self.replay, "replay")).unwrap_or_default()
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// List recordings
    #[command(visible_alias = "ls")]
    List {
        #[command(flatten)]
        format: Format,
    },
    /// List a recording's requests
    Show {
        /// Its name
        recording: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete recordings
    #[command(visible_alias = "rm")]
    Delete {
        /// Their names
        #[arg(required = true)]
        recordings: Vec<String>,
    },
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Recording {
    name: String,
    created_at: String,
    exchange_count: usize,
    bytes: u64,
    exchanges: Vec<Exchange>,
}

#[derive(Deserialize)]
struct Exchange {
    method: String,
    url: String,
    status: u16,
    bytes: u64,
}

fn path(recording: &str) -> String {
    format!("/recordings/{}", segment(recording.trim()))
}

impl Command {
    pub async fn run(self, api: &Api) -> Result<ExitCode> {
        match self {
            Self::List { format } if format.is_json() => {
                output::json(&api.list::<Value>("/recordings", &[]).await?)?
            }
            Self::List { .. } => list(api.list("/recordings", &[]).await?)?,
            Self::Show { recording, format } if format.is_json() => {
                output::json(&api.get::<Value>(&path(&recording), &[]).await?)?
            }
            Self::Show { recording, .. } => show(api.get(&path(&recording), &[]).await?)?,
            Self::Delete { recordings } => {
                let delete =
                    async |name: &str| api.delete(&path(name)).await.map(|()| format!("Deleted {name}."));
                return Ok(for_each(&recordings, delete).await);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn list(recordings: Vec<Recording>) -> Result<()> {
    if recordings.is_empty() {
        output::tell("No recordings. Make one with `aenv run --record NAME` or `aenv build --record NAME`.");
        return Ok(());
    }
    let row = |Recording { name, created_at, .. }| [name, output::relative_time(&created_at)];
    Ok(output::table(["NAME", "CREATED"], recordings.into_iter().map(row))?)
}

fn show(Recording { name, exchange_count, bytes, exchanges, .. }: Recording) -> Result<()> {
    let shown = exchanges.len();
    let row =
        |Exchange { method, url, status, bytes }| [method, status.to_string(), output::bytes(bytes), url];
    output::table(["METHOD", "STATUS", "SIZE", "URL"], exchanges.into_iter().map(row))?;
    let rest = if shown < exchange_count { format!("; {shown} are shown") } else { String::new() };
    output::tell(format!("{name} has {exchange_count} exchanges, of {}{rest}.", output::bytes(bytes)));
    Ok(())
}
