//! The bare-metal guest moves 64 MiB through its disk or its network, with no kernel of its own in between.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use aenv_baremetal::protocol::FRAME_BYTES;
use aenv_baremetal::{Command, Pages};
use aenv_guest_protocol::network::{GATEWAY, GUEST};
use anyhow::{Result, ensure};

use super::Transfer;
use super::bare_metal::expect;
use crate::network;
use crate::vmm::{Guest, SCRATCH_DISK_BYTES, Vmm};
use crate::warm::{settle, warm_free_memory};

/// What one request to the disk moves.
const BUFFER: Pages = Pages::run(0, 256);
const REQUESTS: u64 = 64;
const FRAMES: u64 = (64 << 20) / FRAME_BYTES;
/// Those of Ethernet, IP and UDP.
const HEADER_BYTES: u64 = 42;

fn stream(writes: bool, block: u64) -> Command {
    Command::DiskStream { writes, block, count: BUFFER.count, requests: REQUESTS }
}

/// A guest whose devices are set up, and whose disk begins with what is to be read.
pub async fn template<V: Vmm>(vmm: &V) -> Result<V::Snapshot> {
    let mut guest = vmm.boot(2048).await?;
    for command in [Command::Write(BUFFER, 1), stream(true, 0), Command::Network { sends: true, frames: 0 }] {
        expect(&mut guest, command, 0).await?;
    }
    vmm.snapshot(guest).await
}

pub async fn transfer<V: Vmm>(
    vmm: &V,
    from: &V::Snapshot,
    transfer: Transfer,
    round: u32,
) -> Result<Duration> {
    let mut guest = vmm.start(from).await?;
    // Each round writes to a part that none before it has, as far as the disk goes.
    let parts = SCRATCH_DISK_BYTES / 4096 / (REQUESTS * BUFFER.count);
    let block = (1 + u64::from(round) % (parts - 1)) * REQUESTS * BUFFER.count;
    let (command, answer, seed) = match transfer {
        Transfer::DiskRead { .. } => (stream(false, 0), 0, 2),
        Transfer::DiskWrite { .. } => (stream(true, block), 0, 1),
        Transfer::Send => (Command::Network { sends: true, frames: FRAMES }, FRAMES * FRAME_BYTES, 0),
        Transfer::Receive => (Command::Network { sends: false, frames: FRAMES }, FRAMES * FRAME_BYTES, 0),
    };
    expect(&mut guest, Command::Write(Pages::run(0, 2 * BUFFER.count), seed), 0).await?;
    vmm.warm_up(from, 0).await?;
    warm_free_memory(256)?;
    settle().await;
    if let Transfer::Receive = transfer {
        // They wait in the tap, so that only the VMM's part is timed.
        let (socket, payload) =
            (UdpSocket::bind((GATEWAY, 0))?, vec![7; (FRAME_BYTES - HEADER_BYTES) as usize]);
        (0..FRAMES).try_for_each(|_| socket.send_to(&payload, (GUEST, 9)).map(drop))?;
    }
    let (arrived, began) = (network::bytes_from_guests()?, Instant::now());
    expect(&mut guest, command, answer).await?;
    let time = began.elapsed();
    match transfer {
        Transfer::Send => ensure!(network::bytes_from_guests()? - arrived == answer, "frames were lost"),
        Transfer::Receive => {}
        Transfer::DiskRead { .. } => {
            expect(&mut guest, Command::Sum(BUFFER), BUFFER.sum_after_write(1)).await?
        }
        Transfer::DiskWrite { .. } => {
            for command in [Command::Write(BUFFER, 2), stream(false, block)] {
                expect(&mut guest, command, 0).await?;
            }
            expect(&mut guest, Command::Sum(BUFFER), BUFFER.sum_after_write(1)).await?;
        }
    }
    guest.stop().await?;
    Ok(time)
}
