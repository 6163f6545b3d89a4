//! What Linux guests cost the host after they have worked, counting all that it cannot drop.
//!
//! Ours run under a real server, which decides by itself what to give back. Snapshots are on a disk. The project is in
//! the guests' `/dev/shm` on both sides, since Firecracker's forks share one disk.

use std::fs::File;
use std::time::{Duration, Instant};

use aenv_baremetal::built_binary;
use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::Options;
use crate::api::server::{Api, Server};
use crate::daemon::{greet, run};
use crate::firecracker::{Firecracker, Process};
use crate::host::held_mib;
use crate::report::print_row;
use crate::row::{Row, Setup, Target};
use crate::scenario::{DensityRow, Scenario};
use crate::vmm::{Guest, Images, Vmm};

const MEMORY_MIB: u64 = 1024;
const FORKS: usize = 30;
/// So many of them are also timed, before and after the wait.
const TIMED: usize = 5;
const WAIT: Duration = Duration::from_secs(60);
const READERS: usize = 16;
const FILE_MIB: u64 = 256;

const UNPACK: &str =
    "mkdir /dev/shm/project && echo $0 | base64 -d | tar -xz --strip-components=1 -C /dev/shm/project";
const EDIT: &str =
    r#"printf '\n\ndef rollout():\n    return %s\n' $0 >>/dev/shm/project/src/cachetools/__init__.py"#;
const TEST: &str = "cd /dev/shm/project && PYTHONPATH=src python3 -m unittest -q 2>&1 | tail -n 1";

/// A guest of either side.
trait Shell {
    /// Runs a script whose `$0` is `word`.
    async fn sh(&self, script: &str, word: &str) -> Result<String>;

    /// Gives the milliseconds.
    async fn run_tests(&self) -> Result<f64> {
        let (began, verdict) = (Instant::now(), self.sh(TEST, "").await?);
        ensure!(verdict == "OK", "the project's tests ended with {verdict:?}");
        Ok(began.elapsed().as_secs_f64() * 1000.0)
    }

    async fn set_up(&self, project: &[u8]) -> Result<()> {
        self.sh(UNPACK, &BASE64_STANDARD.encode(project)).await?;
        self.run_tests().await.map(drop)
    }

    async fn work(&self, number: usize) -> Result<()> {
        self.sh(EDIT, &number.to_string()).await?;
        self.run_tests().await.map(drop)
    }
}

impl Shell for Value {
    async fn sh(&self, script: &str, word: &str) -> Result<String> {
        Api::connect().await?.run(self, "/bin/sh", &["-c", script, word]).await
    }
}

impl Shell for Process {
    async fn sh(&self, script: &str, word: &str) -> Result<String> {
        run(self, "/bin/sh", &["-c", script, word]).await
    }
}

async fn start_server(images: &Images, options: &Options) -> Result<(Server, Value)> {
    let command = std::process::Command::new(built_binary("aenv-server")?);
    let server = Server::launch(&options.disk_dir, MEMORY_MIB, Some(images), command).await?;
    Ok((server, Api::connect().await?.create().await?.answer))
}

/// Ends `source`. Gives what the host held without it, and as many sandboxes that go on where it stood.
async fn fork(source: &Value, count: usize) -> Result<(f64, Vec<Value>)> {
    let (mut api, mut forks) = (Api::connect().await?, Vec::new());
    let snapshot = api.about(source, "POST", "/snapshots", json!({})).await?.answer;
    api.about(source, "DELETE", "", Value::Null).await?;
    tokio::time::sleep(Duration::from_secs(5)).await;
    let before = held_mib()?;
    for _ in 0..count {
        let request = json!({ "templateID": snapshot["snapshotID"], "timeout": 3600 });
        forks.push(api.call("POST", "/v2/sandboxes", request).await?.answer);
    }
    Ok((before, forks))
}

async fn kill(forks: &[Value]) -> Result<()> {
    let mut api = Api::connect().await?;
    for sandbox in forks {
        api.about(sandbox, "DELETE", "", Value::Null).await?;
    }
    Ok(())
}

/// The MiB of each fork, and the times of its tests after the wait and before it.
async fn diverge_ours(
    count: usize,
    project: &[u8],
    images: &Images,
    options: &Options,
) -> Result<(f64, [Vec<f64>; 2])> {
    let (_server, source) = start_server(images, options).await?;
    source.set_up(project).await?;
    let ((before, forks), mut times) = (fork(&source, count).await?, [Vec::new(), Vec::new()]);
    for (number, fork) in forks.iter().enumerate() {
        fork.work(number).await?;
        if number < TIMED {
            times[1].push(fork.run_tests().await?);
        }
    }
    tokio::time::sleep(WAIT).await;
    let each = (held_mib()? - before) / count as f64;
    for fork in &forks[..TIMED] {
        times[0].push(fork.run_tests().await?);
    }
    kill(&forks).await.map(|()| (each, times))
}

