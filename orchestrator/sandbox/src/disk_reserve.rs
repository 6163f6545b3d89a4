//! The room on the node's disk that is kept for pausing and killing sandboxes.
//!
//! Half of it is a ballast file, which no other program can take. The other half is free space that guests'
//! writes wait rather than take. New work is refused a little before they would.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_common::lock;
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};

use crate::error::{Error, Result};

const LARGEST_DEFAULT: u64 = 8 << 30;
/// How far above the reserve new work is refused.
const MARGIN: u64 = 64 << 20;
/// What the ballast leaves free when it cannot have its whole size.
const LEFT_FREE: u64 = 8 << 20;
const REFILL_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct DiskReserve {
    bytes: u64,
    ballast: File,
    /// How many operations are using the ballast's room.
    users: Mutex<usize>,
}

/// The ballast is not taken back while this lives.
pub(crate) struct Draw(Arc<DiskReserve>);

impl DiskReserve {
    /// The default is a twentieth of the disk, up to 8 GiB. Blocks.
    pub fn open(data_dir: &Path, bytes: Option<u64>) -> Result<Arc<DiskReserve>> {
        let path = data_dir.join("reserve");
        let ballast = File::options().create(true).append(true).open(&path).map_err(Error::file(&path))?;
        let total = fstatvfs(&ballast).map_or(0, |disk| disk.f_blocks.saturating_mul(disk.f_frsize));
        if let Some(bytes) = bytes.filter(|bytes| *bytes > total / 2) {
            let (bytes, total) = (bytes >> 20, total >> 20);
            return Err(Error::Invalid(format!(
                "a reserve of {bytes} MiB is over half of the disk's {total} MiB"
            )));
        }
        let bytes = bytes.unwrap_or((total / 20).min(LARGEST_DEFAULT));
        let reserve = Arc::new(DiskReserve { bytes, ballast, users: Mutex::new(0) });
        reserve.ballast.set_len(reserve.held().min(bytes / 2)).map_err(Error::file(&path))?;
        reserve.refill();
        tokio::spawn(keep_filled(Arc::downgrade(&reserve)));
        Ok(reserve)
    }

    /// The free bytes below which guests' writes wait.
    pub fn floor(&self) -> u64 {
        self.bytes / 2
    }

    fn available(&self) -> u64 {
        fstatvfs(&self.ballast).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    fn held(&self) -> u64 {
        self.ballast.metadata().map_or(0, |file| file.len())
    }

    /// Fails if the node should take no new work.
    pub fn check(&self) -> Result<()> {
        self.check_room_for(0)
    }

    /// The same, for work that will write so much.
    pub fn check_room_for(&self, bytes: u64) -> Result<()> {
        let left = self.available() + self.held();
        if left < self.bytes + MARGIN + bytes {
            Err(Error::DiskFull { left, reserve: self.bytes })
        } else {
            Ok(())
        }
    }

    /// Frees the ballast, unless there is room for `needed` bytes besides the reserve.
    pub async fn draw(self: &Arc<Self>, needed: u64) -> Option<Draw> {
        if self.available() >= needed + self.floor() + MARGIN {
            return None;
        }
        let reserve = self.clone();
        let free = move || {
            *lock(&reserve.users) += 1;
            // On some file systems the blocks are free only once that is on the disk.
            if let Err(error) = reserve.ballast.set_len(0).and_then(|()| reserve.ballast.sync_all()) {
                tracing::warn!("cannot free the disk's reserve: {error}");
            }
            Draw(reserve)
        };
        Some(aenv_common::blocking(free).await)
    }

    fn refill(&self) {
        let (users, held) = (lock(&self.users), self.held());
        let more = (self.bytes / 2).saturating_sub(held).min(self.available().saturating_sub(LEFT_FREE));
        if *users == 0 && more > 0 {
            // The next round tries again. Without the ballast, all of the reserve must be free for new work.
            let _ = fallocate(&self.ballast, FallocateFlags::empty(), held, more);
        }
    }
}

async fn keep_filled(reserve: Weak<DiskReserve>) -> Option<()> {
    loop {
        tokio::time::sleep(REFILL_INTERVAL).await;
        let reserve = reserve.upgrade()?;
        if reserve.held() < reserve.bytes / 2 {
            aenv_common::blocking(move || reserve.refill()).await;
        }
    }
}

impl Drop for Draw {
    fn drop(&mut self) {
        *lock(&self.0.users) -= 1;
    }
}
