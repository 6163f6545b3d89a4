//! How many guests that work 3% of the time a core carries before a request's p99 has doubled.
//!
//! Each guest's requests come at random, as agents' do. A request is the work itself.

use std::time::{Duration, Instant};

use aenv_baremetal::{Command, Pages};
use aenv_common::{processors, random_bytes};
use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use serde_json::Value;

use super::server::Api;
use crate::report::percentile;

const PAGES: Pages = Pages::run(0, 64);
const WORK: Duration = Duration::from_millis(15);
const SHARE: f64 = 0.03;
const REQUESTS_PER_STEP: usize = 1000;
const VCPUS_PER_CORE: [usize; 12] = [2, 4, 6, 8, 10, 12, 15, 18, 22, 26, 30, 33];

/// The milliseconds of `count` requests, with random waits between them whose mean is `wait`.
async fn requests(sandbox: &Value, samples: u64, count: usize, wait: Duration) -> Result<Vec<f64>> {
    let (mut api, mut times) = (Api::connect().await?, Vec::new());
    for _ in 0..count {
        let uniform = (f64::from(u32::from_ne_bytes(random_bytes())) + 1.0) / 2f64.powi(32);
        tokio::time::sleep(wait.mul_f64(-uniform.ln())).await;
        let began = Instant::now();
        api.expect(sandbox, Command::Verify { pages: PAGES, seed: 1, samples, sampler: 1 }, 0).await?;
        times.push(began.elapsed().as_secs_f64() * 1000.0);
    }
    Ok(times)
}

async fn create(api: &mut Api) -> Result<Value> {
    let sandbox = api.create().await?.answer;
    api.expect(&sandbox, Command::Write(PAGES, 1), 0).await.map(|()| sandbox)
}

/// The last step that stayed within twice the p99 of a guest that has the host to itself.
pub async fn vcpus_per_core() -> Result<f64> {
    let mut api = Api::connect().await?;
    let (mut sandboxes, mut samples) = (vec![create(&mut api).await?], 1000);
    for _ in 0..8 {
        let time = percentile(&requests(&sandboxes[0], samples, 5, WORK).await?, 50).context("no time")?;
        samples = (samples as f64 * WORK.as_secs_f64() * 1000.0 / time) as u64 + 1;
    }
    let alone = requests(&sandboxes[0], samples, 500, WORK).await?;
    // The work takes only roughly as long as was meant, so the waits follow what it took.
    let work = Duration::from_secs_f64(alone.iter().sum::<f64>() / alone.len() as f64 / 1000.0);
    let (mut carried, wait) = (0, work.mul_f64((1.0 - SHARE) / SHARE));
    let alone = percentile(&alone, 99).context("no time")?;
    eprintln!("cpu-overcommit: each guest works for {work:.1?}, and then waits for {wait:.0?}");
    for each in VCPUS_PER_CORE {
        while sandboxes.len() < each * processors() {
            sandboxes.push(create(&mut api).await?);
        }
        let count = REQUESTS_PER_STEP.div_ceil(sandboxes.len()).clamp(20, 60);
        let times = try_join_all(sandboxes.iter().map(|sandbox| requests(sandbox, samples, count, wait)))
            .await?
            .concat();
        let [median, p99] = [50, 99].map(|percent| percentile(&times, percent).unwrap_or(f64::MAX));
        eprintln!(
            "cpu-overcommit: {each} a core: median {median:.1} ms, p99 {p99:.1} ms; alone, p99 {alone:.1} ms"
        );
        if p99 > 2.0 * alone {
            break;
        }
        carried = each;
    }
    Ok(carried as f64)
}
