//! A lock for each key, which exists only while somebody holds it or waits for it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use aenv_common::lock;

/// `L` is the kind of lock.
pub(crate) struct Turns<K, L = tokio::sync::Mutex<()>>(Mutex<HashMap<K, Weak<L>>>);

impl<K: Eq + Hash, L: Default> Turns<K, L> {
    pub fn new() -> Self {
        Turns(Mutex::default())
    }

    pub fn of(&self, key: K) -> Arc<L> {
        let mut turns = lock(&self.0);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let slot = turns.entry(key).or_default();
        let turn = slot.upgrade().unwrap_or_default();
        *slot = Arc::downgrade(&turn);
        turn
    }
}
