//! `aenv diff`.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::client::{Api, Reader};
use crate::output::{self, Format};

#[derive(Args)]
pub struct Diff {
    /// The ID or name of a snapshot or a checkpoint
    snapshot: String,
    /// Only this file or directory
    #[arg(default_value = "/")]
    path: String,
    /// What to compare it with [default: its parent]
    #[arg(long, value_name = "SNAPSHOT")]
    from: Option<String>,
    /// Print a patch that `git apply` takes in that directory
    #[arg(short, long, conflicts_with = "output")]
    patch: bool,
    #[command(flatten)]
    format: Format,
}

impl Diff {
    pub async fn run(self, api: &Api) -> Result<()> {
        let route = api.snapshot(&self.snapshot).await?.path("/diff");
        let from = match &self.from {
            Some(reference) => api.snapshot(reference).await?.id,
            None => String::new(),
        };
        let query =
            [("path", &*self.path), ("from", &from), ("format", if self.patch { "patch" } else { "json" })];
        if self.patch {
            return print_patch(api.stream(&route, &query).await?).await.context("the patch broke off");
        }
        let changes: Vec<Value> = api.get(&route, &query).await?;
        if self.format.is_json() {
            return Ok(output::json(&changes)?);
        }
        Ok(output::table(["CHANGE", "MODE", "SIZE", "PATH"], changes.iter().map(row))?)
    }
}

fn row(change: &Value) -> [String; 4] {
    let both = |field: &str, show: fn(u64) -> String| {
        let mut sides =
            Vec::from_iter([&change["old"], change].iter().filter_map(|side| side[field].as_u64()));
        sides.dedup();
        Vec::from_iter(sides.into_iter().map(show)).join(" -> ")
    };
    let text = |field: &str| change[field].as_str().unwrap_or_default().to_owned();
    let is_directory = change.get("type").unwrap_or(&change["old"]["type"]) == "directory";
    let size = if is_directory { "directory".into() } else { both("size", output::bytes) };
    [text("change"), both("mode", |mode| format!("{mode:04o}")), size, text("path")]
}

/// Byte for byte, except on a terminal, which the files' contents must not control.
async fn print_patch(mut patch: Reader) -> io::Result<()> {
    if !io::stdout().is_terminal() {
        return tokio::io::copy(&mut patch, &mut tokio::io::stdout()).await.map(drop);
    }
    let mut lines = BufReader::new(patch).split(b'\n');
    while let Some(line) = lines.next_segment().await? {
        output::line(output::inert(&String::from_utf8_lossy(&line).replace('\t', "    ")))?;
    }
    Ok(())
}
