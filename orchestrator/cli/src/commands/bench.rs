//! `aenv bench`: what the main operations take on any node, as its client sees them.
//!
//! Each run takes one sandbox through them all, and checks that what it wrote is there afterwards.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::attach::Interruptions;
use super::lifecycle::Child;
use super::values;
use crate::client::segment;
use crate::client::{Api, Event, Invocation, Process, Sandbox, Snapshot};
use crate::output::{self, Format};

/// What an interrupted run leaves behind is gone after this.
const LIFETIME_SECONDS: u32 = 900;

#[derive(Args)]
pub struct Bench {
    /// The template or snapshot to start from
    #[arg(default_value = "base")]
    template: String,
    /// How often to measure each operation, after one run that warms the node up
    #[arg(long, default_value_t = 20, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// How many children each fork has
    #[arg(long, default_value_t = 8, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    forks: u32,
    /// How much memory the guest writes before each snapshot, fork and pause
    #[arg(long, default_value_t = 16, value_name = "SIZE", value_parser = values::mebibytes)]
    dirty: u32,
    #[command(flatten)]
    format: Format,
}

/// What each run does.
pub struct Workload {
    pub template: String,
    pub runs: u32,
    pub forks: u32,
    pub dirty_mib: u32,
    /// Whether it writes to the disk too, and compares all that it wrote.
    pub is_thorough: bool,
}

struct Sample {
    operation: String,
    milliseconds: f64,
    stages: Vec<(String, f64)>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub operation: String,
    runs: usize,
    pub median_ms: f64,
    p99_ms: f64,
    /// The medians of the node's own `Server-Timing`.
    stages_ms: Vec<(String, f64)>,
}

impl Workload {
    /// The inner error is the exit code of a signal that ended it.
    pub async fn measure(
        &self,
        api: &Api,
        interruptions: &mut Interruptions,
    ) -> Result<Result<Vec<Row>, u8>> {
        let bar = ProgressBar::new(u64::from(self.runs) + 1).with_finish(ProgressFinish::AndClear);
        let mut runs = Vec::new();
        for _ in bar.wrap_iter(0..=self.runs) {
            let mut run = Run { api, settings: self, samples: Vec::new(), created: Vec::new(), writes: 0 };
            let outcome = interruptions.unless_stopped(run.measure()).await;
            let cleaned = interruptions.unless_stopped(run.clean_up()).await;
            match (outcome, cleaned) {
                (Ok(measured), Ok(cleaned)) => measured.and(cleaned)?,
                (Err(code), _) | (_, Err(code)) => return Ok(Err(code)),
            }
            runs.push(run.samples);
        }
        Ok(Ok(summarize(&runs[1..])))
    }
}

