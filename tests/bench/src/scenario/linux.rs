//! Starts, boots and I/O of a Linux guest.

use std::time::{Duration, Instant};

use aenv_guest_protocol::network::GATEWAY;
use anyhow::{Result, ensure};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use super::{Scenario, Transfer};
use crate::daemon::{greet, python, run};
use crate::vmm::{Guest, Vmm};
use crate::warm::{settle, warm_free_memory};

const MEMORY_MIB: u64 = 1024;
const TRANSFER: &str = include_str!("transfer.py");
/// The script's `AREA`.
const TRANSFER_MIB: usize = 64;

pub async fn first_python(guest: &impl Guest) -> Result<()> {
    ensure!(python(guest, "print(6 * 7)", &[]).await? == "42", "Python gave the wrong answer");
    Ok(())
}

pub async fn start_ready<V: Vmm>(vmm: &V, from: &V::Snapshot) -> Result<V::Guest> {
    let guest = vmm.start(from).await?;
    greet(&guest).await?;
    Ok(guest)
}

/// A guest that has run Python once, as the server's templates have.
pub async fn template<V: Vmm>(vmm: &V, scenario: Scenario) -> Result<V::Snapshot> {
    let guest = vmm.boot(MEMORY_MIB).await?;
    greet(&guest).await?;
    first_python(&guest).await?;
    if let Scenario::Transfer(_) = scenario {
        python(&guest, TRANSFER, &["write", "sequential", "0"]).await?;
    }
    run(&guest, "/bin/sync", &[]).await?;
    let mut snapshot = vmm.snapshot(guest).await?;
    if let Scenario::StartPython = scenario {
        let mut trial = start_ready(vmm, &snapshot).await?;
        vmm.learn(&mut snapshot, &mut trial).await?;
        first_python(&trial).await?;
        vmm.learn(&mut snapshot, &mut trial).await?;
        trial.stop().await?;
    }
    Ok(snapshot)
}

pub async fn start_python<V: Vmm>(vmm: &V, from: &V::Snapshot) -> Result<Duration> {
    vmm.warm_up(from, 1).await?;
    warm_free_memory(TRANSFER_MIB as u64)?;
    settle().await;
    let began = Instant::now();
    let guest = start_ready(vmm, from).await?;
    first_python(&guest).await?;
    let time = began.elapsed();
    guest.stop().await?;
    Ok(time)
}

pub async fn boot(vmm: &impl Vmm) -> Result<Duration> {
    let began = Instant::now();
    let guest = vmm.boot(MEMORY_MIB).await?;
    greet(&guest).await?;
    ensure!(run(&guest, "/bin/echo", &["up"]).await? == "up", "echo gave the wrong answer");
    let time = began.elapsed();
    guest.stop().await?;
    Ok(time)
}

/// Reads come from the area that the template wrote. Each round writes an area that is new to both VMMs.
pub async fn transfer<V: Vmm>(
    vmm: &V,
    from: &V::Snapshot,
    transfer: Transfer,
    round: u32,
) -> Result<Duration> {
    let guest = start_ready(vmm, from).await?;
    warm_free_memory(2 * TRANSFER_MIB as u64)?;
    let order = |is_random| if is_random { "random" } else { "sequential" };
    let seconds = match transfer {
        Transfer::DiskRead { is_random } => {
            python(&guest, TRANSFER, &["read", order(is_random), "0"]).await?
        }
        Transfer::DiskWrite { is_random } => {
            python(&guest, TRANSFER, &["write", order(is_random), &(round % 31 + 1).to_string()]).await?
        }
        Transfer::Send => over_tcp(&guest, true).await?,
        Transfer::Receive => over_tcp(&guest, false).await?,
    };
    guest.stop().await?;
    Ok(Duration::try_from_secs_f64(seconds.parse()?)?)
}

async fn over_tcp(guest: &impl Guest, guest_sends: bool) -> Result<String> {
    let listener = TcpListener::bind((GATEWAY, 0)).await?;
    let (host, port) = (GATEWAY.to_string(), listener.local_addr()?.port().to_string());
    let peer = async {
        let (mut stream, mib) = (listener.accept().await?.0, vec![1; 1 << 20]);
        for _ in 0..if guest_sends { 0 } else { TRANSFER_MIB } {
            stream.write_all(&mib).await?;
        }
        let mut stream = tokio::io::BufReader::with_capacity(mib.len(), stream);
        let received = tokio::io::copy_buf(&mut stream, &mut tokio::io::sink()).await? as usize;
        ensure!(received == usize::from(guest_sends) * TRANSFER_MIB * mib.len(), "{received} bytes arrived");
        Ok(())
    };
    let args = [if guest_sends { "send" } else { "receive" }, &host, &port];
    Ok(tokio::try_join!(python(guest, TRANSFER, &args), peer)?.0)
}

/// The writes bypass the guest's page cache, so that only the disk differs between sizes.
pub async fn freeze_disk<V: Vmm>(vmm: &V, from: &V::Snapshot, mib: u64) -> Result<Duration> {
    let mut guest = start_ready(vmm, from).await?;
    run(
        &guest,
        "/bin/dd",
        &["if=/dev/zero", "of=/dev/vdb", "bs=1M", &format!("count={mib}"), "oflag=direct"],
    )
    .await?;
    let times = vmm.capture(&mut guest).await?;
    first_python(&guest).await?;
    guest.stop().await?;
    Ok(times.frozen)
}
