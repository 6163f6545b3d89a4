//! `aenv list`.

use anyhow::Result;
use clap::Args;
use serde_json::Value;

use super::values;
use crate::client::segment;
use crate::client::{Api, Sandbox};
use crate::output::{self, Format};

#[derive(Args)]
pub struct List {
    /// Only those in this state
    #[arg(long, value_parser = ["running", "paused"], ignore_case = true)]
    state: Option<String>,
    /// Only those with this label
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
    /// Print only their IDs
    #[arg(short, long, conflicts_with = "output")]
    quiet: bool,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub async fn run(self, api: &Api) -> Result<()> {
        // E2B's filter has each side encoded twice, within a value that is encoded once more.
        let encode = |text: &str| segment(&segment(text));
        let labels: Vec<_> =
            self.metadata.iter().map(|(name, value)| format!("{}={}", encode(name), encode(value))).collect();
        let (labels, state) = (labels.join("&"), self.state.unwrap_or_default().to_ascii_lowercase());
        let mut query = vec![("metadata", labels.as_str()), ("state", &state)];
        query.retain(|(_, value)| !value.is_empty());

        if self.format.is_json() && !self.quiet {
            return Ok(output::json(&api.list::<Value>("/v2/sandboxes", &query).await?)?);
        }
        let sandboxes: Vec<Sandbox> = api.list("/v2/sandboxes", &query).await?;
        if self.quiet {
            sandboxes.iter().try_for_each(|sandbox| output::line(output::inert(&sandbox.id)))?;
        } else if sandboxes.is_empty() {
            output::tell("No sandboxes. Start one with `aenv start base`.");
        } else {
            let headings = ["ID", "TEMPLATE", "STATE", "CPUS", "MEMORY", "STARTED", "ENDS", "METADATA"];
            output::table(headings, sandboxes.into_iter().map(row))?;
        }
        Ok(())
    }
}

fn row(sandbox: Sandbox) -> [String; 8] {
    let ends = if sandbox.is_paused() { "-".to_owned() } else { output::relative_time(&sandbox.end_at) };
    let labels: Vec<_> = sandbox.metadata.iter().map(|(name, value)| format!("{name}={value}")).collect();
    [
        sandbox.id,
        sandbox.alias.unwrap_or(sandbox.template_id),
        sandbox.state,
        sandbox.cpu_count.to_string(),
        format!("{} MiB", sandbox.memory_mb),
        output::relative_time(&sandbox.started_at),
        ends,
        labels.join(" "),
    ]
}