impl Bench {
    pub async fn run(self, api: &Api) -> Result<ExitCode> {
        let Bench { template, runs, forks, dirty, format } = self;
        let workload = Workload { template, runs, forks, dirty_mib: dirty, is_thorough: false };
        let rows = match workload.measure(api, &mut Interruptions::catch()?).await? {
            Ok(rows) => rows,
            Err(code) => return Ok(code.into()),
        };
        if format.is_json() {
            output::json(&rows)?;
        } else {
            output::table(
                ["OPERATION", "MEDIAN", "P99", "ON THE NODE, MEDIAN MS"],
                rows.into_iter().map(cells),
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

struct Run<'a> {
    api: &'a Api,
    settings: &'a Workload,
    samples: Vec<Sample>,
    /// The paths that delete what this run has made.
    created: Vec<String>,
    writes: u32,
}

impl Run<'_> {
    async fn measure(&mut self) -> Result<()> {
        let Workload { template, forks, .. } = self.settings;
        let request = json!({ "templateID": template, "timeout": LIFETIME_SECONDS, "autoPause": false });
        let sandbox: Sandbox = self.time("create", "/v2/sandboxes", request).await?;
        self.created.push(sandbox.path(""));
        let started = Instant::now();
        self.shell(&sandbox, ":").await?;
        self.record("first command", started, Vec::new());

        self.dirty(&sandbox).await?;
        let snapshot: Snapshot = self.time("snapshot", &sandbox.path("/snapshots"), json!({})).await?;
        self.created.push(format!("/templates/{}", segment(&snapshot.id)));

        self.dirty(&sandbox).await?;
        let request = json!({ "count": forks, "timeout": LIFETIME_SECONDS });
        let children: Vec<Child> =
            self.time(&format!("fork {forks}"), &sandbox.path("/fork"), request).await?;
        let children: Vec<_> = children.into_iter().map(Child::started).collect();
        self.created.extend(children.iter().flatten().map(|child| child.path("")));
        for child in children {
            self.verify(&child?).await?;
        }

        self.dirty(&sandbox).await?;
        self.time::<IgnoredAny>("pause", &sandbox.path("/pause"), json!({})).await?;
        let connect = format!("/v2{}", sandbox.path("/connect"));
        let resumed = self.time("resume", &connect, json!({ "timeout": LIFETIME_SECONDS })).await?;
        self.verify(&resumed).await?;

        let request = json!({ "snapshotID": snapshot.id });
        self.time::<IgnoredAny>("rewind", &sandbox.path("/rewind"), request).await?;
        // The snapshot came after the first write.
        self.writes = 1;
        self.verify(&resumed).await
    }

    async fn clean_up(&self) -> Result<()> {
        let deleted = futures_util::future::join_all(self.created.iter().map(|path| self.api.delete(path)));
        deleted.await.into_iter().collect()
    }

    async fn time<T: DeserializeOwned>(&mut self, operation: &str, path: &str, request: Value) -> Result<T> {
        let started = Instant::now();
        let (answer, stages) = self.api.post_timed(path, &request).await?;
        self.record(operation, started, stages);
        Ok(answer)
    }

    fn record(&mut self, operation: &str, started: Instant, stages: Vec<(String, f64)>) {
        let milliseconds = started.elapsed().as_secs_f64() * 1e3;
        self.samples.push(Sample { operation: operation.into(), milliseconds, stages });
    }

    async fn dirty(&mut self, sandbox: &Sandbox) -> Result<()> {
        self.writes += 1;
        let script = format!("cd /dev/shm; {} >dirty && echo {} >mark", self.pattern(), self.writes);
        let to_disk = if self.settings.is_thorough { " && cp dirty /var/tmp/dirty && sync" } else { "" };
        self.shell(sandbox, &(script + to_disk)).await
    }

    /// A command that prints what was last written.
    fn pattern(&self) -> String {
        format!("yes {} | head -c {}", self.writes, u64::from(self.settings.dirty_mib) << 20)
    }

    async fn verify(&self, sandbox: &Sandbox) -> Result<()> {
        let mut script = format!("cd /dev/shm; read mark <mark && [ $mark = {} ]", self.writes);
        if self.settings.is_thorough {
            script += &format!(" && {} | cmp - dirty", self.pattern());
            script += " && dd if=/var/tmp/dirty bs=1M iflag=direct status=none | cmp - dirty";
        }
        self.shell(sandbox, &script).await
    }

    async fn shell(&self, sandbox: &Sandbox, script: &str) -> Result<()> {
        let command = ["/bin/sh", "-c", script].map(String::from).into();
        let invocation = Invocation {
            command,
            variables: BTreeMap::new(),
            directory: None,
            terminal: None,
            has_input: true,
        };
        let guest = self.api.guest(sandbox, None);
        let (_, mut events) = Process::start(&guest, invocation).await?;
        match events.next().await? {
            Event::Exit { code, .. } => ensure!(code == 0, "`{script}` exited with {code} in {}", sandbox.id),
            Event::Stdout(text) | Event::Stderr(text) => {
                bail!("`{script}` failed: {}", String::from_utf8_lossy(&text))
            }
        }
        Ok(())
    }
}

/// By nearest rank, so with fewer than 100 values the 99th percentile is the largest.
fn percentile(values: impl Iterator<Item = f64>, percent: usize) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or_default()
}

/// Every run has the same operations in the same order.
fn summarize(runs: &[Vec<Sample>]) -> Vec<Row> {
    let row = |(index, first): (usize, &Sample)| {
        let samples = || runs.iter().map(|run| &run[index]);
        let stage_median = |name: &String| {
            let stages = samples().flat_map(|sample| &sample.stages).filter(|stage| stage.0 == *name);
            (name.clone(), percentile(stages.map(|stage| stage.1), 50))
        };
        Row {
            operation: first.operation.clone(),
            runs: runs.len(),
            median_ms: percentile(samples().map(|sample| sample.milliseconds), 50),
            p99_ms: percentile(samples().map(|sample| sample.milliseconds), 99),
            stages_ms: first.stages.iter().map(|(name, _)| stage_median(name)).collect(),
        }
    };
    runs.iter().take(1).flatten().enumerate().map(row).collect()
}

fn cells(row: Row) -> [String; 4] {
    let stages: Vec<_> = row.stages_ms.iter().map(|(name, time)| format!("{name} {time:.1}")).collect();
    [row.operation, format!("{:.1} ms", row.median_ms), format!("{:.1} ms", row.p99_ms), stages.join(", ")]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let of = |count: u32| [50, 99].map(|percent| percentile((1..=count).rev().map(f64::from), percent));
        assert_eq!([of(1), of(5), of(200)], [[1.0, 1.0], [3.0, 5.0], [100.0, 198.0]]);
    }
}
