//! `aenv auth`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::Args;
use console::Term;
use serde::de::IgnoredAny;

use crate::client::{Api, Credentials};
use crate::output;

const DEFAULT_URL: &str = "http://localhost:8000";

/// It asks for both. From a pipe it reads them as two lines, or only the key after --url.
#[derive(Args)]
pub struct Auth {
    /// The node's URL
    #[arg(long)]
    url: Option<String>,
}

impl Auth {
    pub async fn run(self) -> Result<()> {
        let url = self
            .url
            .map_or_else(|| ask(&format!("The node's URL [{DEFAULT_URL}]: "), Term::read_line), Ok)?;
        let url = if url.trim().is_empty() { DEFAULT_URL } else { &url };
        let credentials = Credentials::new(url, &ask("Its API key: ", Term::read_secure_line)?)?;
        Api::new(&credentials)?.get::<IgnoredAny>("/v2/sandboxes", &[("limit", "1")]).await?;
        output::tell(format!("The node accepts the key. Saved in {}.", credentials.save()?.display()));
        Ok(())
    }
}

fn ask(question: &str, read: fn(&Term) -> io::Result<String>) -> io::Result<String> {
    let terminal = Term::stderr();
    if terminal.is_term() && io::stdin().is_terminal() {
        terminal.write_str(question)?;
        return read(&terminal);
    }
    let line = io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(line.trim_start_matches('\u{feff}').to_owned())
}
