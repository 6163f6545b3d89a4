//! Running what a template starts before it is captured. That then runs already in each of its sandboxes.

use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::command::{self, Output};
use crate::error::{Error, Result};
use crate::guest_client::GuestClient;
use aenv_types::{GuestSetup, Startup};

const READY_TIMEOUT: Duration = Duration::from_secs(600);
const READY_INTERVAL: Duration = Duration::from_secs(2);
const DOCKER_IS_ENABLED: &str = "test -L /etc/systemd/system/multi-user.target.wants/docker.service";

/// Starts a template's command, and waits until the template is ready. Takes out of `startup` what the disk lacks.
pub(crate) async fn run(
    startup: &mut Startup,
    client: &GuestClient,
    setup: &GuestSetup,
    output: Output<'_>,
) -> Result<()> {
    startup.starts_docker = startup.starts_docker && start_docker(client, setup, output).await;
    let startup = &*startup;
    let is_checked = startup.ready_command.is_some() || startup.ready_port.is_some();
    let failure = async {
        if let Some(argv) = &startup.command
            && let Err(error) = command::run(client, argv, setup, output).await
        {
            let why = format!("the start command failed: {error}");
            if is_checked || !startup.may_fail {
                return why;
            }
            output(&format!("{why}; the template is made without it running"));
        }
        pending().await
    };
    let ready = async {
        let (deadline, mut last) = (Instant::now() + READY_TIMEOUT, "it never ended".to_owned());
        if startup.command.is_some() && !is_checked {
            sleep(READY_INTERVAL).await;
        }
        while let Ok(outcome) = timeout_at(deadline, probe(startup, client, setup, output)).await {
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

/// False if it is not enabled. As under systemd, a service that fails does not stop the boot.
async fn start_docker(client: &GuestClient, setup: &GuestSetup, output: Output<'_>) -> bool {
    let setup = GuestSetup { default_user: Some("root".into()), ..setup.clone() };
    let shell = |script: &str| ["/bin/sh", "-c", script].map(String::from);
    if command::run(client, &shell(DOCKER_IS_ENABLED), &setup, &|_| ()).await.is_err() {
        return false;
    }
    output("starting Docker, which is enabled as a service");
    let start = shell(include_str!("start-docker.sh"));
    if !matches!(timeout(READY_TIMEOUT, command::run(client, &start, &setup, output)).await, Ok(Ok(()))) {
        output("Docker did not start; the template is made without it running");
    }
    true
}

async fn probe(
    startup: &Startup,
    client: &GuestClient,
    setup: &GuestSetup,
    output: Output<'_>,
) -> Result<(), String> {
    if let Some(port) = startup.ready_port {
        client.connect(port).await.map_err(|error| error.to_string())?;
    }
    let Some(argv) = &startup.ready_command else { return Ok(()) };
    command::run(client, argv, setup, output).await.map_err(|error| error.to_string())
}
