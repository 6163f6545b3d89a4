//! `aenv contacts`: a sandbox's network log.

use anyhow::Result;
use clap::Args;
use serde::Deserialize;
use serde_json::Value;

use super::id_even_if_gone;
use crate::client::{Api, segment};
use crate::output::{self, Format};

#[derive(Args)]
pub struct Contacts {
    /// Its ID, or the start of that
    sandbox: String,
    #[command(flatten)]
    format: Format,
}

#[derive(Deserialize)]
struct Log {
    dropped: u64,
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    time: String,
    kind: String,
    allowed: bool,
    host: Option<String>,
    address: Option<String>,
    port: Option<u16>,
    protocol: Option<String>,
    record_type: Option<String>,
    method: Option<String>,
    path: Option<String>,
    status: Option<u16>,
    source: Option<String>,
    bytes_sent: u64,
    bytes_received: u64,
    error: Option<String>,
}

impl Contacts {
    pub async fn run(self, api: &Api) -> Result<()> {
        let path = format!("/sandboxes/{}/network/log", segment(&id_even_if_gone(api, self.sandbox).await?));
        if self.format.is_json() {
            return Ok(output::json(&api.get::<Value>(&path, &[]).await?)?);
        }
        let Log { dropped, entries } = api.get(&path, &[]).await?;
        output::table(
            ["TIME", "KIND", "VERDICT", "HOST", "SENT", "RECEIVED", "DETAILS"],
            entries.into_iter().map(row),
        )?;
        if dropped > 0 {
            output::tell(format!("The log had no room for {dropped} more entries, at least."));
        }
        Ok(())
    }
}

fn row(entry: Entry) -> [String; 7] {
    let port = entry.port.map(|port| format!(":{port}")).unwrap_or_default();
    let address = entry.address.clone().filter(|_| entry.host.is_some());
    let status = entry.status.map(|status| status.to_string());
    let details = [
        entry.record_type,
        entry.protocol,
        address,
        entry.method,
        entry.path,
        status,
        entry.source,
        entry.error,
    ];
    [
        output::relative_time(&entry.time),
        entry.kind,
        if entry.allowed { "allowed" } else { "denied" }.into(),
        entry.host.or(entry.address).unwrap_or_default() + &port,
        output::bytes(entry.bytes_sent),
        output::bytes(entry.bytes_received),
        Vec::from_iter(details.into_iter().flatten()).join(" "),
    ]
}
