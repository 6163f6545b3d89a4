//! A sandbox's recent use of processor, memory and disk, as its guest reports it.
//!
//! A sample is taken when someone asks, so an idle guest that nobody watches is never woken.

use std::collections::VecDeque;
use std::sync::Mutex;

use aenv_common::lock;
use chrono::TimeDelta;
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::guest_client::GuestClient;
use aenv_types::Secret;
use aenv_types::{Time, now};

const MAX_SAMPLES: usize = 720;
const MIN_SPACING: TimeDelta = TimeDelta::seconds(1);

/// One reading. Sizes are in bytes.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Sample {
    /// When it was taken, by the host's clock.
    #[serde(skip)]
    pub time: Time,
    /// The number of processors.
    pub cpu_count: u32,
    /// Their use, from 0 to 100.
    pub cpu_used_pct: f64,
    /// All memory.
    pub mem_total: u64,
    /// Memory in use.
    pub mem_used: u64,
    /// Memory that caches files.
    pub mem_cache: u64,
    /// The size of the root file system.
    pub disk_total: u64,
    /// Its use.
    pub disk_used: u64,
}

#[derive(Default)]
pub(crate) struct History(Mutex<VecDeque<Sample>>);

impl History {
    pub fn samples(&self) -> Vec<Sample> {
        lock(&self.0).iter().cloned().collect()
    }

    /// Adds a sample, unless the last one is fresh.
    pub async fn refresh(&self, client: &GuestClient, token: Option<&Secret>) -> Result<()> {
        let time = now();
        let is_fresh =
            |samples: &VecDeque<Sample>| samples.back().is_some_and(|last| time - last.time < MIN_SPACING);
        if is_fresh(&lock(&self.0)) {
            return Ok(());
        }
        let sample: Sample = serde_json::from_slice(&client.get("/metrics", token).await?)
            .map_err(|_| Error::Guest("its metrics make no sense".into()))?;
        let mut samples = lock(&self.0);
        if !is_fresh(&samples) {
            if samples.len() == MAX_SAMPLES {
                samples.pop_front();
            }
            samples.push_back(Sample { time, ..sample });
        }
        Ok(())
    }
}
