//! Thousands of sandboxes on one node: creating them, using each, restarting the server, and killing them.

use std::time::{Duration, Instant};

use aenv_baremetal::{Command, Pages};
use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use serde_json::Value;

use super::CLIENTS;
use super::server::{Api, Server};
use crate::Options;
use crate::host::{busy_seconds, held_mib};
use crate::report::print_in;
use crate::row::{Against, Row, Target};
use crate::warm::warm_free_memory;

const SANDBOXES: usize = 2000;
const COMPARED: usize = 100;
const WRITTEN: Pages = Pages::run(0, 16);
/// The node sets memory aside for each sandbox's first seconds, and its pool makes a VMM for the next.
const PACE: Duration = Duration::from_millis(25);
const IDLE: Duration = Duration::from_secs(20);

pub async fn measure(row: &Row, server: &mut Server, options: &Options) -> Result<()> {
    let (mut api, mut sandboxes, mut times) = (Api::connect().await?, Vec::new(), Vec::new());
    let (held, idle) = (held_mib()?, idle_load().await?);
    for count in 0..SANDBOXES {
        if count.is_multiple_of(COMPARED / 4) {
            warm_free_memory(128)?;
        }
        tokio::time::sleep(PACE).await;
        let created = api.create().await?;
        times.push(created.time.as_secs_f64() * 1000.0);
        api.expect(&created.answer, Command::Write(WRITTEN, count as u64 + 1), 0).await?;
        sandboxes.push(created.answer);
    }
    let each = |total: f64| total / SANDBOXES as f64;
    let report = |name, unit, value| {
        let row = Row { name, against: Against::Nothing, target: Target::Reported, ..*row };
        print_in(unit, &row, &[vec![value], Vec::new()], options);
    };
    print_in("ms", row, &[times[SANDBOXES - COMPARED..].to_vec(), times[..COMPARED].to_vec()], options);
    // By then the node has found them all quiet.
    tokio::time::sleep(Duration::from_secs(45)).await;
    report("node-2000-memory", "MiB", each(held_mib()? - held));
    report("node-2000-idle", "µs/s", each(idle_load().await? - idle) * 1e6);
    report(
        "node-2000-descriptors",
        "files",
        each(std::fs::read_dir(format!("/proc/{}/fd", server.pid()))?.count() as f64),
    );

    let began = Instant::now();
    server.restart().await?;
    report("node-2000-adoption", "ms", each(began.elapsed().as_secs_f64()) * 1000.0);
    let mut api = Api::connect().await?;
    for (seed, sandbox) in (1..).zip(&sandboxes) {
        api.expect(sandbox, Command::Sum(WRITTEN), WRITTEN.sum_after_write(seed)).await?;
    }
    let began = Instant::now();
    let kill = async |share: &[Value]| {
        let mut api = Api::connect().await?;
        for sandbox in share {
            api.about(sandbox, "DELETE", "", Value::Null).await?;
        }
        anyhow::Ok(())
    };
    try_join_all(sandboxes.chunks(SANDBOXES / (8 * CLIENTS)).map(kill)).await?;
    report("node-2000-kill", "ms", each(began.elapsed().as_secs_f64()) * 1000.0);
    let left = api.call("GET", "/v2/sandboxes", Value::Null).await?.answer;
    ensure!(left == Value::Array(Vec::new()), "these are left: {left}");
    Ok(())
}

/// In cores.
async fn idle_load() -> Result<f64> {
    let before = busy_seconds()?;
    tokio::time::sleep(IDLE).await;
    Ok((busy_seconds()? - before) / IDLE.as_secs_f64())
}
