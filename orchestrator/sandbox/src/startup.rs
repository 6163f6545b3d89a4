//! What runs in a template before it is captured, and so runs already in each of its sandboxes.

use std::future::pending;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};

use crate::command::{self, Output};
use crate::error::{Error, Result};
use crate::link::Link;
use crate::record::GuestSetup;

const READY_TIMEOUT: Duration = Duration::from_secs(600);
const READY_INTERVAL: Duration = Duration::from_secs(2);

/// A template's start command, and how to tell that it is ready.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Startup {
    /// The program and its arguments. It may end, if it succeeds.
    pub command: Option<Vec<String>>,
    /// Is run again and again until it succeeds.
    pub ready_command: Option<Vec<String>>,
    /// Is dialled again and again until it answers.
    pub ready_port: Option<u16>,
    /// Whether the command's failure is only logged, unless there is a ready check.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_fail: bool,
}

impl Startup {
    pub(crate) async fn run(&self, link: &Link, setup: &GuestSetup, output: Output<'_>) -> Result<()> {
        let is_checked = self.ready_command.is_some() || self.ready_port.is_some();
        let failure = async {
            if let Some(argv) = &self.command
                && let Err(error) = command::run(link, argv, setup, output).await
            {
                let why = format!("the start command failed: {error}");
                if is_checked || !self.may_fail {
                    return why;
                }
                output(&format!("{why}; the template is made without it running"));
            }
            pending().await
        };
        let ready = async {
            let (deadline, mut last) = (Instant::now() + READY_TIMEOUT, "it never ended".to_owned());
            if self.command.is_some() && !is_checked {
                sleep(READY_INTERVAL).await;
            }
            while let Ok(outcome) = timeout_at(deadline, self.probe(link, setup, output)).await {
                let Err(error) = outcome else { return Ok(()) };
                last = error;
                sleep(READY_INTERVAL).await;
            }
            Err(format!("the ready check did not pass within {} s: {last}", READY_TIMEOUT.as_secs()))
        };
        tokio::select! {
            biased;
            why = failure => Err(Error::Invalid(why)),
            outcome = ready => outcome.map_err(Error::Invalid),
        }
    }

    async fn probe(&self, link: &Link, setup: &GuestSetup, output: Output<'_>) -> Result<(), String> {
        if let Some(port) = self.ready_port {
            link.connect(port).await.map_err(|error| error.to_string())?;
        }
        let Some(argv) = &self.ready_command else { return Ok(()) };
        command::run(link, argv, setup, output).await.map_err(|error| error.to_string())
    }
}
