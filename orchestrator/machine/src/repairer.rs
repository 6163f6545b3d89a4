//! Repairing a layer that a VMM has found damaged, while its guest waits for the read.
//!
//! The VMM may be lying, so it gets one check of a whole layer at a time, and a pause after each.

use std::sync::Arc;
use std::time::Duration;

use aenv_store::{LayerId, Store};
use tokio::sync::Semaphore;

use crate::blocking;

const PAUSE: Duration = Duration::from_secs(5);
/// How many of one VMM's reports wait for their turn.
const QUEUE: usize = 8;

pub struct Repairer {
    store: Store,
    places: Arc<Semaphore>,
    turn: Arc<Semaphore>,
}

impl Repairer {
    pub fn new(store: Store) -> Self {
        Self { store, places: Semaphore::new(QUEUE).into(), turn: Semaphore::new(1).into() }
    }

    pub fn repair(&self, id: LayerId) {
        let Ok(place) = self.places.clone().try_acquire_owned() else { return };
        let (store, turn) = (self.store.clone(), self.turn.clone());
        tokio::spawn(async move {
            let _held = (place, turn.acquire().await);
            if let Err(error) = blocking(move || Ok(store.verify_layer(id)?)).await {
                tracing::error!("a guest's read fails: {error}");
            }
            tokio::time::sleep(PAUSE).await;
        });
    }
}
