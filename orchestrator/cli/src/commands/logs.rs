//! `aenv logs`.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use clap::Args;
use serde::Deserialize;
use serde_json::Value;

use super::id_even_if_gone;
use crate::client::segment;
use crate::client::{Api, Refusal};
use crate::output::{self, Format};

const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);
/// More than a node keeps.
const ALL: &str = "1000000";

#[derive(Args)]
pub struct Logs {
    /// The sandbox's ID; the whole of it, once the sandbox is gone
    sandbox: String,
    /// Keep printing until the sandbox is gone
    #[arg(short, long)]
    follow: bool,
    /// The least level to print; the guest's console is `debug`
    #[arg(long, default_value = "debug", value_parser = ["debug", "info", "warn", "error"], ignore_case = true)]
    level: String,
    #[command(flatten)]
    format: Format,
}

#[derive(Deserialize)]
struct Page {
    logs: Vec<Value>,
}

impl Logs {
    pub async fn run(self, api: &Api) -> Result<()> {
        let path = format!("/sandboxes/{}", segment(&id_even_if_gone(api, self.sandbox.clone()).await?));
        // The cursor counts whole milliseconds, so each page repeats the entries of the last one.
        let (mut cursor, mut printed_at_cursor) = (0, 0);
        loop {
            let is_last = !self.follow || is_gone(api, &path).await?;
            let query = [("cursor", &*cursor.to_string()), ("level", &self.level), ("limit", ALL)];
            let page: Page = api.get(&format!("/v2{path}/logs"), &query).await?;
            for entry in page.logs.iter().skip(printed_at_cursor) {
                let time =
                    humantime::parse_rfc3339(text(entry, "timestamp")).context("a log entry has no time")?;
                let milliseconds = time.duration_since(UNIX_EPOCH)?.as_millis();
                printed_at_cursor = if milliseconds == cursor { printed_at_cursor + 1 } else { 1 };
                cursor = milliseconds;
                if self.format.is_json() {
                    output::json_line(entry)?;
                } else {
                    let (time, level) = (humantime::format_rfc3339_millis(time), text(entry, "level"));
                    output::line(output::inert(&format!("{time}  {level:<5}  {}", text(entry, "message"))))?;
                }
            }
            if is_last {
                return Ok(());
            }
            tokio::time::sleep(FOLLOW_INTERVAL).await;
        }
    }
}

fn text<'a>(entry: &'a Value, field: &str) -> &'a str {
    entry[field].as_str().unwrap_or_default()
}

async fn is_gone(api: &Api, path: &str) -> Result<bool> {
    match api.get::<Value>(path, &[]).await {
        Err(error) if Refusal::is_not_found(&error) => Ok(true),
        found => found.map(|_| false),
    }
}
