//! `aenv doctor`: what this host can do, and with `--self-test` what it really does.
//!
//! The test has a node of its own with default settings. So it can join no cluster and reach no repository, and no
//! credential of the user's can get into its report.

use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::time::Instant;

use aenv_node::{DataDir, Mode, doctor};
use aenv_server::{HostLimit, host_limits};
use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;

use super::attach::Interruptions;
use super::bench::{Row, Workload};
use crate::client::{Api, Credentials};

/// The variables that say where images come from, and how to run a node, and nothing about its server.
const KEPT_VARIABLES: [&str; 3] = ["AENV_CACHE_DIR", "AENV_DEBIAN_MIRROR", "AENV_NODE_MODE"];
/// In milliseconds: what a host with hardware KVM should stay within.
const GOALS: [(&str, u32); 6] =
    [("create", 50), ("resume", 50), ("rewind", 50), ("pause", 100), ("snapshot", 100), ("fork", 100)];
const FORKS: u32 = 4;

#[derive(Args)]
pub struct Doctor {
    /// Sandboxes' kernel, as it would be given to `aenv up`
    #[arg(long, env = "AENV_KERNEL", value_name = "ELF")]
    kernel: Option<PathBuf>,
    /// Also boot, fork, pause and rewind sandboxes on a temporary node, and print a report for a bug ticket
    #[arg(long)]
    self_test: bool,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    #[serde(flatten)]
    host: doctor::Report,
    #[serde(skip_serializing_if = "Option::is_none")]
    self_test: Option<SelfTest>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct SelfTest {
    version: &'static str,
    processor: String,
    /// The one that binds comes first.
    limits: Vec<HostLimit>,
    mode: Option<Mode>,
    boot_seconds: Option<f64>,
    operations: Vec<Row>,
    failure: Option<String>,
}

impl Doctor {
    pub async fn run(self, directory: &DataDir) -> Result<ExitCode> {
        let mut report = Report { host: doctor::examine(self.kernel.is_some()), self_test: None };
        if self.self_test {
            let mut test = SelfTest {
                version: env!("CARGO_PKG_VERSION"),
                processor: processor(),
                limits: host_limits(),
                ..SelfTest::default()
            };
            match test.run(directory, self.kernel.as_deref()).await {
                Ok(None) => {}
                Ok(Some(code)) => return Ok(code.into()),
                Err(error) => test.failure = Some(aenv_common::describe(&*error)),
            }
            report.self_test = Some(test);
        }
        if self.json {
            crate::output::json(&report)?;
        } else {
            print_checks(&report.host);
            report.self_test.iter().for_each(SelfTest::print);
        }
        let is_well = report.host.ready && report.self_test.is_none_or(|test| test.failure.is_none());
        Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn processor() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field =
        |name| info.lines().find_map(|line| line.strip_prefix(name)?.split_once(": ")).map_or("?", |it| it.1);
    format!("{} x {}, microcode {}", aenv_common::processors(), field("model name"), field("microcode"))
}

impl SelfTest {
    /// Gives the exit code of a signal that ended it.
    async fn run(&mut self, usual: &DataDir, kernel: Option<&Path>) -> Result<Option<u8>> {
        // On the file system that a real node would use.
        let parent =
            usual.path().ancestors().skip(1).find(|dir| dir.is_dir()).context("there is no directory")?;
        let scratch = tempfile::Builder::new().prefix("aenv-self-test-").tempdir_in(parent);
        let scratch = scratch.with_context(|| format!("cannot make a directory in {}", parent.display()))?;
        let (directory, mut interruptions) =
            (DataDir::new(Some(&scratch.path().join("node")))?, Interruptions::catch()?);
        eprintln!("Starting a temporary node ...");
        let outcome = async {
            let began = Instant::now();
            match interruptions.unless_stopped(up(&directory, kernel)).await {
                Ok(started) => started?,
                Err(code) => return Ok(Some(code)),
            }
            let node = directory.running()?;
            (self.mode, self.boot_seconds) = (Some(node.mode), Some(began.elapsed().as_secs_f64()));
            let (url, api_key) =
                (format!("http://127.0.0.1:{}", node.port), node.api_key.unwrap_or_default());
            let runs = if node.mode == Mode::Native { 20 } else { 1 };
            let workload =
                Workload { template: "base".into(), runs, forks: FORKS, dirty_mib: 4, is_thorough: true };
            let measured =
                workload.measure(&Api::new(&Credentials { url, api_key })?, &mut interruptions).await?;
            Ok(measured.map(|rows| self.operations = rows).err())
        };
        let outcome = outcome.await;
        aenv_node::down(&directory)?;
        outcome
    }

    fn print(&self) {
        println!("\naenv {} on {}", self.version, self.processor);
        if let (Some(mode), Some(seconds)) = (self.mode, self.boot_seconds) {
            let mode = if mode == Mode::Native { "A native" } else { "An emulated" };
            println!("{mode} node started and booted its first guest in {seconds:.1} s.");
        }
        for Row { operation, median_ms, .. } in &self.operations {
            let goal = GOALS.iter().find(|(name, _)| operation.starts_with(name)).map(|(_, goal)| *goal);
            let beside =
                |goal| format!("{} {goal} ms", if *median_ms <= f64::from(goal) { "within" } else { "over" });
            println!(
                "{}",
                format!("    {operation:<15}{median_ms:>9.1} ms  {}", goal.map(beside).unwrap_or_default())
                    .trim_end()
            );
        }
        println!("\nHow many sandboxes a native node could run here:");
        for (place, HostLimit { setting, value, sandboxes }) in self.limits.iter().enumerate() {
            println!(
                "    {sandboxes:>9}  {setting} ({value}){}",
                if place == 0 { ": this one binds" } else { "" }
            );
        }
        match &self.failure {
            None => println!(
                "\nThe self-test passed: every fork, resume and rewind had the right memory and disk."
            ),
            Some(failure) => println!("\nThe self-test FAILED: {failure}"),
        }
    }
}

async fn up(directory: &DataDir, kernel: Option<&Path>) -> Result<()> {
    let no_settings = directory.path().with_extension("toml");
    std::fs::write(&no_settings, "")?;
    let mut command = tokio::process::Command::new(std::env::current_exe()?);
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("AENV_") && !KEPT_VARIABLES.contains(&name)) {
            command.env_remove(name);
        }
    }
    command.env("AENV_CONFIG", no_settings).envs(kernel.map(|kernel| ("AENV_KERNEL", kernel)));
    command
        .args(["up", "--port", "0", "--data-dir"])
        .arg(directory.path())
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = command.output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn print_checks(report: &doctor::Report) {
    for check in &report.checks {
        println!("{:<4}{:<13}{}", if check.remedy.is_some() { "no" } else { "ok" }, check.name, check.found);
        if let Some(remedy) = &check.remedy {
            println!("{:17}{remedy}", "");
        }
    }
    let verdict = match (report.ready, report.mode) {
        (false, _) => "`aenv up` needs the packages named above.",
        (true, Mode::Native) => "`aenv up` runs a native node here.",
        (true, Mode::Emulated) => "`aenv up` runs an emulated node here: complete, but slow.",
    };
    println!("\n{verdict}");
}
