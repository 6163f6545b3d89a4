//! When a sandbox takes checkpoints, and how traffic waits for one that is due.

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// The most checkpoints that a sandbox may keep.
pub const MAX_KEPT_CHECKPOINTS: u32 = 1000;

/// When a sandbox takes checkpoints, and how many it keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckpointPolicy {
    /// Whether it takes one after each command and each write of a file. A client can always ask for one.
    pub after_command: bool,
    /// How many of the latest it keeps.
    pub keep: u32,
}

impl Default for CheckpointPolicy {
    fn default() -> Self {
        CheckpointPolicy { after_command: false, keep: 100 }
    }
}

/// Counts the checkpoints that have fallen due, and those for which the guest has been captured since.
#[derive(Default)]
pub(crate) struct Barrier(watch::Sender<(u64, u64)>);

/// One checkpoint that is due. Dropping it lets traffic pass.
pub(crate) struct Due(watch::Sender<(u64, u64)>);

impl Barrier {
    pub fn raise(&self) -> Due {
        self.0.send_modify(|(due, _)| *due += 1);
        Due(self.0.clone())
    }

    /// Waits for those that are due now. Later ones hold nobody up who came before them.
    pub async fn pass(&self) {
        let mut counts = self.0.subscribe();
        let (due, _) = *counts.borrow();
        let _ = counts.wait_for(|(_, captured)| *captured >= due).await;
    }
}

impl Drop for Due {
    fn drop(&mut self) {
        self.0.send_modify(|(_, captured)| *captured += 1);
    }
}
