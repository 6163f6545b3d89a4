//! The rows that go through a real server: from an HTTP request to its answer.
//!
//! Firecracker's side is the nearest thing that it does by itself. Each row also prints the median of each stage
//! that the server reports, on standard error.

mod egress;
mod overcommit;
pub mod server;
#[cfg(test)]
mod tests;
mod thousands;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aenv_baremetal::{Command, Pages};
use anyhow::Result;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use self::server::{Api, Server, Timed};
use crate::Options;
use crate::firecracker::Firecracker;
use crate::report::{percentile, print_row};
use crate::row::Row;
use crate::scenario::{ApiRow, Dirty, Prepared, Scenario, Stage};
use crate::warm::{settle, warm_free_memory};

const CHANGED: Pages = Pages::run(0, 256);
const SUSTAINED: Duration = Duration::from_secs(60);
const CLIENTS: usize = 8;
/// Long enough for the pool to have made a VMM in place of one that was taken.
const REFILL: Duration = Duration::from_millis(300);

fn firecrackers_side(kind: ApiRow) -> Option<Scenario> {
    let (memory_mib, earlier_captures, dirty) = (2048, 0, Dirty { mib: 1, stride: 1 });
    match kind {
        ApiRow::Create => Some(Scenario::Start { memory_mib, earlier_captures, is_warm: true }),
        ApiRow::Checkpoint => {
            Some(Scenario::Capture { memory_mib, earlier_captures, dirty, stage: Stage::Complete })
        }
        ApiRow::Rewind => Some(Scenario::Rewind { reads_again: false }),
        _ => None,
    }
}

pub async fn measure(row: &Row, kind: ApiRow, options: &Options) -> Result<()> {
    if let ApiRow::Egress(kind) = kind {
        return egress::measure(row, kind, options).await;
    }
    let is_crowded = matches!(kind, ApiRow::Thousands | ApiRow::Overcommit);
    let mut server = Server::start(&options.dir, if is_crowded { 128 } else { 2048 }).await?;
    let samples = match kind {
        ApiRow::Thousands => return thousands::measure(row, &mut server, options).await,
        ApiRow::Overcommit => [vec![overcommit::vcpus_per_core().await?], Vec::new()],
        ApiRow::Creates => [vec![creates_a_second().await?], Vec::new()],
        ApiRow::LateCheckpoint => late_and_early_checkpoints().await?,
        _ => requests(row, kind, options).await?,
    };
    print_row(row, &samples, options);
    Ok(())
}

async fn requests(row: &Row, kind: ApiRow, options: &Options) -> Result<[Vec<f64>; 2]> {
    let firecracker =
        options.firecracker.as_ref().map(|binary| Firecracker::new(binary, &options.dir, row.setup, None));
    let (firecracker, mut api) = (firecracker.transpose()?, Api::connect().await?);
    let other = match firecracker.as_ref().zip(firecrackers_side(kind)) {
        Some((vmm, scenario)) => Some(Prepared::new(vmm, scenario).await?),
        None => None,
    };
    let (mut samples, mut stages) = ([Vec::new(), Vec::new()], BTreeMap::<_, Vec<f64>>::new());
    for round in 0..=options.samples.unwrap_or(row.samples) {
        let timed = sample(&mut api, kind).await?;
        samples[0].extend((round > 0).then_some(timed.time.as_secs_f64() * 1000.0));
        for (place, (name, time)) in
            timed.stages.split(',').filter_map(|stage| stage.split_once(";dur=")).enumerate()
        {
            stages.entry((place, name.trim().to_owned())).or_default().push(time.parse()?);
        }
        // Neither side is timed while the server makes its next VMM.
        tokio::time::sleep(REFILL).await;
        if let Some(other) = &other {
            samples[1].extend(Some(other.sample(round).await?).filter(|_| round > 0));
        }
    }
    let medians =
        stages.iter().filter_map(|((_, name), times)| Some(format!("{name} {:.2}", percentile(times, 50)?)));
    eprintln!("{}: {}", row.name, Vec::from_iter(medians).join(", "));
    Ok(samples)
}

