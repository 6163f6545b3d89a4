//! What `/proc` says about the node's host. Whatever cannot be read is empty or zero.

use std::fs;
use std::path::Path;
use std::sync::Mutex;

use aenv_common::lock;
use serde::Serialize;
use utoipa::ToSchema;

/// The value of the first `name: value` line.
fn field<'a>(text: &'a str, name: &str) -> &'a str {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MachineInfo {
    cpu_family: String,
    cpu_model: String,
    cpu_model_name: String,
    cpu_architecture: &'static str,
}

pub(crate) fn machine() -> MachineInfo {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    MachineInfo {
        cpu_family: field(&cpuinfo, "cpu family").into(),
        cpu_model: field(&cpuinfo, "model").into(),
        cpu_model_name: field(&cpuinfo, "model name").into(),
        cpu_architecture: std::env::consts::ARCH,
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DiskMetrics {
    mount_point: String,
    device: String,
    filesystem_type: String,
    used_bytes: u64,
    total_bytes: u64,
}

/// The file system that holds `dir`.
pub(crate) fn disk(dir: &Path) -> Option<DiskMetrics> {
    let (dir, mounts) = (dir.canonicalize().ok()?, fs::read_to_string("/proc/self/mounts").ok()?);
    let mounts = mounts.lines().filter_map(|line| {
        let mut words = line.split(' ');
        Some((words.next()?, words.next()?.replace("\\040", " "), words.next()?))
    });
    let (device, mount_point, kind) =
        mounts.filter(|(_, point, _)| dir.starts_with(point)).max_by_key(|(_, point, _)| point.len())?;
    let stat = rustix::fs::statvfs(&dir).ok()?;
    Some(DiskMetrics {
        mount_point,
        device: device.into(),
        filesystem_type: kind.into(),
        used_bytes: stat.f_blocks.saturating_sub(stat.f_bfree).saturating_mul(stat.f_frsize),
        total_bytes: stat.f_blocks.saturating_mul(stat.f_frsize),
    })
}

/// A share of fewer ticks than this would be mostly noise.
const FEWEST_TICKS: u64 = 50;

/// The host's busy and total ticks at the last reading, and what that came to.
#[derive(Default)]
pub(crate) struct CpuMeter(Mutex<(u64, u64, u64)>);

impl CpuMeter {
    /// How busy the processors were since the last call, from 0 to 100.
    pub fn percent(&self) -> u64 {
        let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
        let ticks: Vec<u64> =
            stat.split_whitespace().skip(1).take(8).filter_map(|word| word.parse().ok()).collect();
        let total: u64 = ticks.iter().sum();
        let busy = total - ticks.iter().skip(3).take(2).sum::<u64>();
        let mut last = lock(&self.0);
        if total >= last.1 + FEWEST_TICKS {
            *last = (busy, total, (100 * busy.saturating_sub(last.0) / (total - last.1)).min(100));
        }
        last.2
    }
}
