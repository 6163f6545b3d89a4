//! `Idempotency-Key` on create: requests with one key take turns, and all get the first success.
//!
//! A request that fails or is abandoned leaves no sandbox, so the next one simply tries again.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_common::{lock, sha256};
use tokio::sync::OwnedMutexGuard;

use crate::routes::SandboxInfo;

const KEY_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_KEYS: usize = 100_000;

/// A SHA-256, so that its size is not the client's choice.
type Fingerprint = String;

/// What was asked under a key, and what was answered.
type Slot = Option<(Fingerprint, SandboxInfo)>;

#[derive(Default)]
struct Table {
    slots: HashMap<Fingerprint, Arc<tokio::sync::Mutex<Slot>>>,
    /// Oldest first.
    ages: VecDeque<(Instant, Fingerprint)>,
}

#[derive(Default)]
pub(crate) struct Replays(Mutex<Table>);

impl Replays {
    /// Waits until no other request with this key is under way.
    pub async fn turn(&self, key: &[u8]) -> OwnedMutexGuard<Slot> {
        let slot = {
            let Table { slots, ages } = &mut *lock(&self.0);
            while let Some((born, key)) = ages.front()
                && (ages.len() >= MAX_KEYS || born.elapsed() > KEY_LIFETIME)
            {
                slots.remove(key);
                ages.pop_front();
            }
            let key = sha256(key);
            let new_slot = || {
                ages.push_back((Instant::now(), key.clone()));
                Arc::default()
            };
            slots.entry(key.clone()).or_insert_with(new_slot).clone()
        };
        slot.lock_owned().await
    }
}