async fn diverge_firecrackers(vmm: &Firecracker, project: &[u8]) -> Result<f64> {
    let source = vmm.boot(MEMORY_MIB).await?;
    greet(&source).await?;
    source.set_up(project).await?;
    let (snapshot, mut forks) = (vmm.snapshot(source).await?, Vec::new());
    let before = held_mib()?;
    for _ in 0..FORKS {
        forks.push(vmm.start(&snapshot).await?);
        greet(&forks[forks.len() - 1]).await?;
    }
    for (number, fork) in forks.iter().enumerate() {
        fork.work(number).await?;
    }
    tokio::time::sleep(WAIT).await;
    let each = (held_mib()? - before) / FORKS as f64;
    for fork in forks {
        fork.stop().await?;
    }
    Ok(each)
}

/// The layers that are on the disk now. Each is dropped from the host's cache, as far as nothing maps it.
fn uncached_layers(server: &Server) -> Result<Vec<File>> {
    let mut layers = Vec::new();
    for entry in std::fs::read_dir(server.data_dir().join("store/layers"))? {
        let layer = File::open(entry?.path())?;
        layer.sync_all()?;
        rustix::fs::fadvise(&layer, 0, None, rustix::fs::Advice::DontNeed)?;
        layers.push(layer);
    }
    Ok(layers)
}

/// What the host holds for a file once all forks have read it, and once one has: what it has cached of the snapshot's
/// layers, and what the forks have grown by.
async fn shared_files(images: &Images, options: &Options) -> Result<[Vec<f64>; 2]> {
    let (server, source) = start_server(images, options).await?;
    source
        .sh(
            "yes | dd of=/var/tmp/file bs=1M count=$0 iflag=fullblock oflag=direct && sync",
            &FILE_MIB.to_string(),
        )
        .await?;
    let (_, forks) = fork(&source, READERS).await?;
    for fork in &forks {
        fork.sh("cat /dev/null", "").await?;
    }
    // What they give back of their start must not hide what the file costs.
    tokio::time::sleep(WAIT).await;
    let layers = uncached_layers(&server)?;
    let used_mib = || {
        let pages = layers.iter().map(|layer| aenv_ublk::process::cached_pages(layer, 0, 0));
        let pages = pages.sum::<Option<u64>>().context("this kernel does not say what it has cached")?;
        anyhow::Ok(held_mib()? + pages as f64 / 256.0)
    };
    let (before, mut peak, mut held) = (used_mib()?, 0f64, Vec::new());
    for readers in [&forks[..1], &forks[1..]] {
        for fork in readers {
            fork.sh("cat /var/tmp/file >/dev/null", "").await?;
            peak = peak.max(used_mib()? - before);
        }
        tokio::time::sleep(WAIT).await;
        held.push(used_mib()? - before);
    }
    eprintln!("shared-files: while they read, one after another, the forks held up to {peak:.0} MiB");
    kill(&forks).await.map(|()| [vec![held[1]], vec![held[0]]])
}

pub async fn measure(rows: &[&Row], images: &Images, options: &Options) -> Result<()> {
    let row = |kind| rows.iter().find(|row| matches!(row.scenario, Scenario::AfterWork(own) if own == kind));
    if row(DensityRow::Diverged).or(row(DensityRow::Wake)).is_some() {
        let project = std::fs::read(&options.project)
            .with_context(|| format!("cannot read {}; `make bench` fetches it", options.project.display()))?;
        let count = if row(DensityRow::Diverged).is_some() { FORKS } else { TIMED };
        let (each, times) = diverge_ours(count, &project, images, options).await?;
        row(DensityRow::Wake).inspect(|row| print_row(row, &times, options));
        if let Some(&row) = row(DensityRow::Diverged) {
            let mut samples = [vec![each], Vec::new()];
            print_row(row, &samples, options);
            if let Some(binary) = &options.firecracker {
                let vmm = Firecracker::new(binary, &options.disk_dir, Setup::WithBalloon, Some(images))?;
                samples[1].push(diverge_firecrackers(&vmm, &project).await?);
                let row = Row { name: "density-diverged-ratio", target: Target::RatioAtMost(0.25), ..*row };
                print_row(&row, &samples, options);
            }
        }
    }
    if let Some(row) = row(DensityRow::SharedFiles) {
        print_row(row, &shared_files(images, options).await?, options);
    }
    Ok(())
}