async fn sample(api: &mut Api, kind: ApiRow) -> Result<Timed> {
    let prepare = async || {
        tokio::time::sleep(REFILL).await;
        warm_free_memory(128)?;
        settle().await;
        anyhow::Ok(())
    };
    if let ApiRow::Create = kind {
        prepare().await?;
    }
    let created = api.create().await?;
    let sandbox = &created.answer.clone();
    api.expect(sandbox, Command::Write(CHANGED, 1), 0).await?;
    let (route, body) = match kind {
        ApiRow::Create
        | ApiRow::Creates
        | ApiRow::LateCheckpoint
        | ApiRow::Thousands
        | ApiRow::Egress(_)
        | ApiRow::Overcommit => ("", Value::Null),
        ApiRow::Checkpoint => ("/checkpoints", Value::Null),
        ApiRow::Snapshot => ("/snapshots", json!({})),
        ApiRow::Pause => ("/pause", json!({})),
        ApiRow::Resume => {
            api.about(sandbox, "POST", "/pause", json!({})).await.map(|_| ("/resume", json!({})))?
        }
        ApiRow::Rewind => {
            let checkpoint = api.about(sandbox, "POST", "/checkpoints", Value::Null).await?.answer;
            api.expect(sandbox, Command::Write(CHANGED, 2), 0).await?;
            ("/rewind", json!({ "snapshotID": checkpoint["snapshotID"] }))
        }
    };
    let mut timed = created;
    if !route.is_empty() {
        prepare().await?;
        timed = api.about(sandbox, "POST", route, body).await?;
    }
    match kind {
        ApiRow::Pause => drop(api.about(sandbox, "POST", "/resume", json!({})).await?),
        ApiRow::Checkpoint | ApiRow::Snapshot => {
            let id = &timed.answer["snapshotID"];
            api.expect(sandbox, Command::Write(CHANGED, 2), 0).await?;
            api.about(sandbox, "POST", "/rewind", json!({ "snapshotID": id })).await?;
            api.call("DELETE", &format!("/templates/{}", id.as_str().unwrap_or_default()), Value::Null)
                .await?;
        }
        _ => {}
    }
    api.expect(sandbox, Command::Sum(CHANGED), CHANGED.sum_after_write(1)).await?;
    api.about(sandbox, "DELETE", "", Value::Null).await?;
    Ok(timed)
}

/// Of one sandbox's 1,000 checkpoints, the last hundred, and the first hundred that each replace an older one.
async fn late_and_early_checkpoints() -> Result<[Vec<f64>; 2]> {
    let mut api = Api::connect().await?;
    let (sandbox, mut times) = (api.create().await?.answer, Vec::new());
    for step in 0..1000 {
        api.expect(
            &sandbox,
            Command::Write(Pages { first: step % 32 * CHANGED.count, ..CHANGED }, step + 1),
            0,
        )
        .await?;
        times.push(
            api.about(&sandbox, "POST", "/checkpoints", Value::Null).await?.time.as_secs_f64() * 1000.0,
        );
    }
    api.about(&sandbox, "DELETE", "", Value::Null).await?;
    Ok([times[900..].to_vec(), times[100..200].to_vec()])
}

/// Each client creates a sandbox, hears its guest answer, and kills it, over and over.
async fn creates_a_second() -> Result<f64> {
    let began = Instant::now();
    let client = async |_| {
        let (mut api, mut count) = (Api::connect().await?, 0);
        while began.elapsed() < SUSTAINED {
            let sandbox = api.create().await?.answer;
            api.expect(&sandbox, Command::Ping, 1).await?;
            api.about(&sandbox, "DELETE", "", Value::Null).await?;
            count += 1;
        }
        anyhow::Ok(count)
    };
    let counts: Vec<u32> = try_join_all((0..CLIENTS).map(client)).await?;
    Ok(f64::from(counts.into_iter().sum::<u32>()) / began.elapsed().as_secs_f64())
}
