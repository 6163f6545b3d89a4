//! What Linux guests cost the host while they idle.

use std::fs::{read_dir, read_to_string};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::linux::start_ready;
use crate::daemon::{greet, python, run};
use crate::host::field;
use crate::vmm::{Guest, Vmm};

/// All that the VMM's process maps and no other does, and its page tables.
fn private_mib(guest: &impl Guest) -> Result<f64> {
    let [memory, status] =
        ["smaps_rollup", "status"].map(|file| read_to_string(format!("/proc/{}/{file}", guest.pid())));
    let memory = memory?;
    Ok((field(&memory, "Private_Dirty:")? + field(&memory, "Private_Clean:")? + field(&status?, "VmPTE:")?)
        / 1024.0)
}

/// The mean private memory of 100 forks, each of which has run a command.
pub async fn density<V: Vmm>(vmm: &V, from: &V::Snapshot) -> Result<f64> {
    let mut source = start_ready(vmm, from).await?;
    let start_child = vmm.fork(&mut source, vmm.plan_fork(from).await?, 100).await?;
    let mut children = Vec::new();
    for _ in 0..100 {
        let child = start_child().await?;
        greet(&child).await?;
        children.push(child);
    }
    for child in &children {
        ensure!(run(child, "/bin/echo", &["here"]).await? == "here", "a fork gave the wrong answer");
    }
    let mean = children.iter().map(private_mib).sum::<Result<f64>>()? / children.len() as f64;
    for guest in children.into_iter().chain([source]) {
        guest.stop().await?;
    }
    Ok(mean)
}

/// How often, in ten idle seconds, any thread of the VMM but its vCPU runs.
pub async fn idle_wakeups<V: Vmm>(vmm: &V, from: &V::Snapshot) -> Result<f64> {
    let guest = start_ready(vmm, from).await?;
    let switches = || -> Result<f64> {
        let mut total = 0.0;
        for task in read_dir(format!("/proc/{}/task", guest.pid()))? {
            let status = read_to_string(task?.path().join("status"))?;
            // The kernel's io_uring workers come and go by its own timer.
            if !status.starts_with("Name:\tvcpu") && !status.starts_with("Name:\tiou-") {
                total += field(&status, "voluntary_ctxt_switches:")?;
            }
        }
        Ok(total)
    };
    // The guest's kernel first finishes what its start set off: journal commits, link announcements.
    tokio::time::sleep(Duration::from_secs(40)).await;
    let before = switches()?;
    tokio::time::sleep(Duration::from_secs(10)).await;
    let wakeups = switches()? - before;
    guest.stop().await?;
    Ok(wakeups)
}

/// The share of 512 MiB, used and freed by the guest, that the host has back within 30 seconds.
pub async fn reclaim<V: Vmm>(vmm: &V, from: &V::Snapshot) -> Result<f64> {
    const USED_MIB: f64 = 512.0;
    let guest = start_ready(vmm, from).await?;
    let before = private_mib(&guest)?;
    let mut peak = before;
    let watch = async {
        loop {
            peak = peak.max(private_mib(&guest).unwrap_or(0.0));
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        used = python(&guest, "import time; held = b'x' * (512 << 20); time.sleep(2)", &[]) => drop(used?),
        () = watch => {}
    }
    ensure!(peak - before > 0.95 * USED_MIB, "the guest took only {:.0} MiB", peak - before);
    let deadline = Instant::now() + Duration::from_secs(30);
    tokio::time::sleep_until(deadline.into()).await;
    let returned = 100.0 * (peak - private_mib(&guest)?) / (peak - before);
    guest.stop().await?;
    Ok(returned)
}
